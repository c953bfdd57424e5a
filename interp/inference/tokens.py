"""How likely the model finds each token of a text, and how far an edit moves its predictions."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import numpy as np
import pandas as pd

from interp.arguments import checked
from interp.capturing.groups import group_of
from interp.edits import Edits, check_ids
from interp.encoding.encoder import Encoder
from interp.encoding.selection import check_nothing_wanted_is_cut
from interp.errors import InputError, about
from interp.examples import Example
from interp.inference.saved_windows import Arrays
from interp.inference.vocabulary import final_rows, predictions
from interp.inference.windows import Work, in_windows
from interp.inputs import Inputs, read_examples
from interp.layers import Tokens, stored_tokens
from interp.models.model import Model
from interp.tracing.requests import Request, make_requests
from interp.tracing.run import Runner


@checked()
def token_logprobs(
    model: Model,
    examples: Inputs,
    *,
    tokens: Tokens = "all",
    edits: Edits = None,
    progress: bool = True,
) -> pd.DataFrame:
    """A line for each chosen token, with its log-probability given the tokens before it.

    Position 0 and visual tokens are not predicted, and have no line. All scores are in nats.

    Columns:
        id, group, position, token, token_id: The token.
        logprob, entropy: Its log-probability, and the entropy of the distribution that predicts it.
        unedited_logprob, kl: With `edits`, the same without them, and KL(unedited || edited).
    """
    encoder = Encoder(model)
    requests = predicting_requests(encoder, read_examples(examples), tokens, edits)
    return tokens_table(encoder, requests, progress=progress)


def predicting_requests(
    encoder: Encoder, examples: Sequence[Example], tokens: Tokens, edits: Edits
) -> list[Request]:
    """For the rows that predict the chosen tokens, each of which lies just before its token."""
    check_ids(edits, {example.id for example in examples})
    if encoder.model.architecture.is_encoder:
        encoder.model.check_vocabulary()
    requests = []
    for request in make_requests(encoder, examples, tokens=tokens, edits=edits):
        prompt = request.prompt
        given = np.arange(max(prompt.n_bidirectional, 1))
        predicted = np.setdiff1d(request.positions, np.concatenate([given, *prompt.visual]))
        with about(prompt.example.title):
            check_nothing_wanted_is_cut(prompt, stored_tokens(tokens))
            if not len(predicted):
                raise InputError(
                    f"Its tokens {tokens!r} are only the first, visual tokens, or a prompt that is "
                    "read both ways, which the model "
                    "does not predict. Choose others, or use bos=True."
                )
        requests.append(replace(request, positions=predicted - 1))
    return requests


def tokens_table(
    encoder: Encoder, requests: Sequence[Request], *, progress: bool, folder: Path | None = None
) -> pd.DataFrame:
    """That of `token_logprobs`. With a `folder` it resumes."""
    is_edited = any(request.edits for request in requests)
    runner = cache(partial(Runner, encoder))  # a run that is finished already loads no weights
    scores = in_windows(
        encoder.model,
        requests,
        lambda request: Work(request, (1 + is_edited) * len(request.positions), is_edited),
        lambda window: _scores(runner(), window, is_edited),
        title="Scoring",
        progress=progress,
        folder=folder,
    )
    lengths = [len(request.positions) for request in requests]
    token_ids = _token_ids(requests)
    text_of = encoder.texts_by_id(token_ids.tolist())
    names = ["logprob", "entropy", *(["unedited_logprob", "kl"] if is_edited else [])]
    return pd.DataFrame(
        {
            "id": pd.Index([r.prompt.example.id for r in requests]).repeat(lengths),
            "group": pd.Index([group_of(r.prompt) for r in requests]).repeat(lengths),
            "position": np.concatenate([request.positions + 1 for request in requests]),
            "token": pd.Series(token_ids).map(text_of),
            "token_id": token_ids,
            **{name: np.concatenate([arrays[name] for arrays in scores]) for name in names},
        }
    )


def _token_ids(requests: Sequence[Request]) -> np.ndarray:
    return np.concatenate([request.prompt.ids[request.positions + 1] for request in requests])


def _scores(runner: Runner, requests: Sequence[Request], is_edited: bool) -> list[Arrays]:
    token_ids = _token_ids(requests)
    rows = np.arange(len(token_ids))
    unedited = None
    if is_edited:
        unedited = final_rows(runner, [replace(request, edits=()) for request in requests])
    predicted = predictions(runner, final_rows(runner, requests), rows, token_ids, unedited)
    columns = {"logprob": predicted.logprob, "entropy": predicted.entropy}
    if is_edited:
        columns |= {"unedited_logprob": predicted.unedited_logprob, "kl": predicted.kl}
    ends = np.cumsum([len(request.positions) for request in requests])
    return [
        {name: values[end - len(request.positions) : end] for name, values in columns.items()}
        for request, end in zip(requests, ends, strict=True)
    ]
