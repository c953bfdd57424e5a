"""Which of two answers a model prefers, by the logits of their first tokens."""

from collections.abc import Sequence

import pandas as pd
from jaxtyping import Float
from torch import Tensor

from interp.edits import Edits, check_ids
from interp.encoding.encoder import Encoder
from interp.encoding.prompts import Prompt
from interp.errors import InputError, about
from interp.inputs import Inputs, read_examples
from interp.layers import FINAL
from interp.models.model import Model
from interp.tracing.requests import make_requests
from interp.tracing.run import Runner

_CONTEXT_CHARACTERS = 200


def logit_difference(
    model: Model, examples: Inputs, answers: Sequence[str], *, edits: Edits = None
) -> pd.Series:
    """For each example, the next-token logit of the first answer minus that of the second."""
    given = read_examples(examples)
    check_ids(edits, {example.id for example in given})
    encoder = Encoder(model)
    requests = list(make_requests(encoder, given, tokens="last", edits=edits))
    token_ids = []
    for request in requests:
        with about(request.prompt.example.title):
            token_ids.append(answer_tokens(model, request.prompt, answers))
    runner = Runner(encoder)
    differences = [
        float(logit_differences(runner, rows[FINAL], compared))
        for rows, compared in zip(runner.read(requests, [FINAL]), token_ids, strict=True)
    ]
    return pd.Series(differences, [example.id for example in given], name="logit_difference")


def answer_tokens(model: Model, prompt: Prompt, answers: Sequence[str]) -> list[int]:
    """The first token of each of two answers, as it would follow the prompt."""
    if isinstance(answers, str) or len(answers) != 2 or not all(answers):
        raise InputError(f"Give two answers to compare, not {answers!r}.")
    first, second = (_first_token(model, prompt.text[-_CONTEXT_CHARACTERS:], a) for a in answers)
    if first == second:
        raise InputError(
            f"{answers[0]!r} and {answers[1]!r} begin with the same token. Choose others."
        )
    return [first, second]


def _first_token(model: Model, context: str, answer: str) -> int:
    # After "Assistant:" or a bare word, a model writes a space before its next word.
    needs_space = not context[-1:].isspace() and answer[0].isalnum()
    continued = f"{context} {answer}" if needs_space else context + answer
    before, after = model.tokenizer([context, continued], add_special_tokens=False)["input_ids"]
    if after[: len(before)] != before or len(after) == len(before):
        raise InputError(f"The answer {answer!r} merges with the prompt's end. End it on a word.")
    return int(after[len(before)])


def logit_differences(
    runner: Runner, final: Float[Tensor, "row width"], token_ids: Sequence[int]
) -> Float[Tensor, " row"]:
    """The first token's logit minus the second's, from normed states."""
    logits = runner.engine.logits(final, token_ids).cpu()
    if not logits.isfinite().all():
        raise InputError("The logits are not finite. Use float32 or bfloat16.")
    first, second = logits.unbind(1)
    return first - second
