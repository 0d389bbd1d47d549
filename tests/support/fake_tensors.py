"""CUDA tensors without a card. They have shapes but no values, and each call on them is checked and recorded."""

from typing import Any, NamedTuple

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, in_kernel_invocation_manager
from torch.utils._mode_utils import no_dispatch
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten

CUDA = torch.device("cuda", 0)
FAKE_MODE = FakeTensorMode(allow_non_fake_inputs=True)  # One for the process, since libraries cache tensors.

# Written in terms of other ops, but a card runs each as one fused kernel.
_FUSED = (aten.scaled_dot_product_attention.default, aten.rms_norm.default)
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_CUDA_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CUDA)


class Call(NamedTuple):
    """One call that would reach the card."""

    library: str  # "torch", "kitchen" or "triton".
    name: str
    arguments: dict[Any, Any]  # By name. Kitchen's are by position.
    result: Any = None
    kernel: Any = None  # Torch's op, or Triton's function.


def tensors_in(values):
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, (list, tuple)):
            yield from tensors_in(value)


def _signature(value):
    if isinstance(value, FakeTensor):
        return value.shape, value.stride(), value.dtype
    if isinstance(value, torch.Tensor):
        return value.shape, value.dtype
    if isinstance(value, (list, tuple)):
        return tuple(map(_signature, value))
    return type(value), value


def _on_card(meta):
    return FakeTensor(FAKE_MODE, meta, CUDA)


class Recorder(TorchDispatchMode):
    """Follows each op down to the kernels that it launches. Tensors on the CPU stay real."""

    _checked: dict = {}  # noqa: RUF012  The result's layout, for each call that has passed torch's checks.

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if op is torch.ops.prim.device.default:
            return op(*args)
        if any(kind not in (FakeTensor, torch.Tensor) for kind in types):
            return NotImplemented  # A quantized tensor's own handler goes first, and its calls come back here.
        if op.namespace != "aten":
            with self:  # A custom op's real body, where the fake mode would run only its shape function.
                return op.redispatch(_CUDA_KERNEL, *args, **kwargs)
        if op.has_kernel_for_dispatch_key(_COMPOSITE) and op not in _FUSED:
            with self:
                return op._op_dk(_COMPOSITE, *args, **kwargs)

        has_fakes = any(isinstance(tensor, FakeTensor) for tensor in tensors_in((*args, *kwargs.values())))
        target = torch.device(kwargs.get("device") or (CUDA if has_fakes else "cpu"))
        if not has_fakes and target.type != "cuda":
            with no_dispatch():
                return op(*args, **kwargs)
        if op is aten._local_scalar_dense.default or target.type == "cpu":
            return self._read_back(op, args[0], kwargs)
        if op.is_view:
            return self._view(op, args, kwargs)
        result = self._checked_result(op, args, kwargs)
        names = (argument.name for argument in op._schema.arguments)
        self.calls.append(Call("torch", op._opname, dict(zip(names, args, strict=False)) | kwargs, result, op))
        return result

    def _read_back(self, op, tensor, kwargs):
        """Whatever the host reads from the card is 1."""
        self.calls.append(Call("torch", "host sync", {}))
        with no_dispatch():
            ones = torch.ones(tensor.shape, dtype=kwargs.get("dtype") or tensor.dtype)
            return ones.item() if op is aten._local_scalar_dense.default else ones

    def _view(self, op, args, kwargs):
        with in_kernel_invocation_manager(FAKE_MODE):
            result = op(*args, **kwargs)
        return list(map(_on_card, result)) if isinstance(result, list) else _on_card(result)

    def _checked_result(self, op, args, kwargs):
        """Torch's checks take most of the time, so a call that has passed them once is not checked again."""
        key = op, _signature(args), _signature(tuple(kwargs.items()))
        if layout := self._checked.get(key):
            shape, strides, dtype = layout
            with no_dispatch():
                return _on_card(torch.empty_strided(shape, strides, dtype=dtype, device="meta"))
        result = op(*args, **kwargs)
        if isinstance(result, FakeTensor) and not op._schema.is_mutable and op is not aten._unsafe_view.default:
            self._checked[key] = _signature(result)
        return result
