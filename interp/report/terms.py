"""The words that a section uses, with their meanings."""

import re
from collections.abc import Collection, Mapping
from fnmatch import fnmatchcase

COMMON = {
    "layer": "Layer k is the model's state after k blocks, and layer 0 its input. For heads and "
    "other parts of a block, it is block k, counted from 0.",
    "final": "The last layer, after the model's final normalisation.",
    "group": "Examples that are not independent, such as two questions on one picture. Splits "
    "keep a group whole, and intervals count groups.",
    "interval": "A 95% confidence interval. In a sentence it stands in brackets after its value.",
    "row": "One activation vector: that of a token, a region or a whole example.",
    "region": "A box or a mask on a picture. Its vector is the mean of the visual tokens that it "
    "covers, weighted by area.",
    "held-out": "Not used to fit or to choose anything.",
    "probe": "A small model, mostly linear, that is trained to read a label from one layer.",
    "baseline": "The same task, learnt without the model's activations.",
    "cosine": "The cosine of the angle between two vectors: 1 if they point the same way.",
    "AUROC": "The chance that a row of a class gets a higher score than one outside it. Guessing "
    "gives 0.5.",
    "R²": "The share of a target's variance that is predicted. Its mean alone gives 0.",
    "logit difference": "The log of the odds of one answer against the other.",
    "KL divergence": "How far one distribution over tokens is from another, in nats.",
    "steering": "Adding a vector to the model's activations as it runs.",
    "lens": "The model's output head, applied to an earlier layer to see what it would say there.",
    "CKA": "Centred kernel alignment: 1 if two layers are equal up to rotation and scale, and 0 "
    "if they are unrelated.",
}


def used_in(text: str, definitions: Mapping[str, str]) -> dict[str, str]:
    """Those that occur as words, or in the plural."""

    def occurs(name: str) -> bool:
        return bool(re.search(rf"(?<![\w-]){re.escape(name)}s?(?![\w-])", text, re.IGNORECASE))

    return {key: meaning for key, meaning in definitions.items() if any(map(occurs, _names(key)))}


def of_columns(columns: Collection[str], definitions: Mapping[str, str]) -> dict[str, str]:
    """For these alone, and each once. A name that ends in * stands for all that begin so."""
    by_key: dict[str, list[str]] = {}
    for column in columns:
        keys = [k for k in definitions if any(fnmatchcase(column, name) for name in _names(k))]
        if keys:
            by_key.setdefault(keys[0], []).append(column)
    return {", ".join(names): definitions[key] for key, names in by_key.items()}


def _names(key: str) -> list[str]:
    return key.split(", ")
