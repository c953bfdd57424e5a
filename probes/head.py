"""A fitted linear head, and its files."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
from jaxtyping import Float, Int64
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor

from probes.errors import ProbeError
from probes.files import staged

if TYPE_CHECKING:
    from sklearn.linear_model import LogisticRegression, Ridge

VERSION = 2
_JSON_FIELDS = ("classes", "temperature", "penalty", "source")
_TENSOR_FIELDS = (
    "weight",
    "bias",
    "seen_rows",
    "seen_groups",
    "hidden_weight",
    "hidden_bias",
    "query",
)
Class = str | int | float | bool
Classes = Sequence[Class]
"""In the order of a head's outputs."""


@dataclass(frozen=True, eq=False)
class LinearHead:
    """A classifier or a regression that takes raw activations."""

    weight: Float[Tensor, "output d"] = field(repr=False)
    bias: Float[Tensor, " output"] = field(repr=False)
    classes: Classes | None = None
    """None for a regression."""
    temperature: float = 1.0
    penalty: float = 0.0
    source: dict[str, Any] = field(default_factory=dict, repr=False)
    """Where its training rows came from."""
    seen_rows: Int64[Tensor, " row"] | None = field(default=None, repr=False)
    """The ids of the rows that it was trained or tuned on. Format 1 has none."""
    seen_groups: Int64[Tensor, " key"] | None = field(default=None, repr=False)
    """The same for their groups."""
    hidden_weight: Float[Tensor, "hidden d_in"] | None = field(default=None, repr=False)
    hidden_bias: Float[Tensor, " hidden"] | None = field(default=None, repr=False)
    """Of an MLP: a layer with ReLU that comes first, and whose outputs `weight` takes."""
    query: Float[Tensor, " d"] | None = field(default=None, repr=False)
    """Of an attention probe: it takes an example's tokens, pooled by `attend` with this."""

    @property
    def width(self) -> int:
        """Of the rows that it takes."""
        return (self.weight if self.hidden_weight is None else self.hidden_weight).shape[1]

    def __call__(self, x: Float[Tensor, "*row d"]) -> Float[Tensor, "*row output"]:
        """Class probabilities, or a column of values for each target. Rows may have a shape."""
        output = self.logits(x)
        return output if self.classes is None else (output / self.temperature).softmax(-1)

    def logits(self, x: Float[Tensor, "*row d"]) -> Float[Tensor, "*row output"]:
        if x.ndim > 2 and x.shape[-1] != self.width:
            x = x.flatten(1)
        x = x.to("cpu", torch.float32)
        if self.hidden_weight is not None:
            x = torch.nn.functional.linear(x, self.hidden_weight, self.hidden_bias).relu()
        return x @ self.weight.T + self.bias

    def predict(self, x: Float[Tensor, "row d"]) -> list[Any]:
        """Each row's most probable class, of the type that the labels had, or its values."""
        if self.classes is None:
            return self(x).squeeze(1).tolist()
        return [self.classes[index] for index in self(x).argmax(-1).tolist()]

    def direction(self, of: Class | None = None) -> Float[Tensor, " d"]:
        """The gradient in raw units of the value, or of class `of` against the others' mean.

        With two classes `of` defaults to the second.
        """
        self._check_linear()
        if self.classes is None:
            return self.weight[0].clone()
        if of not in self.classes and not (of is None and len(self.classes) == 2):
            raise ProbeError(f"Name the class whose direction is wanted: one of {self.classes}.")
        chosen = self.weight[1 if of is None else self.classes.index(of)]
        mean_of_others = (self.weight.sum(0) - chosen) / (len(self.classes) - 1)
        return chosen - mean_of_others

    def to_sklearn(self) -> "LogisticRegression | Ridge":
        """A fitted scikit-learn estimator that takes raw activations."""
        from sklearn.linear_model import LogisticRegression, Ridge

        if self.query is not None:
            raise ProbeError("An attention probe pools tokens itself, which no estimator does.")
        self._check_linear()
        weight = self.weight.double().numpy() / self.temperature
        bias = self.bias.double().numpy() / self.temperature
        if self.classes is None:
            estimator = Ridge()
            if len(weight) == 1:
                weight = weight[0]
                bias = bias[0]
        else:
            estimator = LogisticRegression()
            estimator.classes_ = np.array(self.classes)
            if len(self.classes) == 2:  # scikit-learn keeps one row: the second class's log odds
                weight = np.diff(weight, axis=0)
                bias = np.diff(bias)
        estimator.coef_ = weight
        estimator.intercept_ = bias
        estimator.n_features_in_ = self.weight.shape[1]
        return estimator

    def _check_linear(self) -> None:
        if self.hidden_weight is not None:
            raise ProbeError("An MLP has no one direction or linear form. Fit a logistic probe.")

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write head.safetensors and head.json."""
        values = {name: getattr(self, name) for name in _TENSOR_FIELDS}
        tensors = {name: x.contiguous() for name, x in values.items() if x is not None}
        fields = {name: getattr(self, name) for name in _JSON_FIELDS}
        with staged(folder) as place:
            (place / "head.safetensors").write_bytes(save(tensors))
            (place / "head.json").write_text(json.dumps({"version": VERSION, **fields}, indent=1))

    @classmethod
    def load(cls, folder: str | os.PathLike[str]) -> Self:
        try:
            fields = json.loads(Path(folder, "head.json").read_bytes())
            version = fields.pop("version")
            if version not in (1, VERSION):
                raise ValueError(f"its format is {version}, and this release reads 1 to {VERSION}")
            tensors = load_file(Path(folder, "head.safetensors"))
            fields |= {name: tensor.clone() for name, tensor in tensors.items()}
            return cls(**fields)
        except (OSError, ValueError, KeyError, TypeError, SafetensorError) as error:
            raise ProbeError(f"{folder} does not hold a readable head: {error}.") from None
