"""Which tensors of which entries some shards hold, and which of the shards a cache needs."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cache

from caches.shards import Shard

Needs = Mapping[str, frozenset[str]]
"""For each entry's key, the names of the tensors that it must have."""
_NOTHING = frozenset[str]()


@dataclass(frozen=True)
class Use:
    """The part of a shard that a cache needs."""

    shard: Shard
    keys: list[str]
    names: frozenset[str]

    @property
    def is_whole(self) -> bool:
        return len(self.keys) == len(self.shard.entries) and self.names == self.shard.names

    @property
    def n_bytes(self) -> int:
        """At most."""
        entries = self.shard.entries
        share = sum(len(entries[key]) for key in self.keys) / sum(map(len, entries.values()))
        return round(share * self.shard.path.stat().st_size)


class Inventory:
    def __init__(self, shards: Iterable[Shard] = ()) -> None:
        self.shards: list[Shard] = []
        self._held: dict[str, frozenset[str]] = {}
        # Very many entries have the same few sets of names, which they share.
        self._union = cache(frozenset[str].union)
        self._difference = cache(frozenset[str].difference)
        for shard in shards:
            self.add(shard)

    def add(self, shard: Shard) -> None:
        self.shards.append(shard)
        for key in shard.entries:
            self._held[key] = self._union(self.held(key), shard.names)

    def held(self, key: str) -> frozenset[str]:
        return self._held.get(key, _NOTHING)

    def lacking(self, key: str, names: frozenset[str]) -> frozenset[str]:
        return self._difference(names, self.held(key))

    def satisfies(self, needs: Needs) -> bool:
        return not any(self.lacking(key, names) for key, names in needs.items())

    def uses(self, needs: Needs) -> list[Use]:
        """Shards that give all that is needed and here, those with nothing else in them first."""
        candidates = []
        for shard in self.shards:
            if keys := [key for key in shard.entries if key in needs]:
                candidates.append(Use(shard, keys, shard.names & needs[keys[0]]))
        chosen = []
        covered = Inventory()
        for use in sorted(candidates, key=lambda use: not use.is_whole):
            if any(covered.lacking(key, use.names) for key in use.keys):
                chosen.append(use)
                covered.add(use.shard)
        return chosen
