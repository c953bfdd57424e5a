"""Each model's engine and self-check, made anew when anything but its tensors' values changes."""

from dataclasses import dataclass
from weakref import WeakKeyDictionary

import torch

from interp.errors import InputError
from interp.models.copies import shared_hooks, shared_tensors
from interp.models.model import Model
from interp.models.weights import parts, switches
from interp.text import Json
from interp.tracing.checks import SelfCheck
from interp.tracing.engine import Engine


@dataclass(frozen=True)
class _ModelState:
    """All about a model that its twins have copied, apart from hooks."""

    tensor_ids: list[int]
    switches: list[Json]
    parts: list[Json]
    shares_prefixes: bool


@dataclass(frozen=True)
class Checked:
    engine: Engine
    check: SelfCheck
    state: _ModelState
    hook_ids: list[int]


_CHECKED: WeakKeyDictionary[Model, Checked] = WeakKeyDictionary()


def checked_engine(model: Model) -> Checked:
    """On the tree if the model is known to allow that and proves it, and else on the plain path."""
    module = model.loaded()
    if torch.is_autocast_enabled(model.device.type):
        raise InputError(
            "Under torch.autocast the model would run in another dtype than its results record. "
            "Leave autocast, and give load_model the dtype."
        )
    tensor_ids = [id(tensor) for tensor in shared_tensors(module)]
    state = _ModelState(
        tensor_ids, switches(module), parts(module), model.architecture.shares_prefixes
    )
    hook_ids = [id(hook) for hook in shared_hooks(module)]
    known = _CHECKED.get(model)
    if known and (known.state, known.hook_ids) == (state, hook_ids):
        return known
    watcher = model.architecture.watcher
    if known and known.state != state:
        watcher.forget()
    check = known.check if known and known.state == state else SelfCheck(module, watcher)
    if any(tensor.is_meta for tensor in module.parameters()):
        model.tree_fault = "some of its weights are offloaded"
    elif state.shares_prefixes:
        model.tree_fault = check.tree_fault
    on_tree = not model.why_plain
    if not on_tree:
        check.check_plain_path()
    engine = Engine(module, watcher, on_tree=on_tree, with_siblings=True)
    _CHECKED[model] = Checked(engine, check, state, hook_ids)
    return _CHECKED[model]
