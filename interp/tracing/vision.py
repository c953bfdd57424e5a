"""Running the vision tower: once for each distinct view, and only for views that are needed."""

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import torch
from cachetools import LRUCache
from jaxtyping import Float
from torch import Tensor

from caches import digest
from interp.encoding.encoder import Encoder
from interp.encoding.pictures import Picture
from interp.encoding.prompts import Prompt
from interp.layers import Tap
from interp.models.families import TowerInputs, View
from interp.tracing.activations import Activations, concatenated
from interp.tracing.engine import Engine
from interp.tracing.visit import Visit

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
    picture: Picture
    index: int


@dataclass(frozen=True)
class _Prepared:
    """One view as the tower takes it."""

    inputs: TowerInputs
    digest: str


class Tower:
    def __init__(self, engine: Engine, encoder: Encoder) -> None:
        self._engine = engine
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
        wanted = [by_picture[view.picture.digest][view.index] for view in views]
        features = {v.digest: self._recent[v.digest] for v in wanted if v.digest in self._recent}
        missing = list({v.digest: v for v in wanted if v.digest not in features}.values())
        for start in range(0, len(missing), self.n_views_at_once):
            batch = missing[start : start + self.n_views_at_once]
            for view, computed in zip(batch, self._encode(batch), strict=True):
                features[view.digest] = computed
                if computed.nbytes <= _KEPT_BYTES:
                    self._recent[view.digest] = computed
        return [features[view.digest] for view in wanted]

    def read(self, prompts: Sequence[Prompt], taps: Sequence[Tap]) -> Iterator[Activations]:
        """Taps of the tower itself for each prompt: a row for each patch, but no thumbnail's."""
        for index, prompt in enumerate(prompts):
            by_picture = self._prepared(prompt.pictures)
            for later in prompts[index + 1 : index + 1 + _N_PROMPTS_AHEAD]:
                self.prefetch(later.pictures)
            yield concatenated(
                [
                    self._trace(view, prepared, taps)
                    for picture, layout in zip(prompt.pictures, prompt.layouts, strict=True)
                    for view, prepared in zip(layout.views, by_picture[picture.digest], strict=True)
                    if not view.thumbnail
                ]
            )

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
    def _encode(self, views: Sequence[_Prepared]) -> list[Features]:
        model = self._engine.twin.base_model
        output = model.get_image_features(**self._batch(views), return_dict=True)
        levels = [output.pooler_output, *getattr(output, "deepstack_features", ())]
        return [torch.stack([level[n] for level in levels], dim=1) for n in range(len(views))]

    def _trace(self, view: View, prepared: _Prepared, taps: Sequence[Tap]) -> Activations:
        engine = self._engine
        family = engine.architecture.vision
        assert family and family.tower
        n_patches = len(family.tower.patch_boxes(engine.twin.config, view))
        visit = Visit(n_patches, taps, torch.arange(n_patches, device=engine.twin.device))
        method = engine.twin.base_model.get_image_features
        return engine.trace(engine.base, self._batch([prepared]), visit, method)

    def _batch(self, views: Sequence[_Prepared]) -> TowerInputs:
        device = self._engine.twin.device
        return {
            name: torch.cat([view.inputs[name].to(device) for view in views])
            for name in views[0].inputs
        }
