"""A stand-in for a GPU. Its tensors hold values, but mix with no others and have no `.numpy()`."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

DEVICE = torch.device("meta")
aten = torch.ops.aten
_MAY_MIX = (aten.copy_.default, aten.index.Tensor, aten.index_put_.default)


class _Elsewhere(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, values):
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset()}
        tensor = cls._make_wrapper_subclass(
            cls, values.shape, dtype=values.dtype, device=DEVICE, **layout
        )
        tensor.held = values
        return tensor

    @classmethod
    def __torch_dispatch__(cls, function, types, arguments=(), options=None):
        raise AssertionError("It has outlived its device.")


class OtherDevice(TorchDispatchMode):
    """While it is entered, DEVICE computes."""

    n_products = 0

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        options = dict(options or {})
        tensors = [x for x in tree_leaves((arguments, options)) if isinstance(x, torch.Tensor)]
        is_elsewhere = any(isinstance(x, _Elsewhere) for x in tensors)
        if is_elsewhere and function not in _MAY_MIX:
            strangers = [x for x in tensors if x.ndim and not isinstance(x, _Elsewhere)]
            assert not strangers, f"{function} has tensors on two devices"
        elif is_elsewhere and function is not aten.copy_.default:
            assert isinstance(arguments[0], _Elsewhere), f"{function} indexes the CPU from afar"
        self.n_products += is_elsewhere and function in (aten.mm.default, aten.bmm.default)
        if options.get("device") is not None:
            is_elsewhere = torch.device(options["device"]) == DEVICE
            options["device"] = torch.device("cpu")
        held, options = tree_map_only(_Elsewhere, lambda x: x.held, (arguments, options))
        result = function(*held, **options)
        if function._schema.is_mutable and result is held[0]:
            return arguments[0]
        return tree_map_only(torch.Tensor, _Elsewhere, result) if is_elsewhere else result
