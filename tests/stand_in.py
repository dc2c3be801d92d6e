"""A device that computes on the CPU, and raises wherever CUDA would. Importing this registers it for the process."""

from functools import cache

import torch
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

aten = torch.ops.aten
INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)


class _Backend(_DummyBackendModule):
    def get_amp_supported_dtype(self):
        return [torch.bfloat16, torch.float16]


_setup_privateuseone_for_python_backend("standin", _Backend())
DEVICE, CPU = torch.device("standin", 0), torch.device("cpu")
uploads = []  # the number of elements in each copy from the host
downloads = []  # each operation whose result the host waits for
calls = []  # each operation on the device


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner):
        layout = {"strides": inner.stride(), "storage_offset": inner.storage_offset(), "dtype": inner.dtype}
        tensor = torch.Tensor._make_wrapper_subclass(cls, inner.shape, **layout, device=DEVICE)
        tensor.inner = inner
        return tensor

    def __repr__(self):
        return f"OnDevice({self.inner})"

    # With these two, `Module.to` swaps its parameters in place, which keeps tied weights tied.
    def __tensor_flatten__(self):
        return ["inner"], None

    @staticmethod
    def __tensor_unflatten__(parts, *unused):
        return OnDevice(parts["inner"])

    def tolist(self):
        return self.cpu().tolist()

    def numpy(self):
        raise TypeError("can't convert standin:0 device type tensor to numpy. Use Tensor.cpu() first.")

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return _run(func, *args, **kwargs or {})


def _run(func, *args, **kwargs):
    calls.append(func)
    on_host = []

    def unwrapped(value):
        if isinstance(value, OnDevice):
            return value.inner
        if isinstance(value, torch.Tensor) and value.ndim:
            on_host.append(value)
        return CPU if isinstance(value, torch.device) else value

    plain, options = _each(unwrapped, args), {name: _each(unwrapped, value) for name, value in kwargs.items()}
    if func is aten.copy_.default:
        uploads.extend(tensor.numel() for tensor in on_host if tensor is args[1])
        plain[0].copy_(plain[1])
        return args[0]
    indices = args[1] if func.overloadpacket in INDEXING else ()  # which may be on the host
    if any(all(tensor is not index for index in indices) for tensor in on_host):
        raise RuntimeError(f"Expected all tensors to be on the same device, but {func} got standin:0 and cpu.")
    result = func(*plain, **options)
    if kwargs.get("device") == CPU or func in (aten._local_scalar_dense.default, aten.nonzero.default):
        downloads.append(func)
    if kwargs.get("device") == CPU:
        return result
    result = _each(lambda value: OnDevice(value) if isinstance(value, torch.Tensor) else value, result)
    return return_and_correct_aliasing(func, args, kwargs, result) if _aliases(func) else result


def _each(change, value):
    return type(value)(_each(change, part) for part in value) if type(value) in (list, tuple) else change(value)


@cache
def _aliases(func):
    return any(argument.alias_info for argument in func._schema.arguments)


def _copy_from(source, target, non_blocking=False):
    """`torch.tensor(..., device=)` copies with the subclass's own dispatch switched off."""
    uploads.append(source.numel())
    target.inner.copy_(source)
    return target


# Factories have no tensor to dispatch on.
_library = torch.library.Library("aten", "IMPL")
for name in ("empty.memory_format", "empty_strided", "arange", "arange.start", "arange.start_step", "eye"):
    packet, _, overload = name.partition(".")
    factory = getattr(getattr(aten, packet), overload or "default")
    _library.impl(name, lambda *args, factory=factory, **kwargs: _run(factory, *args, **kwargs), "PrivateUse1")
_library.impl("_copy_from", _copy_from, "PrivateUse1")
