"""What the cache will hold once a run has finished, and what is still to be computed for that."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from math import prod
from typing import cast

from caches import CacheError, Inventory, Manifest, Needs
from caches.manifest import SiteInfo, row_shape
from interp.capturing.jobs import Selection
from interp.capturing.survey import Survey
from interp.errors import InputError
from interp.layers import PATTERN, Layer, StackName, Tap, by_depth
from interp.models.architecture import Architecture
from interp.models.sites import BUILT_IN, SITES
from interp.rows.attended import Onto
from interp.rows.info import INFO_TENSORS

_INFO_BYTES = 49
"""Of one row."""
_WEIGHT_BYTES = 4
"""Patterns are stored in float32."""


@dataclass(frozen=True)
class Task:
    """Entries that lack the same taps. With none, they lack only what describes their rows."""

    stack: StackName
    taps: tuple[Tap, ...]
    keys: list[str]


@dataclass(frozen=True)
class Contents:
    """Every example of a cache has every one of these layers."""

    layers: dict[str, list[Layer]]
    sites: dict[str, SiteInfo]

    @classmethod
    def of(
        cls, architecture: Architecture, layers: Mapping[str, list[Layer]], onto: Onto | None = None
    ) -> "Contents":
        sites = {}
        for name in layers:
            site = architecture.site(name)
            shapes = architecture.row_shapes(name)
            first = next(iter(shapes.values()))
            sites[name] = SiteInfo(stack=site.stack, row_shape=list(first))
            if others := {str(k): list(shape) for k, shape in shapes.items() if shape != first}:
                sites[name]["other_shapes"] = others
            if name not in BUILT_IN:
                sites[name]["module"] = site.description
        if onto and PATTERN not in sites:
            raise InputError("onto sums attention patterns, so it needs the site 'pattern'.")
        if onto:
            sites[PATTERN]["onto"] = onto
        return cls(dict(layers), sites)

    @classmethod
    def held_by(cls, manifest: Manifest) -> "Contents":
        return cls(manifest.settings["layers"], manifest.sites)

    @property
    def stacks(self) -> set[StackName]:
        return {site["stack"] for site in self.sites.values()}

    @property
    def onto(self) -> Onto | None:
        return cast(Onto | None, self.sites[PATTERN].get("onto")) if PATTERN in self.sites else None

    def fitted(self, selection: Selection) -> Selection:
        """The selection, with what these patterns need of it."""
        if PATTERN not in self.sites:
            return selection
        site = self.sites[PATTERN]
        n_heads = sum(row_shape(site, layer)[0] for layer in self.layers[PATTERN])
        return replace(selection, onto=self.onto, n_pattern_heads=n_heads)

    def taps(self, stack: StackName) -> list[Tap]:
        in_stack = [name for name, site in self.sites.items() if site["stack"] == stack]
        return [Tap(name, layer) for name in in_stack for layer in self.layers[name]]

    def together_with(self, other: "Contents") -> "Contents":
        for name in self.sites.keys() & other.sites.keys():
            if self.sites[name].get("onto") != other.sites[name].get("onto"):
                raise CacheError(
                    f"The cache's patterns have onto={self.sites[name].get('onto')!r}. Give the "
                    "same, overwrite, or choose another folder."
                )
            if self.sites[name] != other.sites[name]:
                raise CacheError(
                    f"The cache's site {name!r} is {self.sites[name]}, but the site of that name "
                    f"is now {other.sites[name]}. Rename it, or choose another folder."
                )
        sites = self.sites | other.sites
        layers = {
            name: by_depth([*self.layers.get(name, ()), *other.layers.get(name, ())])
            for name in sites
        }
        return Contents(layers, sites)

    def with_complete_layers(
        self, architecture: Architecture, survey: Survey, inventory: Inventory
    ) -> "Contents":
        """These, and others that the shards have for every example, as after a lost manifest."""
        layers: dict[str, list[Layer]] = {}
        for stack in self.stacks:
            keys = (key for key, entry in survey.entries.items() if entry.stack == stack)
            complete = frozenset.intersection(*{inventory.held(key) for key in keys})
            for name in sorted({tensor.partition("/")[0] for tensor in complete if "/" in tensor}):
                # Patterns need records of their keys, and a registered site may be unknown now.
                if name != PATTERN and (name in SITES or name.endswith((".input", ".output"))):
                    held = (k for k in architecture.layers(name) if str(Tap(name, k)) in complete)
                    layers[name] = list(held)
        return self.together_with(Contents.of(architecture, layers))

    def needs(self, survey: Survey) -> Needs:
        names = {stack: self._tensor_names(stack) for stack in self.stacks}
        rows = {key: names[entry.stack] for key, entry in survey.entries.items()}
        return rows | survey.annotation_needs()

    def tasks(self, survey: Survey, inventory: Inventory, keys: Iterable[str]) -> list[Task]:
        """What these entries lack, keeping their order."""
        names = {stack: self._tensor_names(stack) for stack in self.stacks}
        alike: dict[tuple[StackName, frozenset[str]], list[str]] = defaultdict(list)
        for key in keys:
            stack = survey.entries[key].stack
            if lacking := inventory.lacking(key, names[stack]):
                alike[stack, lacking].append(key)
        return [
            Task(stack, tuple(tap for tap in self.taps(stack) if str(tap) in lacking), task_keys)
            for (stack, lacking), task_keys in alike.items()
        ]

    def n_bytes(self, task: Task, survey: Survey, value_bytes: int) -> int:
        entries = [survey.entries[key] for key in task.keys]
        sizes = {tap: prod(row_shape(self.sites[tap.site], tap.layer)) for tap in task.taps}
        n_heads = sum(size for tap, size in sizes.items() if tap.site == PATTERN)
        row_bytes = (sum(sizes.values()) - n_heads) * value_bytes + _INFO_BYTES
        return sum(e.n_rows * (row_bytes + _WEIGHT_BYTES * n_heads * e.n_keys) for e in entries)

    def _tensor_names(self, stack: StackName) -> frozenset[str]:
        return frozenset([*INFO_TENSORS, *map(str, self.taps(stack))])
