"""Early exit for any classification task: heads at several depths, and a certified gate."""

import json
import logging
import os
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal

import torch

from interp.arguments import CACHE, SHARE, checked, of_class, one_of
from interp.cache.reading import Cache
from interp.errors import InputError
from interp.layers import depth
from interp.probing import targets
from interp.probing.gate_evaluation import GateEvaluation, evaluate_gate
from interp.probing.heads import Head
from interp.probing.origins import group_key
from interp.probing.result import Probes
from interp.probing.splits import check_apart
from interp.rows.spec import RowSpec
from probes import Certificate, Gate, Readouts, certify
from probes.files import staged
from probes.gate import fixed_depth

log = logging.getLogger("interp")
VERSION = 2


@dataclass(frozen=True)
class EarlyExit:
    """Heads at several depths, and the gate that decides which of them answers."""

    heads: Sequence[Head]
    """From the shallowest to the reference, which answers if no other does."""
    gate: Gate
    certificate: Certificate | None = None
    calibration_groups: Sequence[int] = ()
    """Hashes of those that it was certified on."""

    @property
    def spec(self) -> RowSpec:
        """How the rows of its first head were made. The others differ only in their layer."""
        return self.heads[0].spec

    def __repr__(self) -> str:
        layers = ", ".join(str(head.layer) for head in self.heads)
        if len(self.heads) == 1:
            return f"EarlyExit(layer {layers})\nOne head answers for all, so there is no gate."
        lines = [
            f"EarlyExit(layers {layers}, {self.gate})",
            str(self.certificate or "Not certified."),
        ]
        if (last := self.heads[-1]).layer not in ("final", last.n_layers):
            lines.append(
                f"Its last head, at layer {last.layer}, was the most accurate on the tuning groups."
            )
        return "\n".join(lines)

    @checked(test=CACHE)
    def evaluate(self, test: Cache) -> GateEvaluation:
        """Its accuracy and mean blocks beside those of every fixed depth, with no model.

        `test` holds groups that neither the heads nor the certificate have seen.
        """
        _check_kind(self.heads[0], test)
        calibration_groups = set(self.calibration_groups)
        if any(group_key(record.group) in calibration_groups for record in test.examples):
            raise InputError("The gate was certified on some of these groups. Test it on others.")
        unseen = _unseen_examples(self.heads[0], test, "test")
        return evaluate_gate(self.gate, self.heads, readouts(self.heads, unseen), unseen)

    @checked()
    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write gate.json, and a folder for each head."""
        fields = {
            "version": VERSION,
            "n_heads": len(self.heads),
            "gate": asdict(self.gate),
            "certificate": asdict(self.certificate) if self.certificate else None,
            "calibration_groups": self.calibration_groups,
        }
        with staged(folder) as place:
            for number, head in enumerate(self.heads):
                head.save(place / f"head-{number}")
            (place / "gate.json").write_text(json.dumps(fields, indent=1))

    @classmethod
    @checked()
    def load(cls, folder: str | os.PathLike[str]) -> "EarlyExit":
        """What `save` wrote."""
        try:
            fields = json.loads(Path(folder, "gate.json").read_bytes())
            version = fields["version"]
            if version not in (1, VERSION):
                raise ValueError(f"its format is {version}, and this release reads 1 to {VERSION}")
            heads = [Head.load(Path(folder, f"head-{n}")) for n in range(fields["n_heads"])]
            certificate = Certificate(**fields["certificate"]) if fields["certificate"] else None
            return cls(
                heads, Gate(**fields["gate"]), certificate, fields.get("calibration_groups", ())
            )
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InputError(f"{folder} does not hold a readable gate: {error}.") from None


@checked(
    probes=of_class("Probes", "what fit_probes returns"),
    calibration=CACHE,
    risk=SHARE,
    confidence=SHARE,
    reference=one_of("last", "best"),
)
def certify_gate(
    probes: Probes,
    calibration: Cache,
    *,
    risk: float = 0.05,
    confidence: float = 0.95,
    reference: Literal["last", "best"] = "last",
) -> EarlyExit:
    """The earliest-exiting gate shown to add at most `risk` errors to the `reference` head.

    That is the "last" head, or the "best" one on the tuning groups, after which no block runs. The
    loss of a group is the share of its examples that the gate gets wrong and the reference right.
    The bound holds with `confidence`. The tuning groups of `probes` fix the order of the tests.
    `calibration` holds other groups, drawn like those to come. If no gate passes, the reference
    always answers, and it says why.
    """
    heads = exit_heads(probes.heads.values())
    if reference == "best":
        heads = heads[: best_head(readouts(heads, probes.split.tune)) + 1]
    check_apart(probes.split.train, calibration)
    check_apart(probes.split.tune, calibration)
    if any(r.is_edited for cache in (probes.split.train, calibration) for r in cache.examples):
        raise InputError(
            "A Predictor applies no edits, so a gate is not certified on rows that were captured "
            "with some. Capture them without edits."
        )
    _check_kind(heads[0], calibration)
    calibration = _unseen_examples(heads[0], calibration, "calibration")
    if len(heads) == 1:
        return EarlyExit(heads, Gate())
    gate, certificate = certify(
        readouts(heads, probes.split.tune),
        readouts(heads, calibration),
        risk=risk,
        confidence=confidence,
    )
    groups = sorted({group_key(record.group) for record in calibration.examples})
    return EarlyExit(heads, gate, certificate, groups)


def best_head(rows: Readouts) -> int:
    """The shallowest of those that are right on the most rows."""
    return max(range(len(rows.depths)), key=lambda head: int(rows.right(fixed_depth(head)).sum()))


def _check_kind(head: Head, cache: Cache) -> None:
    if changes := head.differences(cache):
        raise InputError(
            "A gate is judged on rows made as those of its heads were, but this cache has other "
            f"{'; '.join(changes)}."
        )


def _unseen_examples(head: Head, cache: Cache, part: str) -> Cache:
    """Without copies of what the head was fitted on, or examples that a Predictor refuses."""
    rows = head.rows_of(cache)
    unusable = set(rows.table["id"][head.has_seen(rows)])
    unusable |= {record.id for record in cache.examples if head.has_seen_group(record)}
    if head.leaves_out_first_token:
        table = rows.cache.table(pool=head.pool)
        unusable |= set(table["id"][rows.cache.at_first_token(pool=head.pool)])
    if len(unusable) == len(cache):
        raise InputError(f"Every {part} example has rows or a group that the heads were fitted on.")
    if unusable:
        log.warning(
            "%d of %d %s examples are left out: the heads were fitted on the same rows or groups, "
            "or they are at position 0.",
            len(unusable),
            len(cache),
            part,
        )
    return cache.select(lambda record: record.id not in unusable)


def exit_heads(heads: Iterable[Head]) -> list[Head]:
    """One head for each depth above zero, ending at full depth, where the normed state wins."""
    by_depth = {_depth(head): head for head in heads}
    chosen = [by_depth[n_blocks] for n_blocks in sorted(by_depth) if n_blocks > 0]
    if len(chosen) < 2 or max(by_depth) != chosen[0].n_layers:
        raise InputError("Early exit needs a head at the layer 'final', and one or more before it.")
    if chosen[0].classes is None or chosen[0].spec.site != "residual":
        raise InputError("Early exit needs classification heads on the residual stream.")
    return chosen


def readouts(heads: Sequence[Head], cache: Cache) -> Readouts:
    """What each head says about a cache's labelled examples, and which answers are right."""
    first = heads[0]
    rows = targets.labelled(cache, first.target, first.pool)
    if len(rows.table) > rows.table["id"].nunique():
        raise InputError(
            "A gate needs one row for each example. Capture the last token, or fit "
            "the probes with pool='mean' or pool='concat'."
        )
    cache = cache.select(rows.table["id"])
    return Readouts(
        probabilities=torch.stack([head.outputs(cache) for head in heads]),
        correct=rows.encoded_for(first.classes) > 0,
        groups=[cache.joined_groups[record.group] for record in cache.examples],
        depths=[_depth(head) for head in heads],
    )


def _depth(head: Head) -> int:
    return depth(head.layer, head.n_layers)
