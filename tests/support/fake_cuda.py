"""A CUDA GPU that runs nothing, for following real code up to its launches.

    with fake_gpu((8, 9)) as calls:
        F.linear(x, weight)  # On tensors made with device="cuda".

Torch's meta functions check each op, and kitchen's CUDA backend runs with its own constraints and assertions. Only the
driver's answers and the launches themselves are stood in for. Nothing here comes from the emulator or `cuda_rules`.
"""

import importlib.util
import inspect
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cache
from types import SimpleNamespace
from unittest import SkipTest, mock

import torch
from comfy_kitchen.backends import cuda as kitchen_cuda_backend
from comfy_kitchen.registry import registry

from .fake_tensors import CUDA, FAKE_MODE, Call, Recorder

HAS_TRITON = importlib.util.find_spec("triton") is not None


def skip_on_a_real_gpu():
    if torch.cuda.is_available():
        raise SkipTest("fake tensors would stay in caches that the tests on the real GPU use")


class _KitchenLaunches:
    """In place of kitchen's compiled module, with the same functions."""

    def __init__(self, compiled, calls):
        self._compiled, self._calls = compiled, calls

    def __getattr__(self, name):
        real = getattr(self._compiled, name)

        def launch(*args, **kwargs):
            self._calls.append(Call("kitchen", name, dict(enumerate(args)) | kwargs))
            return True  # Some say whether they took the call.

        return launch if callable(real) else real


def _replace(stack, owner, **values):
    for name, value in values.items():
        stack.enter_context(mock.patch.object(owner, name, value))


def _stand_in_for_driver(stack, capability):
    major, minor = capability
    properties = SimpleNamespace(
        name=f"fake sm_{major}{minor}",
        major=major,
        minor=minor,
        multi_processor_count=128,
        shared_memory_per_block=48 << 10,
        shared_memory_per_block_optin=(227 if major in (9, 10) else 99) << 10,
    )
    _replace(
        stack,
        torch.cuda,
        current_device=lambda: CUDA.index,
        current_stream=lambda device=None: SimpleNamespace(cuda_stream=0),
        device=lambda device: nullcontext(),
        get_device_capability=lambda device=None: capability,
        get_device_properties=lambda device=None: properties,
        is_current_stream_capturing=lambda: False,
        synchronize=lambda device=None: None,
    )
    # These two build their tensor beneath the dispatcher, which would start the driver.
    make = torch.tensor

    def tensor(data, *, device=None, **options):
        return make(data, **options).to(device or "cpu")

    def new_tensor(like, data, *, dtype=None, device=None):
        return tensor(data, dtype=dtype or like.dtype, device=device or like.device)

    _replace(stack, torch, tensor=tensor)
    _replace(stack, torch.Tensor, new_tensor=new_tensor)


@cache
def _kitchen_constraints():
    with mock.patch.object(kitchen_cuda_backend, "_CUBLASLT_AVAILABLE", True):
        return kitchen_cuda_backend._build_constraints()


def _set_up_kitchen(stack, capability, with_cuda, calls):
    """As ComfyUI does: never its Triton backend, and its CUDA one only in a build for CUDA 13."""
    backend = kitchen_cuda_backend
    for table in (registry._backends, registry._capabilities, registry._constraints, registry._unavailable):
        stack.enter_context(mock.patch.dict(table))
    stack.enter_context(mock.patch.dict(vars(registry), _compute_capability=capability))
    _replace(stack, registry, _disabled={"triton"} if with_cuda else {"triton", "cuda"})
    if not with_cuda:
        return
    if backend._C is None:
        raise SkipTest("this comfy-kitchen was built without its CUDA kernels")
    registry.register("cuda", backend, _kitchen_constraints())
    _replace(stack, backend, check_rope_inplace=lambda *_, **__: None)  # It compares addresses.
    _replace(stack, backend, _C=_KitchenLaunches(backend._C, calls), _wrap_for_dlpack=lambda tensor: tensor)
    for name, value in list(vars(backend).items()):
        if isinstance(value, dict) and name.endswith(("_cache", "_workspaces", "_tensors")):
            _replace(stack, backend, **{name: {}})  # What it remembers of the last gpu.


_signature = cache(inspect.signature)


def _record_triton(stack, calls):
    from triton.runtime.jit import KernelInterface

    def launcher(kernel, grid):
        def launch(*args, **kwargs):
            signature = _signature(kernel.fn)
            named = {name: value for name, value in kwargs.items() if name in signature.parameters}
            arguments = signature.bind(*args, **named).arguments | kwargs  # With options such as `num_warps`.
            calls.append(Call("triton", kernel.fn.__name__, arguments, None, kernel.fn))

        return launch

    _replace(stack, KernelInterface, __getitem__=launcher)


@contextmanager
def fake_gpu(capability, kitchen_cuda=True):
    """Yields the list that gathers the calls. Without `kitchen_cuda`, kitchen is as in a cu128 build of torch."""
    recorder = Recorder()
    with ExitStack() as stack:
        _stand_in_for_driver(stack, capability)
        _set_up_kitchen(stack, capability, kitchen_cuda, recorder.calls)
        if HAS_TRITON:
            _record_triton(stack, recorder.calls)
        with torch.inference_mode(), FAKE_MODE, recorder:
            yield recorder.calls
