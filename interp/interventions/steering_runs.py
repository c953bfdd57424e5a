"""Running questions under many steering vectors. The blocks before an edit run once for all."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from interp.edits import Edit
from interp.encoding.selection import PlacedEdit
from interp.inference.branches import Branches, likeliest_spellings
from interp.inference.saved_windows import Arrays
from interp.inference.spellings import Question
from interp.inference.vocabulary import FinalRows, Predictions, final_rows, predictions
from interp.inference.windows import Work
from interp.layers import Layer, Tap, depth
from interp.tracing.requests import Request
from interp.tracing.run import Runner


@dataclass(frozen=True)
class SteeringRuns:
    """Each question has one edit, which only marks the tokens that the real ones act on."""

    runner: Runner
    edits: dict[Layer, list[Edit]]
    """By layer, in order of depth."""

    def work_of(self, question: Question) -> Work:
        answers = question.spellings[0]
        n_answer_rows = sum(map(len, answers))
        n_branches = len({answer[:-1] for answer in answers})
        n_streams = 2 * n_branches * len(question.prompt.request.prompt.ids)
        n_edits = max(map(len, self.edits.values()))
        return Work(question.prompt.unedited().request, n_streams + n_edits * n_answer_rows)

    def __call__(self, questions: Sequence[Question]) -> list[Arrays]:
        """For each question and run: the unedited one, and then each edit's, layer by layer.

        `first` is the first answer's log-probability, `all` that of any answer, and `kl` the
        divergence of the next token's distribution after the prompt.
        """
        spellings = likeliest_spellings(self.runner, questions)
        answers = [q.spellings[n] for q, n in zip(questions, spellings, strict=True)]
        branches = Branches.of([question.prompt for question in questions], answers)
        requests = [replace(request, edits=()) for request in branches.requests]
        unedited = final_rows(self.runner, requests)
        runs = [predictions(self.runner, unedited, branches.rows, branches.token_ids)]
        start = 0
        for layer, edits in self.edits.items():
            stop = depth(layer, self.runner.encoder.model.n_layers)
            requests = self._run_blocks(requests, start, stop)
            start = stop
            runs.append(self._edited(branches, requests, edits, unedited, start))

        n_tokens = len(branches.token_ids)
        logprobs = np.concatenate([run.logprob for run in runs]).reshape(-1, n_tokens)
        kl = np.concatenate([run.kl for run in runs]).reshape(-1, n_tokens)
        by_question = np.split(branches.summed(logprobs), branches.first_answer_of_prompt[1:], 1)
        return [
            {
                "spelling": np.array(spelling),
                "first": values[:, 0],
                "all": np.logaddexp.reduce(values, axis=1),
                "kl": kl[:, token],
            }
            for spelling, values, token in zip(
                spellings, by_question, branches.first_token_of_prompt, strict=True
            )
        ]

    def _run_blocks(self, requests: Sequence[Request], start: int, stop: int) -> list[Request]:
        """The same requests, ready to resume from the stream after `stop` blocks."""
        if start == stop:
            return list(requests)
        tap = Tap("residual", stop)
        whole = [replace(r, positions=np.arange(len(r.prompt.ids))) for r in requests]
        streams = self.runner.read(whole, [tap], start=start)
        return [replace(r, resume=rows[tap]) for r, rows in zip(requests, streams, strict=True)]

    def _edited(
        self,
        branches: Branches,
        resuming: Sequence[Request],
        edits: Sequence[Edit],
        unedited: FinalRows,
        start: int,
    ) -> Predictions:
        """All the edits of a layer run together, and so share the tokens that none acts on."""
        requests = [
            replace(request, edits=[PlacedEdit(edit, placed.positions) for placed in marked.edits])
            for edit in edits
            for request, marked in zip(resuming, branches.requests, strict=True)
        ]
        first_rows = len(unedited.state_of) * np.arange(len(edits))
        return predictions(
            self.runner,
            final_rows(self.runner, requests, start=start),
            np.add.outer(first_rows, branches.rows).ravel(),
            np.tile(branches.token_ids, len(edits)),
            FinalRows(unedited.states, np.tile(unedited.state_of, len(edits))),
        )


def typical_norms(
    runner: Runner, questions: Sequence[Question], taps: Sequence[Tap]
) -> dict[Layer, float]:
    """The median norm of the prompts' marked tokens, without position 0 if they have others."""
    requests = []
    for question in questions:
        (marked,) = question.prompt.request.edits
        positions = marked.positions[marked.positions > 0]
        prompt = question.prompt.request.prompt
        requests.append(Request(prompt, positions if len(positions) else marked.positions))
    norms: dict[Tap, list[torch.Tensor]] = {tap: [] for tap in taps}
    for finished in runner.run(requests, taps):
        for tap, rows in finished.rows.items():
            norms[tap].append(rows.flatten(1).float().norm(dim=1).cpu())
    return {tap.layer: float(np.median(torch.cat(parts))) for tap, parts in norms.items()}
