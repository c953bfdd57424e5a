"""Which of two answers a model prefers, by the logits of their first tokens."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import pandas as pd
from jaxtyping import Float
from torch import Tensor

from interp.arguments import checked
from interp.edits import Edits, check_ids
from interp.encoding.encoder import Encoder
from interp.errors import InputError, about
from interp.inference.spellings import Answer, Spelling, likeliest_spellings, possible_spellings
from interp.inputs import Inputs, read_examples
from interp.layers import FINAL
from interp.models.model import Model
from interp.tracing.requests import make_requests
from interp.tracing.run import Runner


@dataclass(frozen=True)
class Compared:
    """The first token of each of two answers."""

    token_ids: tuple[int, int]
    texts: tuple[str, str]
    is_cut: bool
    """Whether either answer has more tokens than its first."""

    def __str__(self) -> str:
        first, second = self.texts
        words = f"{first!r} minus {second!r}"
        return f"{words} (the answers' first tokens)" if self.is_cut else words


class _Shared(dict[str, tuple[str, str]]):
    """pandas copies a Series' attrs for every slice of it, which would take quadratic time."""

    def __deepcopy__(self, memo: object) -> "_Shared":
        return self


class _Differences(pd.Series):
    """A Series that says, when it is printed, which tokens were compared."""

    def __repr__(self) -> str:
        return f"{super().__repr__()}\n{self.attrs['note']}"


@checked()
def logit_difference(
    model: Model, examples: Inputs, answers: Sequence[Answer], *, edits: Edits = None
) -> pd.Series:
    """For each example, the next-token logit of the first answer minus that of the second.

    An answer that starts with a space, or is given as token ids, is taken as it is. Otherwise the
    answers have a space before them if the unedited model finds them likelier so. The result
    prints the tokens that were compared, and has each example's in `.attrs["tokens"]`.
    """
    given = read_examples(examples)
    check_ids(edits, {example.id for example in given})
    encoder = Encoder(model)
    requests = list(make_requests(encoder, given, tokens="last", edits=edits))
    prompts = [request.prompt for request in requests]
    candidates = [possible_spellings(encoder, prompt, answers) for prompt in prompts]
    runner = Runner(encoder)
    compared = []
    for example, scores in zip(
        given, likeliest_spellings(runner, prompts, candidates), strict=True
    ):
        with about(example.title):
            compared.append(first_tokens(encoder, scores))
    values = [
        float(logit_differences(runner, rows[FINAL], tokens))
        for rows, tokens in zip(runner.read(requests, [FINAL]), compared, strict=True)
    ]
    ids = [example.id for example in given]
    counts = [f"{tokens} in {n:,} of {len(ids):,}" for tokens, n in Counter(compared).most_common()]
    differences = _Differences(values, ids, name="logit_difference")
    differences.attrs["tokens"] = _Shared(zip(ids, [c.texts for c in compared], strict=True))
    differences.attrs["note"] = f"Compared {', '.join(counts)}."
    return differences


def first_tokens(encoder: Encoder, scores: Mapping[Spelling, float]) -> Compared:
    """Those of the likeliest spelling."""
    first, second = max(scores, key=scores.__getitem__)
    first_text, second_text = encoder.token_texts([first[0], second[0]])
    if first[0] == second[0]:
        raise InputError(
            f"Both answers begin with the token {first_text!r}, as the model would write them. "
            "Move what they share to the end of the prompt, or to a prefill."
        )
    is_cut = len(first) > 1 or len(second) > 1
    return Compared((first[0], second[0]), (first_text, second_text), is_cut)


def logit_differences(
    runner: Runner, final: Float[Tensor, "row width"], compared: Compared
) -> Float[Tensor, " row"]:
    """The first token's logit minus the second's, from normed states."""
    logits = runner.logits(final, compared.token_ids).cpu()
    if not logits.isfinite().all():
        raise InputError("The logits are not finite. Use float32 or bfloat16.")
    first, second = logits.unbind(1)
    return first - second
