"""Running a gate live: each example runs only as far as the first head that is sure of it."""

import copy
import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from interp.arguments import SWITCH, checked, of_class
from interp.capturing.jobs import Job, Selection, make_jobs
from interp.encoding.encoder import Encoder
from interp.encoding.rendering import rendering_of
from interp.errors import InputError
from interp.examples import Example
from interp.inference.warm_prefix import WarmPrefix
from interp.inputs import Inputs, read_examples
from interp.layers import Layer, Tap, depth, names_position_0
from interp.models.model import Model
from interp.probing.gating import EarlyExit
from interp.probing.heads import Head
from interp.rows.pooling import example_pooling, pool_examples
from interp.rows.spec import Rendering, RowSpec
from interp.text import Label
from interp.tracing.decoding import check_finite
from interp.tracing.requests import Request, n_needed
from interp.tracing.run import Runner
from probes.networks import Sequences, attend

_BATCH_BYTES = 256 * 2**20


@dataclass(frozen=True)
class Prediction:
    id: str
    prediction: Label
    confidence: float
    layer: Layer
    blocks: list[int]
    """Those that ran for it."""


@dataclass(frozen=True)
class _Undecided:
    """An example that no head has accepted yet."""

    job: Job
    request: Request
    """For the whole stream after the warm prefix, from which the next stage resumes."""


