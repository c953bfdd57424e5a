"""Steering as a measurement: layers by strengths over a data set, beside random directions."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float
from numpy.typing import ArrayLike
from torch import Tensor

from caches import digest
from interp import edits, figures
from interp.arguments import (
    ANSWERS,
    ARRAY,
    CACHE,
    checked,
    dict_of,
)
from interp.cache.reading import Cache
from interp.capturing.groups import group_of, stored_messages, with_prefill
from interp.display import counted, layer_names, significant
from interp.edits import Edit
from interp.encoding.encoder import Encoder
from interp.encoding.prompts import Prompt
from interp.encoding.selection import check_edit
from interp.errors import InputError
from interp.figures.annotations import SUBJECT
from interp.inference.choices import Answers, labels_in
from interp.inference.saved_windows import Arrays
from interp.inference.spellings import Question, cautions, make_questions
from interp.inference.windows import in_windows
from interp.inputs import Inputs, read_examples
from interp.interventions.steering_runs import SteeringRuns, typical_norms
from interp.interventions.steering_table import Run, finding, table_line
from interp.layers import Layer, Tap, Tokens, by_depth, depth, stored_tokens
from interp.models.model import Model
from interp.probing.origins import Origin, group_key, group_keys, origin_of, text_key
from interp.results.model_sources import examples_source, model_options, model_source
from interp.results.provenance import Provenance
from interp.results.result import Contents, Result
from interp.text import Json
from interp.tracing.run import Runner

if TYPE_CHECKING:
    from matplotlib.figure import Figure

SCALES = (-2.0, -1.0, 1.0, 2.0)
RELATIVE_SCALES = (-0.2, -0.1, 0.1, 0.2)
_SHOWN = (
    *("layer", "normed", "scale", "effect", "low", "high"),
    *("random_low", "random_high", "wrong_way", "on_answers", "kl"),
)
Vectors = dict[Layer, Float[Tensor, "*shape"]]


@dataclass(frozen=True, repr=False)
class SteeringSweep(Result):
    """The effect and the price of steering, by layer and scale.

    Columns:
        layer, normed, scale, length: Where the vector is added, times what, and how long it is.
        probability: The first answer's mean probability: its share among them, if there are
            several.
        effect, low, high: Its change from the unedited model, with a 95% interval over groups.
        wrong_way: The share of examples whose change has the opposite sign to the scale.
        on_answers: The probability of any of the answers. If it collapses, the model has stopped
            answering.
        kl, kl_low, kl_high: The price: KL(unedited || steered) of the token after the prompt.
        random, random_kl: The mean effect and price of random directions of the same length.
        random_low, random_high: The 95% prediction interval for one more random direction.
        beats_random: The effect has the scale's sign, its interval excludes 0, and it lies outside
            that range. This is not corrected for the number of settings.
        n_examples, n_groups: How many were steered.
    """

    table: pd.DataFrame
    """A line for each layer and scale. `effect` is the change in the first answer's probability."""
    by_example: pd.DataFrame
    """A line for each layer, scale and example."""
    notes: Sequence[str]
    title: str
    provenance: Provenance
    replies: pd.DataFrame | None = None
    """Those of `compare_steering`, to be shown with it."""

    def contents(self) -> Contents:
        tables = {"effects": self.table[self.table["scale"] != 0].filter(_SHOWN)}
        if self.replies is not None:
            tables["replies"] = self.replies
        return Contents(
            self.title,
            self.notes,
            tables,
            long_tables={"steering": self.table, "examples": self.by_example},
            figures={"steering": self._draw},
            findings=self.notes,
        )

    def _draw(self) -> Figure:
        return figures.steering(self.table)


