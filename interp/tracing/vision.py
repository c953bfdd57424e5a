"""Running the vision tower: once for each distinct view, and only for views that are needed."""

from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import torch
from torch import Tensor

from caches import digest
from interp.encoding.prompts import Encoder, Picture, Prompt
from interp.tracing.engine import Engine, trace_tower

_Pixels = list[tuple[str, dict[str, Tensor]]]
"""For each view, a hash of the tower's input, and that input."""
_KEPT_BYTES = 64 * 2**20


class Tower:
    def __init__(self, engine: Engine, encoder: Encoder) -> None:
        self._engine, self._encoder = engine, encoder
        on_cpu = engine.twin.device.type == "cpu"
        # On a CPU one view already fills the cores, and more would only overflow their caches.
        self.n_at_once = 1 if on_cpu else 32
        self._threads = ThreadPoolExecutor(1 if on_cpu else 8)
        self._coming: dict[str, Future[_Pixels]] = {}
        self._kept: OrderedDict[str, Tensor] = OrderedDict()

    def prefetch(self, pictures: Iterable[Picture]) -> None:
        """Start preparing these images while the model works."""
        for picture in pictures:
            if picture.digest not in self._coming:
                self._coming[picture.digest] = self._threads.submit(self._prepare, picture)

    def _prepare(self, picture: Picture) -> _Pixels:
        family, dtype = self._encoder.model.vision, self._engine.twin.dtype
        assert family
        views = family.split(self._encoder.pixels(picture.open()))
        for view in views:
            view["pixel_values"] = view["pixel_values"].to(dtype)
        return [(digest(*view.values()), view) for view in views]

    def _take(self, pictures: Sequence[Picture]) -> dict[str, _Pixels]:
        self.prefetch(pictures)
        return {name: self._coming.pop(name).result() for name in {p.digest for p in pictures}}

    @torch.no_grad()
    def features(self, views: Sequence[tuple[Picture, int]]) -> list[Tensor]:
        """For each view [token, 1 + deep, d]: its embeddings, then what later blocks are given."""
        pixels = self._take([picture for picture, _ in views])
        wanted = [pixels[picture.digest][view] for picture, view in views]
        missing = [
            (name, inputs) for name, inputs in dict(wanted).items() if name not in self._kept
        ]
        for start in range(0, len(missing), self.n_at_once):
            names, inputs = zip(*missing[start : start + self.n_at_once], strict=True)
            output = self._engine.base._module.get_image_features(
                **self._batch(inputs), return_dict=True
            )
            levels = [output.pooler_output, *getattr(output, "deepstack_features", ())]
            for row, name in enumerate(names):
                self._kept[name] = torch.stack([level[row] for level in levels], dim=1)
        for name, _ in wanted:
            self._kept.move_to_end(name)
        found = [self._kept[name] for name, _ in wanted]
        while sum(tensor.nbytes for tensor in self._kept.values()) > _KEPT_BYTES:
            self._kept.popitem(last=False)
        return found

    def layers(self, prompts: Sequence[Prompt], layers: list[int]) -> Iterator[Tensor]:
        """The tower's own layers for each prompt, as [layer, patch, d]."""
        family = self._encoder.model.vision
        assert family and family.tower
        for index, prompt in enumerate(prompts):
            pixels = self._take(prompt.pictures)
            self.prefetch(p for later in prompts[index + 1 : index + 5] for p in later.pictures)
            found = [
                trace_tower(self._engine.base, family.tower, self._batch([inputs]), layers)
                for picture, layout in zip(prompt.pictures, prompt.layouts, strict=True)
                for view, (_, inputs) in zip(layout.views, pixels[picture.digest], strict=True)
                if not view.thumbnail
            ]
            yield torch.cat(found, dim=1)

    def _batch(self, views: Sequence[dict[str, Tensor]]) -> dict[str, Tensor]:
        device = self._engine.twin.device
        return {name: torch.cat([view[name].to(device) for view in views]) for name in views[0]}
