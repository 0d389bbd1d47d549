"""CUDA tensors without a GPU. They have layouts but no values, and each call on them is checked and recorded.

The checks are those of torch's `FakeTensor`. It is slow, so it sees each distinct call once.
"""

from functools import cache
from typing import Any, NamedTuple

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._mode_utils import no_dispatch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

aten = torch.ops.aten

CUDA = torch.device("cuda", 0)
FAKE_MODE = FakeTensorMode(allow_non_fake_inputs=True)

# Written in terms of other ops, but a GPU runs each as one fused kernel.
_FUSED = (aten.scaled_dot_product_attention.default, aten.rms_norm.default)
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_CUDA_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CUDA)


class Call(NamedTuple):
    """One call that would reach the GPU."""

    library: str  # "torch", "kitchen" or "triton".
    name: str
    arguments: dict[Any, Any]  # By name. Most of kitchen's are by position.
    result: Any = None
    kernel: Any = None  # Triton's function.


class Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor):
        return cls(tuple(tensor.shape), tensor.stride(), tensor.storage_offset(), tensor.dtype)

    def as_fake(self):
        last = sum((length - 1) * stride for length, stride in zip(self.shape, self.strides, strict=True))
        with no_dispatch():
            storage = torch.empty(self.offset + max(last, 0) + 1, dtype=self.dtype, device="meta")
            return FakeTensor(FAKE_MODE, storage.as_strided(self.shape, self.strides, self.offset), CUDA)


class OnGpu(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, layout):
        shape, strides, offset, dtype = layout
        tensor = torch.Tensor._make_wrapper_subclass(cls, shape, strides, offset, dtype=dtype, device=CUDA)
        tensor.fixed_layout = layout
        return tensor

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return NotImplemented  # The recorder does the work.

    def data_ptr(self):
        """Every allocation is aligned."""
        return self.storage_offset() * self.element_size()

    def __repr__(self):
        return f"OnGpu{tuple(self.fixed_layout)}"


def tensors_in(values):
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, (list, tuple)):
            yield from tensors_in(value)


def _signature(value):
    if type(value) is OnGpu:
        return value.fixed_layout
    if isinstance(value, (list, tuple)):
        return tuple(map(_signature, value))
    if isinstance(value, torch.Tensor):
        return "cpu", Layout.of(value)
    return type(value), value


def _with_tensors(result):
    if isinstance(result, Layout):
        return OnGpu(result)
    return type(result)(map(_with_tensors, result)) if isinstance(result, (list, tuple)) else result


_results = {}  # As layouts, for each call that has passed torch's checks.


def _checked_result(op, args, kwargs):
    key = op, _signature(args), _signature(tuple(kwargs.items()))
    if key not in _results:
        if torch.Tag.inplace_view in op.tags and op is not aten.detach_.default:
            raise NotImplementedError(f"{op} changes a tensor's layout in place, which a fake GPU cannot follow")
        fake_args, fake_kwargs = tree_map_only(OnGpu, lambda tensor: tensor.fixed_layout.as_fake(), (args, kwargs))
        _results[key] = tree_map_only(torch.Tensor, Layout.of, op(*fake_args, **fake_kwargs))
    if _traits(op).is_mutable:
        return kwargs["out"] if "out" in kwargs else args[0]
    return _with_tensors(_results[key])


class _Traits(NamedTuple):
    argument_names: list[str]
    is_custom: bool
    is_made_of_other_ops: bool
    is_mutable: bool
    is_view: bool


@cache
def _traits(op):
    return _Traits(
        argument_names=[argument.name for argument in op._schema.arguments],
        is_custom=op.namespace != "aten",
        is_made_of_other_ops=op.has_kernel_for_dispatch_key(_COMPOSITE) and op not in _FUSED,
        is_mutable=op._schema.is_mutable,
        is_view=op.is_view or op in (aten._unsafe_view.default, aten.detach_.default),
    )


class Recorder(TorchDispatchMode):
    """Follows each op down to the kernels that it launches. Tensors on the CPU stay real. Enter `FAKE_MODE` first."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if any(kind not in (OnGpu, torch.Tensor) for kind in types):
            return NotImplemented  # A quantized tensor's own handler goes first, and its calls come back here.
        kwargs, traits = kwargs or {}, _traits(op)
        if traits.is_custom:
            with self:  # Its real body, where the fake mode would run only its shape function.
                return op.redispatch(_CUDA_KERNEL, *args, **kwargs)
        if traits.is_made_of_other_ops:
            with self:
                return op._op_dk(_COMPOSITE, *args, **kwargs)

        reads_gpu, target = OnGpu in types, kwargs.get("device")
        writes_gpu = reads_gpu if target is None else target.type == "cuda"
        if not reads_gpu and not writes_gpu:
            with no_dispatch():
                return op(*args, **kwargs)
        if not writes_gpu or op is aten._local_scalar_dense.default:
            return self._read_back(op, args[0], kwargs)
        result = _checked_result(op, args, kwargs)
        if not traits.is_view:
            arguments = dict(zip(traits.argument_names, args, strict=False)) | kwargs
            self.calls.append(Call("torch", op._opname, arguments, result))
        return result

    def _read_back(self, op, tensor, kwargs):
        """Whatever the host reads from the GPU is 1."""
        self.calls.append(Call("torch", "host sync", {}))
        with no_dispatch():
            ones = torch.ones(tensor.shape, dtype=kwargs.get("dtype") or tensor.dtype)
            return ones.item() if op is aten._local_scalar_dense.default else ones
