"""A PyTorch device that computes on the CPU, and refuses what a GPU refuses.

Its tensors do not become NumPy arrays, and do not mix with the CPU's, except with scalars and as
the target of an index. Importing this registers it for good, so use it in a process of its own.
"""

import torch
from torch.utils import _pytree, backend_registration
from torch.utils._python_dispatch import return_and_correct_aliasing

backend_registration._setup_privateuseone_for_python_backend("simulated")
DEVICE = torch.device("simulated:0")
aten = torch.ops.aten
MAY_MIX = {aten.copy_, aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, held):
        layout = {"strides": held.stride(), "storage_offset": held.storage_offset()}
        tensor = cls._make_wrapper_subclass(
            cls, held.shape, dtype=held.dtype, device=DEVICE, **layout
        )
        tensor.held = held
        return tensor

    def __repr__(self):
        return f"OnDevice({self.held})"

    def tolist(self):
        return self.held.tolist()

    def untyped_storage(self):
        return self.held.untyped_storage()

    def __tensor_flatten__(self):  # With the next, it lets `Module.to` swap parameters.
        return ["held"], None

    @staticmethod
    def __tensor_unflatten__(inner, *_):
        return OnDevice(inner["held"])

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        def unwrapped(value):
            if isinstance(value, cls):
                return value.held
            if torch.is_tensor(value) and value.ndim and function.overloadpacket not in MAY_MIX:
                raise RuntimeError(f"Expected all tensors of {function} on the same device.")
            return torch.device("cpu") if isinstance(value, torch.device) else value

        inner, options = _pytree.tree_map(unwrapped, (args, kwargs := kwargs or {}))
        result = function(*inner, **options)
        if kwargs.get("device") == torch.device("cpu"):
            return result
        if function is aten.copy_.default:
            return args[0]
        result = _pytree.tree_map_only(torch.Tensor, cls, result)
        return return_and_correct_aliasing(function, args, kwargs, result)


def _factory(function):
    def made(*args, **options):
        return OnDevice(function(*args, **options | {"device": "cpu"}))

    return made


def _copy(source, target, non_blocking=False):
    getattr(target, "held", target).copy_(getattr(source, "held", source))
    return target


def _set_data(tensor, value):
    """A GPU's tensors may be assigned to the CPU's. A subclass must be swapped in."""
    if isinstance(tensor, OnDevice) or isinstance(value, OnDevice):
        value = value.detach().requires_grad_(tensor.requires_grad)
        vars(value).update(vars(tensor) | vars(value))
        value._is_param = isinstance(tensor, torch.nn.Parameter)
        torch.utils.swap_tensors(tensor, value)
    else:
        torch._C.TensorBase.data.__set__(tensor, value)


torch.Tensor.data = property(torch._C.TensorBase.data.__get__, _set_data)
_library = torch.library.Library("aten", "IMPL")
_library.impl("_copy_from", _copy, "PrivateUse1")
for _function in (aten.empty.memory_format, aten.empty_strided.default, aten.arange.start_step):
    _library.impl(_function, _factory(_function), "PrivateUse1")