class Predictor:
    """Runs a gate, `policy`: each example stops at the first head that is sure of it.

    With `keep_warm` it reuses the KV cache of the prefix that all its examples share. It renders
    strings as the training examples were rendered, with any system prompt, tools and prefill that
    they all had. It refuses other weights, dtype, preprocessing or rendering.
    """

    @checked(policy=of_class("EarlyExit", "an EarlyExit, from certify_gate"), keep_warm=SWITCH)
    def __init__(self, model: Model, policy: EarlyExit, *, keep_warm: bool = True) -> None:
        spec = policy.spec
        changed = [name for name, value in model.settings().items() if value != getattr(spec, name)]
        if changed:
            raise InputError(
                f"The gate was made for {policy.heads[0].model_name} in {spec.dtype}, and this "
                f"model differs in its {' and '.join(changed)}. Load that one, or fit the gate "
                "again."
            )
        self.model = model
        self.policy = policy
        self._spec = spec
        keeps_first = spec.pool == "parts" and not spec.rendering.is_recorded  # as format 1 did
        self._selection = Selection(spec.tokens, "parts-with-first" if keeps_first else spec.pool)
        self._runner = Runner(Encoder(_rendering_as_recorded(model, spec)))
        self._keep_warm = keep_warm and self._runner.engine.on_tree
        self._warm = WarmPrefix(self._runner)
        self._parameters = list(model.loaded().parameters())
        self._n_writes = self._count_writes()

    @checked()
    def __call__(self, examples: Inputs) -> pd.DataFrame:
        """A line for each example.

        Columns:
            id, prediction, confidence: The example, its class, and the head's probability of that.
            layer, blocks: Where it left, and the list of blocks that ran for it.
        """
        if self._count_writes() != self._n_writes:
            raise InputError("The model's weights have changed since this Predictor was made.")
        given = self._as_in_training([examples] if isinstance(examples, str) else examples)
        encoder = self._runner.encoder
        jobs = list(make_jobs(encoder, self._selection, given, "decoder"))
        encoder.forget_images()
        for job in jobs:
            self._check_kind(job)
        if self._keep_warm:
            self._warm.fit([job.request for job in jobs])
        longest = max(len(job.request.prompt.ids) for job in jobs) - len(self._warm)
        batch_size = max(1, _BATCH_BYTES // (4 * self.model.d_model * longest))
        by_id = {
            prediction.id: prediction
            for start in range(0, len(jobs), batch_size)
            for prediction in self._predict(jobs[start : start + batch_size])
        }
        return pd.DataFrame(asdict(by_id[example.id]) for example in given)

    def _predict(self, jobs: Sequence[Job]) -> list[Prediction]:
        heads = self.policy.heads
        undecided = [_Undecided(job, self._stream_request(job)) for job in jobs]
        predictions = []
        blocks: list[int] = []
        start = 0
        before = None
        for number in range(self._first_head(), len(heads)):
            head = heads[number]
            tap = Tap("residual", head.layer)
            undecided = self._run_to(tap, undecided, start)
            blocks = [*blocks, *self._runner.blocks_run(tap, start=start)]
            now = head(torch.stack([self._features(example, head) for example in undecided]))
            check_finite(now)
            exits = torch.ones(len(now), dtype=torch.bool)
            if head is not heads[-1]:
                exits = self.policy.gate.accepts(number, now, before)
            staying = []
            for example, probabilities, leaves in zip(undecided, now, exits.tolist(), strict=True):
                if leaves:
                    predictions.append(_prediction(example.job, head, probabilities, blocks))
                else:
                    staying.append(example)
            if not staying:
                break
            undecided = staying
            before = now[~exits]
            start = depth(head.layer, self.model.n_layers)
        return predictions

    def _as_in_training(self, examples: Inputs) -> list[Example]:
        """Strings and rows are rendered as in training, unless they say otherwise."""
        rendering = self._spec.rendering
        given = read_examples(
            examples,
            chat=rendering.chat is not False,
            thinking=bool(rendering.thinking),
            bos=None if self.model.architecture.is_prefix_model else rendering.bos,
            date=rendering.date,
            prefill=rendering.prefill or None,
        )
        return [_with_setting(example, rendering) for example in given]

    def _check_kind(self, job: Job) -> None:
        prompt = job.request.prompt
        now = rendering_of(self.model, prompt)
        if changes := self._spec.differences(replace(self._spec, rendering=now)):
            raise InputError(
                f"{prompt.example.title} is rendered unlike the examples that the gate was fitted "
                f"on: {'; '.join(changes)}. Give it as they were, or as a string."
            )
        first = self.policy.heads[0]
        is_stray = job.request.positions[-1] == 0 and not names_position_0(self._spec.tokens)
        if first.leaves_out_first_token and is_stray:
            raise InputError(
                f"{prompt.example.title} is read at position 0, unlike any example that the gate "
                "was fitted on. Fit it on examples with bos=True."
            )

    def _count_writes(self) -> int:
        """PyTorch counts changes in place, as by training or `load_state_dict`."""
        return sum(parameter._version for parameter in self._parameters)

    def _first_head(self) -> int:
        """The first whose answer the gate looks at."""
        gate = self.policy.gate
        if gate.threshold is None:
            return len(self.policy.heads) - 1
        return max(gate.earliest - 1, 0) if gate.agree else gate.earliest

    def _stream_request(self, job: Job) -> Request:
        n_tokens = n_needed(self.model.architecture, job.request)
        return replace(job.request, positions=np.arange(len(self._warm), n_tokens))

    def _run_to(self, tap: Tap, examples: Sequence[_Undecided], start: int) -> list[_Undecided]:
        """The same examples, with their streams at that layer."""
        requests = [example.request for example in examples]
        streams = self._runner.read(requests, [tap], start=start, warm=self._warm.memory)
        return [
            _Undecided(example.job, replace(example.request, resume=rows[tap]))
            for example, rows in zip(examples, streams, strict=True)
        ]

    def _features(self, example: _Undecided, head: Head) -> Float[Tensor, " feature"]:
        """The one row that a cache would give this head for this example."""
        job = example.job
        stream = example.request.resume
        assert stream is not None
        rows = stream[job.request.positions - len(self._warm)]
        if job.pooled:
            rows = job.pooled.pooling(rows).to(rows.dtype)
        first_position = -1 if job.pooled else int(job.request.positions[0])
        if head.query is not None:
            terms = example_pooling(
                [len(rows)], [first_position], pool="mean", tokens=self._spec.tokens
            )
            tokens = Sequences(rows.cpu()[terms.source], torch.tensor([len(terms.source)]))
            return attend(tokens, head.query)[0]
        (features,) = pool_examples(
            rows,
            [len(rows)],
            [first_position],
            pool=head.pool or "concat",
            tokens=self._spec.tokens,
        )
        if len(features) != head.width:
            raise InputError(
                f"{job.request.prompt.example.title} has more or fewer rows than the head takes."
            )
        return features


def _with_setting(example: Example, rendering: Rendering) -> Example:
    """A bare prompt gets the system prompt and the tools that all training examples had."""
    if example.prompt is None or not (rendering.system or rendering.tools):
        return example
    return replace(
        example,
        system=example.system or rendering.system or None,
        tools=example.tools or json.loads(rendering.tools or "null"),
    )


def _rendering_as_recorded(model: Model, spec: RowSpec) -> Model:
    """A gate in format 1 was fitted without the tokens around an image that has no template."""
    if spec.rendering.is_recorded:
        return model
    model.loaded()
    as_then = copy.copy(model)
    as_then.architecture = replace(model.architecture, around_image=([], []))
    return as_then


def _prediction(
    job: Job, head: Head, probabilities: Float[Tensor, " class"], blocks: list[int]
) -> Prediction:
    assert head.classes
    return Prediction(
        id=job.request.prompt.example.id,
        prediction=head.classes[int(probabilities.argmax())],
        confidence=float(probabilities.max()),
        layer=head.layer,
        blocks=blocks,
    )