@checked(vectors=dict_of(ARRAY, "a dict of vectors by layer"), answers=ANSWERS, fitted_on=CACHE)
def steering_sweep(
    model: Model,
    examples: Inputs,
    vectors: Mapping[Layer, ArrayLike | Tensor],
    *,
    answers: Answers,
    scales: Sequence[float] | None = None,
    relative: bool = False,
    tokens: Tokens = "all",
    site: str | None = None,
    n_random: int = 8,
    fitted_on: Cache | None = None,
    seed: int = 0,
    progress: bool = True,
) -> SteeringSweep:
    """Add each layer's vector at each scale, and measure the first answer's probability.

    `answers` are as in `answer_logprobs`, and the first is the one that the vectors should favour.
    If there are several, its probability is its share among them. `vectors` is a dict by layer.
    Each of the `scales` multiplies them: by default -2, -1, 1 and 2, or a tenth of those if
    relative. If `relative`, it is the vector's length as a share of the median norm of the steered
    tokens. `n_random` directions of the same length are the control, and each costs as much as the
    vector.

    Examples from the groups that a vector was fitted on are refused. Those groups, and the `site`,
    are known for the vectors of `steering_vectors`, `mean_difference` and `head.direction`, however
    they are scaled. For one that was read from a file, give its cache as `fitted_on`.
    """
    strengths = sorted({*(scales or (RELATIVE_SCALES if relative else SCALES))} - {0})
    if not vectors or not strengths or (scales is not None and not scales):
        raise InputError("A sweep needs one of the vectors at least, and scales other than 0.")
    tensors = {layer: edits.finite_tensor(vector) for layer, vector in vectors.items()}
    origins = [origin_of(vector) for vector in tensors.values()]
    if fitted_on is not None:
        origins = [*filter(None, origins), Origin(group_keys(fitted_on.examples), fitted_on.site)]
    site = site or next((origin.site for origin in origins if origin), "residual")
    directions = _fitting_vectors(model, tensors, site)
    encoder = Encoder(model)
    # This edit changes nothing. Placing it finds the tokens that all the real ones will act on.
    marker = edits.add(0.0, layer=next(iter(directions)), site=site, tokens=tokens)
    given = read_examples(examples, label_columns=labels_in(answers))
    questions = make_questions(encoder, given, answers, marker)
    prompts = [question.prompt.request.prompt for question in questions]
    _check_held_out(prompts, {origin for origin in origins if origin})

    runner = Runner(encoder)
    if relative:
        norms = typical_norms(runner, questions, [Tap(site, layer) for layer in directions])
        directions = {k: norms[k] * vector / vector.norm() for k, vector in directions.items()}
    runs = SteeringRuns(runner, _edits(directions, strengths, site, n_random, seed))
    scores = in_windows(model, questions, runs.work_of, runs, title="Steering", progress=progress)
    table, by_example = _tables(model, questions, scores, directions, strengths, n_random)

    notes = [
        _what_is_measured(encoder, questions, scores, table),
        finding(table.assign(layer=layer_names(table)), n_random),
        *cautions(questions),
    ]
    if None in origins:
        notes.append("A vector's source is unknown, so these examples may not be held out from it.")
    options: dict[str, Json] = {
        "layers": list(directions),
        "scales": strengths,
        "answers": answers,
        "tokens": stored_tokens(tokens),
        "site": site,
        "relative": relative,
        "n_random": n_random,
        "seed": seed,
        "vectors": digest(*tensors.values())[:8],
    }
    sources = [model_source(model), examples_source(prompts)]
    provenance = Provenance("steering", {**options, **model_options(model)}, sources)
    table.attrs[SUBJECT] = provenance.subject
    return SteeringSweep(table, by_example, notes, "Steering", provenance)


def _fitting_vectors(model: Model, vectors: Vectors, site: str) -> Vectors:
    """In order of depth, and in the shape of the site's rows."""
    architecture = model.architecture
    fitting = {}
    for name, vector in vectors.items():
        (layer,) = architecture.choose_layers(site, [name])
        if check_edit(architecture, edits.add(vector, layer=layer, site=site)) is not None:
            raise InputError(f"The vector for layer {layer} has several rows. Give one.")
        if not vector.any():
            raise InputError(
                f"The vector for layer {layer} is 0, as when all examples have the same token "
                "there at layer 0. Leave that layer out."
            )
        fitting[layer] = vector.reshape(architecture.row_shape(Tap(site, layer)))
    return {layer: fitting[layer] for layer in by_depth(fitting)}


def are_seen(prompts: Iterable[Prompt], origins: Collection[Origin]) -> Bool[np.ndarray, " prompt"]:
    """Which have the group or the text of an example that a vector was fitted on."""
    keys = []
    for prompt in prompts:
        example = prompt.example
        question = stored_messages(prompt)
        whole = with_prefill(question, example)
        images = [picture.digest for picture in prompt.pictures]
        # Where the user gave groups, one question with other prefills may be independent.
        texts = (question if example.group is None else whole, whole)
        keys.append([group_key(group_of(prompt, question)), *(text_key(t, images) for t in texts)])
    seen_keys = np.concatenate([np.empty(0, np.int64), *(origin.keys for origin in origins)])
    return np.asarray(np.isin(keys, seen_keys).any(axis=1))


