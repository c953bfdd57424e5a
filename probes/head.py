"""A fitted linear head, and its files."""

import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor

from probes.errors import ProbeError

VERSION = 1


@dataclass(frozen=True, eq=False)
class LinearHead:
    weight: Tensor = field(repr=False)
    """[output, d], in raw activation units."""
    bias: Tensor = field(repr=False)
    classes: list[Any] | None = None
    """None for a regression."""
    temperature: float = 1.0
    penalty: float = 0.0
    source: dict[str, Any] = field(default_factory=dict, repr=False)
    """Where its training rows came from."""

    def __call__(self, x: Tensor) -> Tensor:
        """Class probabilities [row, class], or a regression's values [row, 1]."""
        output = x.to("cpu", torch.float32) @ self.weight.T + self.bias
        return output if self.classes is None else (output / self.temperature).softmax(-1)

    def predict(self, x: Tensor) -> list[Any]:
        if self.classes is None:
            return self(x)[:, 0].tolist()
        return [self.classes[index] for index in self(x).argmax(-1).tolist()]

    def direction(self, of: Any = None) -> Tensor:
        """The gradient in raw units of the value, or of class `of` against the others' mean.

        With two classes `of` defaults to the second.
        """
        if self.classes is None:
            return self.weight[0].clone()
        if of not in self.classes and not (of is None and len(self.classes) == 2):
            raise ProbeError(f"Name the class whose direction is wanted: one of {self.classes}.")
        own = self.weight[1 if of is None else self.classes.index(of)]
        return own - (self.weight.sum(0) - own) / (len(self.classes) - 1)

    def to_sklearn(self) -> Any:
        """A fitted LogisticRegression or Ridge that takes raw activations."""
        from sklearn.linear_model import LogisticRegression, Ridge

        weight, bias = (x.double().numpy() / self.temperature for x in (self.weight, self.bias))
        if self.classes is None:
            estimator = Ridge()
            estimator.coef_, estimator.intercept_ = weight[0], bias[0]
        else:
            estimator = LogisticRegression()
            if len(self.classes) == 2:
                weight, bias = np.diff(weight, axis=0), np.diff(bias)
            estimator.coef_, estimator.intercept_ = weight, bias
            estimator.classes_ = np.array(self.classes)
        estimator.n_features_in_ = self.weight.shape[1]
        return estimator

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write head.safetensors and head.json."""
        folder, fields = Path(folder), dict(vars(self))
        folder.mkdir(parents=True, exist_ok=True)
        tensors = {name: fields.pop(name).contiguous() for name in ("weight", "bias")}
        (folder / "head.safetensors").write_bytes(save(tensors))
        (folder / "head.json").write_text(json.dumps({"version": VERSION, **fields}, indent=1))

    @classmethod
    def load(cls, folder: str | os.PathLike[str]) -> Self:
        try:
            fields = json.loads(Path(folder, "head.json").read_bytes())
            if (version := fields.pop("version")) != VERSION:
                raise ValueError(f"its format is {version}, and this release reads {VERSION}")
            tensors = load_file(Path(folder, "head.safetensors"))
            return cls(tensors["weight"].clone(), tensors["bias"].clone(), **fields)
        except (OSError, ValueError, KeyError, TypeError, SafetensorError) as error:
            raise ProbeError(f"{folder} does not hold a readable head: {error}.") from None
