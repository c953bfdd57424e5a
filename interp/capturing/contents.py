"""What the cache will hold once a run has finished, and what is still to be computed for that."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from math import prod

from caches import CacheError, Inventory, Manifest, Needs
from caches.manifest import SiteInfo
from interp.capturing.survey import Survey
from interp.layers import Layer, StackName, Tap, by_depth
from interp.models.architecture import Architecture
from interp.models.sites import BUILT_IN, SITES
from interp.rows.info import INFO_TENSORS

_INFO_BYTES = 49
"""Of one row."""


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
    def of(cls, architecture: Architecture, layers: Mapping[str, list[Layer]]) -> "Contents":
        sites = {}
        for name in layers:
            site = architecture.site(name)
            sites[name] = SiteInfo(stack=site.stack, row_shape=list(architecture.row_shape(name)))
            if name not in BUILT_IN:
                sites[name]["module"] = site.description
        return cls(dict(layers), sites)

    @classmethod
    def held_by(cls, manifest: Manifest) -> "Contents":
        return cls(manifest.settings["layers"], manifest.sites)

    @property
    def stacks(self) -> set[StackName]:
        return {site["stack"] for site in self.sites.values()}

    def taps(self, stack: StackName) -> list[Tap]:
        in_stack = [name for name, site in self.sites.items() if site["stack"] == stack]
        return [Tap(name, layer) for name in in_stack for layer in self.layers[name]]

    def together_with(self, other: "Contents") -> "Contents":
        for name in self.sites.keys() & other.sites.keys():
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
            for name in (name for name, site in SITES.items() if site.stack == stack):
                held = [k for k in architecture.layers(name) if str(Tap(name, k)) in complete]
                if held:
                    layers[name] = held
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
        n_values = sum(prod(self.sites[tap.site]["row_shape"]) for tap in task.taps)
        n_rows = sum(survey.entries[key].n_rows for key in task.keys)
        return n_rows * (n_values * value_bytes + _INFO_BYTES)

    def _tensor_names(self, stack: StackName) -> frozenset[str]:
        return frozenset([*INFO_TENSORS, *map(str, self.taps(stack))])