def _check_held_out(prompts: Sequence[Prompt], origins: Collection[Origin]) -> None:
    is_seen = are_seen(prompts, origins)
    if is_seen.any():
        first = prompts[int(is_seen.argmax())]
        raise InputError(
            f"{is_seen.sum():,} of {len(prompts):,} examples have the group or the prompt of one "
            f"that a vector was fitted on, such as {first.example.id!r}. Score "
            "others: fit the vectors on one part of cache.split(1, 1), and steer the other."
        )


def _edits(
    vectors: Vectors, scales: Sequence[float], site: str, n_random: int, seed: int
) -> dict[Layer, list[Edit]]:
    """For each layer: at each scale, the vector's edit and then the random directions'."""
    by_layer = {}
    for layer, vector in vectors.items():
        generator = torch.Generator().manual_seed(int(digest(seed, layer)[:15], 16))
        random = F.normalize(torch.randn(n_random, vector.numel(), generator=generator), dim=1)
        directions = [vector, *(vector.norm() * random)]
        by_layer[layer] = [
            edits.add(scale * direction, layer=layer, site=site)
            for scale in scales
            for direction in directions
        ]
    return by_layer


def _tables(
    model: Model,
    questions: Sequence[Question],
    scores: Sequence[Arrays],
    vectors: Vectors,
    scales: Sequence[float],
    n_random: int,
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """By layer and scale, and by example too."""
    first, any_answer, kl = (
        np.stack([arrays[name] for arrays in scores], axis=1) for name in ("first", "all", "kl")
    )
    has_rivals = np.array([len(question.answers) > 1 for question in questions])
    probability = np.exp(first - np.where(has_rivals, any_answer, 0))
    unedited, *edited = map(Run, probability, np.exp(any_answer), kl)
    # In the order of `_edits`: for each layer and scale, the vector's run and then the random ones.
    runs = {
        setting: edited[index * (1 + n_random) : (index + 1) * (1 + n_random)]
        for index, setting in enumerate(product(vectors, scales))
    }
    ids = [question.prompt.example.id for question in questions]
    groups = np.array([group_of(question.prompt.request.prompt) for question in questions])
    lines = []
    by_example = []
    for layer, vector in vectors.items():
        for scale in sorted([0.0, *scales]):
            steered, *random = runs[layer, scale] if scale else [unedited] * (1 + n_random)
            setting = {
                "layer": depth(layer, model.n_layers),
                "normed": layer == "final",
                "scale": scale,
            }
            line = table_line(unedited, steered, random, scale, groups)
            lines.append({**setting, "length": abs(scale) * float(vector.norm()), **line})
            effect = steered.probability - unedited.probability
            columns = {**setting, "id": ids, "group": groups, "effect": effect, **vars(steered)}
            by_example.append(pd.DataFrame(columns))
    table = pd.DataFrame(lines).assign(n_examples=len(ids), n_groups=len(set(groups)))
    return table, pd.concat(by_example, ignore_index=True)


def _what_is_measured(
    encoder: Encoder, questions: Sequence[Question], scores: Sequence[Arrays], table: pd.DataFrame
) -> str:
    pairs = zip(questions, scores, strict=True)
    spellings = Counter(question.spellings[int(arrays["spelling"])] for question, arrays in pairs)
    ((commonest, _),) = spellings.most_common(1)
    first, *others = (repr("".join(encoder.token_texts(tokens))) for tokens in commonest)
    measured = f"{first} against {', '.join(others)}" if others else first
    if len(spellings) > 1:
        measured = f"the first answer, such as {measured},"
    unedited = table[table["scale"] == 0].iloc[0]
    examples = counted(int(unedited.n_examples), "example")
    sentence = (
        f"Unedited, the probability of {measured} is {significant(unedited.probability)}, on "
        f"{examples} in {counted(int(unedited.n_groups), 'group')}."
    )
    if others:
        sentence += (
            f" The answers together have {significant(unedited.on_answers)} of all probability."
        )
    return sentence
