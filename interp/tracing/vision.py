"""Running the vision tower: once for each distinct view, and only for views that are needed."""

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import groupby
from operator import attrgetter

import numpy as np
import torch
from cachetools import LRUCache
from jaxtyping import Float, Int64
from torch import Tensor

from caches import digest
from interp.encoding.encoder import Encoder
from interp.encoding.patches import patches_by_view
from interp.encoding.pictures import Picture
from interp.encoding.prompts import Positions
from interp.layers import Tap
from interp.models.families import TowerInputs
from interp.tracing.activations import Activations, concatenated
from interp.tracing.engine import Engine
from interp.tracing.lanes import Lanes
from interp.tracing.requests import Request
from interp.tracing.visit import PassEdit, Visit

CPU_VIEWS = 1
"""On a CPU one view already fills the cores, and more would only overflow their caches."""
GPU_VIEWS = 32
_GPU_THREADS = 8
_KEPT_BYTES = 64 * 2**20
_N_PROMPTS_AHEAD = 4

Features = Float[Tensor, "token level width"]
"""A view's embeddings, and then what each later block is given."""


@dataclass(frozen=True)
class PictureView:
    """One view of one of a request's images."""

    request: Request
    image: int
    index: int

    @property
    def picture(self) -> Picture:
        return self.request.prompt.pictures[self.image]


@dataclass(frozen=True)
class _Prepared:
    """One view as the tower takes it."""

    inputs: TowerInputs
    digest: str
    edits: Sequence[PassEdit] = ()


class Tower:
    def __init__(self, engine: Engine, lanes: Lanes, encoder: Encoder) -> None:
        self._engine = engine
        self._lanes = lanes
        self._encoder = encoder
        on_cpu = engine.twin.device.type == "cpu"
        self.n_views_at_once = CPU_VIEWS if on_cpu else GPU_VIEWS
        self._threads = ThreadPoolExecutor(1 if on_cpu else _GPU_THREADS)
        self._preparing: dict[str, Future[list[_Prepared]]] = {}
        self._recent = LRUCache[str, Features](_KEPT_BYTES, getsizeof=lambda x: x.nbytes)

    def prefetch(self, pictures: Iterable[Picture]) -> None:
        """Start preparing these images while the model works."""
        for picture in pictures:
            if picture.digest not in self._preparing:
                self._preparing[picture.digest] = self._threads.submit(self._prepare, picture)

    def features(self, views: Sequence[PictureView]) -> list[Features]:
        by_picture = self._prepared([view.picture for view in views])
        wanted = [self._edited(view, by_picture[view.picture.digest][view.index]) for view in views]
        features = {v.digest: self._recent[v.digest] for v in wanted if v.digest in self._recent}
        missing = list({v.digest: v for v in wanted if v.digest not in features}.values())
        unedited = [view for view in missing if not view.edits]
        batches = []
        for _, run in groupby(unedited, lambda view: view.inputs["pixel_values"].shape[1:]):
            alike = list(run)
            starts = range(0, len(alike), self.n_views_at_once)
            batches += [alike[start : start + self.n_views_at_once] for start in starts]
        batches += [[view] for view in missing if view.edits]
        encoded = self._lanes.map(self._encode, iter(batches), len(batches))
        for batch, of_batch in zip(batches, encoded, strict=True):
            for view, computed in zip(batch, of_batch, strict=True):
                features[view.digest] = computed
                if computed.nbytes <= _KEPT_BYTES:
                    self._recent[view.digest] = computed
        return [features[view.digest] for view in wanted]

    def read(self, requests: Sequence[Request], taps: Sequence[Tap]) -> Iterator[Activations]:
        """Taps of the tower itself, for requests whose positions are patches."""
        for number, request in enumerate(requests):
            by_picture = self._prepared(request.prompt.pictures)
            for later in requests[number + 1 : number + 1 + _N_PROMPTS_AHEAD]:
                self.prefetch(later.prompt.pictures)
            parts = []
            for (image, index), patches in self._patches_by_view(request).items():
                _, rows = _among(request.positions, patches)
                if len(rows):
                    view = PictureView(request, image, index)
                    prepared = self._edited(view, by_picture[view.picture.digest][index])
                    parts.append(self._trace(prepared, len(patches), rows, taps))
            yield concatenated(parts)

    def _patches_by_view(self, request: Request) -> dict[tuple[int, int], range]:
        return patches_by_view(self._encoder.model, request.prompt)

    def _edited(self, view: PictureView, prepared: _Prepared) -> _Prepared:
        """With the edits that act on this view, which are then part of its digest."""
        edits = []
        for placed in view.request.tower_edits:
            patches = self._patches_by_view(view.request)[view.image, view.index]
            chosen, tokens = _among(placed.positions, patches)
            if len(chosen):
                edits.append(PassEdit(placed.edit, tokens, chosen))
        if not edits:
            return prepared
        effects = (digest(step.edit.effect, step.tokens, step.chosen) for step in edits)
        return _Prepared(prepared.inputs, digest(prepared.digest, *effects), edits)

    def _prepare(self, picture: Picture) -> list[_Prepared]:
        family = self._engine.architecture.vision
        assert family
        prepared = []
        for inputs in family.split(self._encoder.pixels(picture.open())):
            inputs["pixel_values"] = inputs["pixel_values"].to(self._engine.twin.dtype)
            prepared.append(_Prepared(inputs, digest(*inputs.values())))
        return prepared

    def _prepared(self, pictures: Sequence[Picture]) -> dict[str, list[_Prepared]]:
        """The views of each picture, by its digest."""
        self.prefetch(pictures)
        digests = {picture.digest for picture in pictures}
        return {name: self._preparing.pop(name).result() for name in digests}

    @torch.no_grad()
    def _encode(self, engine: Engine, views: Sequence[_Prepared]) -> list[Features]:
        model = engine.twin.base_model
        inputs = {**self._batch(views), "return_dict": True}
        if edits := views[0].edits:
            visit = Visit(0, [], torch.empty(0), edits)
            output = engine.edited_call(model.get_image_features, inputs, visit)
        else:
            output = model.get_image_features(**inputs)
        levels = [output.pooler_output, *getattr(output, "deepstack_features", ())]
        return [torch.stack([level[n] for level in levels], dim=1) for n in range(len(views))]

    def _trace(
        self, prepared: _Prepared, n_patches: int, rows: Int64[Tensor, " row"], taps: Sequence[Tap]
    ) -> Activations:
        engine = self._engine
        visit = Visit(n_patches, taps, rows.to(engine.twin.device), prepared.edits)
        family = engine.architecture.vision
        assert family and family.tower
        method = attrgetter(family.tower.entry)(engine.twin.base_model)
        return engine.trace(engine.base, self._batch([prepared]), visit, method)

    def _batch(self, views: Sequence[_Prepared]) -> TowerInputs:
        device = self._engine.twin.device
        return {
            name: torch.cat([view.inputs[name].to(device) for view in views])
            for name in views[0].inputs
        }


def _among(positions: Positions, patches: range) -> tuple[Tensor, Tensor]:
    """Which of these positions lie among a view's patches, and where in that view."""
    chosen = np.flatnonzero((positions >= patches.start) & (positions < patches.stop))
    return torch.from_numpy(chosen), torch.from_numpy(positions[chosen] - patches.start)
