"""A few lines, before the model runs, on what it will be shown and what will be kept."""

from collections import Counter

from interp.capturing.jobs import Selection
from interp.capturing.survey import Survey
from interp.encoding.encoder import Encoder
from interp.encoding.prompts import Prompt
from interp.errors import listed
from interp.rows.pooling import mean_leaves_out_first

MANY_IMAGE_TOKENS = 4096
_MAX_CHARACTERS = 400
_N_COMMONEST = 3


def summary(encoder: Encoder, selection: Selection, survey: Survey) -> str:
    assert survey.first_prompt
    lines = [
        _first_prompt(encoder, survey.first_prompt),
        _chosen_tokens(encoder, selection, survey),
    ]
    records = survey.records
    kinds = {
        "Labels": [name for record in records for name in record.labels],
        "Region labels": [name for record in records for name in record.region_labels],
        "Token labels": [name for record in records for name in record.token_labels],
    }
    for kind, names in kinds.items():
        if names or kind == "Labels":
            lines.append(f"{kind}: {listed(dict.fromkeys(names))}.")
    if not encoder.model.architecture.reads_text:
        lines.append("The model is shown each example's image, and none of its text.")
    if survey.n_without_reasoning:
        lines.append(
            f"The chat template cuts the reasoning of {survey.n_without_reasoning:,} examples."
        )
    return "\n".join(lines)


def _first_prompt(encoder: Encoder, prompt: Prompt) -> str:
    """With the BOS token as the ids have it, which the text may lack or have in excess."""
    text = prompt.text
    if (bos_id := encoder.model.bos_token_id) is not None:
        (bos,) = encoder.token_texts([bos_id])
        text = (bos if prompt.ids[0] == bos_id else "") + text.removeprefix(bos)
    text = repr(text + (prompt.example.reply.text if prompt.example.reply else ""))
    if len(text) > _MAX_CHARACTERS:
        text = f"{text[: _MAX_CHARACTERS // 2]} ... {text[-_MAX_CHARACTERS // 2 :]}"
    return f"Example {prompt.example.id!r} has {len(prompt.ids):,} tokens: {text}"


def _chosen_tokens(encoder: Encoder, selection: Selection, survey: Survey) -> str:
    counts = survey.n_chosen
    n_examples = len(survey.records)
    last_tokens: Counter[str] = Counter()
    for text, count in zip(
        encoder.token_texts(survey.last_chosen), survey.last_chosen.values(), strict=True
    ):
        last_tokens[text] += count
    commonest = ", ".join(
        f"{text!r} in {count:,} of {n_examples:,}"
        for text, count in last_tokens.most_common(_N_COMMONEST)
    )
    line = f"Tokens {selection.tokens!r}: {commonest}."
    if counts != {1}:
        size = f"{min(counts):,} to {max(counts):,}" if len(counts) > 1 else f"{min(counts):,}"
        line = f"Tokens {selection.tokens!r}: {size} an example, ending with {commonest}."
    if selection.pool == "mean" and mean_leaves_out_first(selection.tokens):
        return f"{line} Their mean leaves out position 0."
    return f"{line} They are pooled by {selection.pool!r}." if selection.pool else line
