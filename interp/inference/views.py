"""The lens and the scores of tokens, as a report's explorer shows them."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from interp.capturing.groups import group_of, stored_messages, with_prefill
from interp.encoding.encoder import Encoder
from interp.encoding.prompts import Prompt
from interp.encoding.regions import regions_of
from interp.images import preview
from interp.results import views
from interp.results.views import Shown, View

_N_SCORED = 24
_SCORES = ("logprob", "entropy", "unedited_logprob", "kl")


def lens_example(encoder: Encoder, prompt: Prompt, table: pd.DataFrame) -> Shown:
    """From the table of `logit_lens`."""
    has_words = "word" in table
    lines = table if has_words else table[table["rank"] == 1]
    place = "region" if "region" in table else "position"
    layers = lines["layer"].unique().tolist()
    places = lines.drop_duplicates(place)

    def by_layer_option_and_place(column: str) -> np.ndarray:
        return lines[column].to_numpy().reshape(len(layers), len(places), -1).transpose(0, 2, 1)

    tokens = by_layer_option_and_place("token")
    size = prompt.pictures[0].size if prompt.pictures else None
    if place == "region" and size:
        regions = regions_of(prompt)
        numbers = places["region"].to_numpy()
        on_first = numbers[regions.info.image[numbers] == 0]
        part = views.region_part(
            np.asarray(regions.shapes), size, prompt.example.region_labels, on_first
        )
        parts = [part._replace(rows=numbers.searchsorted(part.rows))] if len(on_first) else []
    else:
        texts = encoder.token_texts(prompt.ids[places["position"]].tolist())
        parts = views.token_parts(places.assign(token_text=texts), size)
    note = f"{encoder.model.name}."
    if len(prompt.pictures) > 1:
        note += f" This is image 1 of {len(prompt.pictures)}."
    example_views = [
        views.value_view(
            "Logit lens",
            "Probability" if has_words else "Probability of the likeliest token",
            part,
            by_layer_option_and_place("probability"),
            layers=layers,
            option_name="Word",
            options=_word_names(lines.head(tokens.shape[1])) if has_words else [],
            words=None if has_words else tokens,
            note=note,
        )
        for part in parts
    ]
    return _shown(prompt, example_views)


def _word_names(lines: pd.DataFrame) -> list[str]:
    """From the lines of one layer and place. A word that was given twice is named twice."""
    return [f"{word} ({token!r})" for word, token in lines[["word", "token"]].to_numpy()]


def scored_examples(
    encoder: Encoder, prompts: Sequence[Prompt], table: pd.DataFrame
) -> list[Shown]:
    """The first few, from the table of `token_logprobs`."""
    examples = []
    for prompt in prompts[:_N_SCORED]:
        tokens = table[table["id"] == prompt.example.id]
        scores = tokens.filter(_SCORES)
        example_views = [
            views.value_view(
                "Scores",
                "Nats",
                part,
                scores.to_numpy().T[None],
                option_name="Score",
                options=list(scores),
                note=f"{encoder.model.name}.",
            )
            for part in views.token_parts(tokens.assign(token_text=tokens["token"]), None)
        ]
        examples.append(_shown(prompt, example_views))
    return examples


def _shown(prompt: Prompt, example_views: Sequence[View]) -> Shown:
    example = prompt.example
    messages = with_prefill(stored_messages(prompt), example)
    picture = None
    if prompt.pictures:
        first = prompt.pictures[0]
        picture = views.picture_of(preview(first.open()), first.size, np.empty((0, 4)))
    image_keys = [each.digest for each in prompt.pictures]
    condition = example.labels.get("condition")
    return views.shown(
        example.id, group_of(prompt), condition, messages, image_keys, picture, example_views
    )
