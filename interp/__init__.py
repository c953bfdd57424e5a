"""What a language or vision-language model represents, layer by layer. See docs/api.md.

Names load on first use, so opening a cache never imports transformers or nnsight.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from caches import CacheError as CacheError
    from interp import edits as edits
    from interp import figures as figures
    from interp import geometry as geometry
    from interp import mazes as mazes
    from interp.cache import Cache as Cache
    from interp.cache import open_cache as open_cache
    from interp.capturing import capture as capture
    from interp.errors import InputError as InputError
    from interp.examples import Example as Example
    from interp.generation import generate as generate
    from interp.inputs import read_examples as read_examples
    from interp.models.model import load_model as load_model

_MODULES = ("edits", "figures", "geometry", "mazes")
_NAMES = {
    "caches": ["CacheError"],
    "interp.cache": ["Cache", "open_cache"],
    "interp.capturing": ["PartDone", "capture"],
    "interp.cka": ["layer_cka"],
    "interp.inspection": ["inspect"],
    "interp.gating": ["EarlyExit", "certify_gate"],
    "interp.heads": ["Head"],
    "interp.predicting": ["Predictor"],
    "interp.probing": ["fit_probes"],
    "interp.concepts": ["fit_eraser", "mean_difference"],
    "interp.readout": ["activations", "logit_difference", "logit_lens"],
    "interp.report": ["make_report"],
    "interp.sweeps": ["ablation_sweep", "patching_sweep"],
    "interp.errors": ["InputError"],
    "interp.examples": ["Example"],
    "interp.generation": ["generate"],
    "interp.inputs": ["read_examples"],
    "interp.models.model": ["load_model"],
    "interp.similarity": ["region_similarity", "similarity_curves"],
}
_HOMES = {name: module for module, names in _NAMES.items() for name in names}
__all__ = [*_MODULES, *_HOMES]


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return import_module(f"interp.{name}")
    if name in _HOMES:
        return getattr(import_module(_HOMES[name]), name)
    raise AttributeError(f"module 'interp' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
