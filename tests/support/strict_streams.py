"""A stand-in for CUDA's streams, events and pinned memory that fails on any race which a GPU could lose.

    with strict_streams() as gpu:
        ...  # Code that uses ops/transfers.py, with GPU as its device.

Each stream counts the work queued on it, and knows how far every other stream must have got before its next work
starts. What a GPU needs, and this checks:
- a copy waits for the kernels that were queued when its target was allocated, since that memory may be theirs;
- nothing reads a target, and it is not freed, until the computing stream has waited for the copy;
- memory is not unpinned while a copy may be reading it.
A target also holds garbage until that wait, which shows a race in compiled code, where no single op can be watched.
"""

import importlib
import weakref
from collections import Counter
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from types import SimpleNamespace
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

GPU = torch.device("cpu:0")  # Torch copies on every move to it.
OUT_OF_MEMORY = 2
aten = torch.ops.aten

_installed = []
_pinned_by = {}  # Address: the stand-in that holds it.


class Race(AssertionError):
    pass


@dataclass
class Event:
    stream: str
    after: Counter  # How much of each stream's work is done when this one fires.


@dataclass
class _Copy:
    position: int
    target: weakref.ref
    values: torch.Tensor


def _plain(tensor):
    return [tensor._qdata, *tree_leaves(list(vars(tensor._params).values()))] if hasattr(tensor, "_qdata") else [tensor]


def _bytes_of(storage):
    return torch.empty(0, dtype=torch.uint8).set_(storage)


class Stream:
    def __init__(self, gpu, name):
        self.gpu, self.name, self.after = gpu, name, Counter()

    def queue(self, kind, detail):
        self.after[self.name] += 1
        self.gpu.log.append((kind, self.name, detail))
        return self.after[self.name]

    def record_event(self):
        return Event(self.name, self.after.copy())

    def wait_event(self, event):
        self.after |= event.after
        self.gpu.log.append(("wait", self.name, (event.stream, event.after[event.stream])))
        self.gpu.deliver()

    def synchronize(self):
        self.gpu.host_has_seen |= self.after
        self.gpu.log.append(("synchronize", self.name, None))


class _Watch(TorchDispatchMode):
    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return self.gpu.run(func, args, kwargs or {})


class StrictCuda:
    """Takes the place of `torch.cuda`. `log` has what was queued, in the host's order: (kind, stream, detail)."""

    def __init__(self, pinnable_bytes, watch_ops):
        self.pinnable_bytes, self.watch_ops = pinnable_bytes, watch_ops
        self.computing = self.current = Stream(self, "compute")
        self.copying = Stream(self, "copy")
        self.host_has_seen = Counter()
        self.log, self.races = [], []
        self.resident = set()  # Ids of parameters that would be on a real GPU already.
        self.pinned = {}  # Address: size.
        self.held_bytes = self.peak_bytes = 0  # Of the targets of copies.
        self._allocator = []
        self._last_read = {}  # By pinned address: the position of the last copy from it.
        self._allocated_at = weakref.WeakKeyDictionary()
        self._in_flight = {}  # By the target's address.

    def begin_afresh(self):
        """Starts a new log, as if the host had waited for the GPU."""
        self.log, self.peak_bytes = [], self.held_bytes
        self._last_read.clear()
        for known in (self.host_has_seen, self.computing.after, self.copying.after):
            known.clear()

    def mark(self, kind):
        self.computing.queue(kind, None)

    def summary(self):
        sizes = {"pinned": sum(self.pinned.values()), "peak": self.peak_bytes, "held": self.held_bytes}
        return {"log": self.log, **sizes}

    def Stream(self, device):
        return self.copying

    def current_stream(self, device=None):
        return self.current

    @contextmanager
    def stream(self, stream):
        before, self.current = self.current, stream
        try:
            with nullcontext() if self.watch_ops else _Watch(self):
                yield
        finally:
            self.current = before

    def _pin_memory(self, tensor):
        """In place of `Tensor.pin_memory`, whose memory torch's allocator never gives back."""
        copy = tensor.clone()
        if self._register(copy.data_ptr(), copy.nbytes, 0):
            raise RuntimeError("CUDA error: out of memory")
        self._allocator.append(copy)
        return copy

    def _register(self, address, size, flags):
        if sum(self.pinned.values()) + size > self.pinnable_bytes:
            return OUT_OF_MEMORY
        self.pinned[address], _pinned_by[address] = size, self
        self.log.append(("pin", "host", size))
        return 0

    def _unregister(self, address):
        if self._last_read.pop(address, 0) > self.host_has_seen["copy"]:
            self.races.append("memory was unpinned while a copy may be reading it")
        del self.pinned[address]
        return 0

    def _pinned_range(self, tensor):
        return next((start for start, size in self.pinned.items() if 0 <= tensor.data_ptr() - start < size), None)

    def run(self, func, args, kwargs):
        if self.current is self.copying:
            assert func is aten.copy_.default, f"{func} on the copy stream"
            return self._copy(*args[:2])
        leaves = tree_leaves((args, kwargs))
        parts = [part for leaf in leaves if torch.is_tensor(leaf) for part in _plain(leaf) if torch.is_tensor(part)]
        if self._in_flight and any(part.data_ptr() in self._in_flight for part in parts):
            raise Race(f"{func} uses a weight before the wait for its copy")
        result = func(*args, **kwargs)
        if func is aten.empty.memory_format:
            self._allocated_at[result.untyped_storage()] = self.computing.after["compute"]
        elif func.overloadpacket in (aten.to, aten._to_copy) and self._is_upload(leaves):
            self.computing.queue("blocking copy", sum(part.nbytes for part in parts))
        else:
            self.computing.queue("kernel", None)
        return result

    def _is_upload(self, arguments):
        to_the_gpu = any(isinstance(argument, torch.device) and argument == GPU for argument in arguments)
        return to_the_gpu and isinstance(arguments[0], torch.nn.Parameter) and id(arguments[0]) not in self.resident

    def _copy(self, target, source):
        storage = target.untyped_storage()
        if self.watch_ops and self.copying.after["compute"] < self._allocated_at[storage]:
            raise Race("a copy writes to memory that earlier kernels may still be using")
        pinned = self._pinned_range(source)
        position = self.copying.queue("pageable copy" if pinned is None else "pinned copy", source.nbytes)
        if pinned is not None:
            self._last_read[pinned] = position
        self._in_flight[target.data_ptr()] = _Copy(position, weakref.ref(storage), source.clone())
        _bytes_of(storage).fill_(0x7B)
        self.held_bytes += target.nbytes
        self.peak_bytes = max(self.peak_bytes, self.held_bytes)
        weakref.finalize(storage, self._freed, target.data_ptr(), target.nbytes)
        return target

    def _freed(self, address, size):
        self.held_bytes -= size
        if self._in_flight.pop(address, None):
            self.races.append("a copy's target was freed before the wait for it")

    def deliver(self):
        with torch._C._DisableTorchDispatch():
            for address, copy in list(self._in_flight.items()):
                if copy.position <= self.computing.after["copy"]:
                    del self._in_flight[address]
                    _bytes_of(copy.target()).copy_(copy.values.reshape(-1).view(torch.uint8))

    @contextmanager
    def installed(self, package="quantloader"):
        transfers = importlib.import_module(f"{package}.ops.transfers")
        with ExitStack() as stack:
            stack.enter_context(mock.patch.object(transfers, "cuda", self))
            stack.enter_context(mock.patch.object(transfers, "can_overlap", lambda device: device == GPU))
            stack.enter_context(mock.patch.object(torch.cuda, "cudart", cudart))
            stack.enter_context(mock.patch.object(torch.Tensor, "pin_memory", lambda tensor: self._pin_memory(tensor)))
            _installed.append(self)
            stack.callback(_installed.pop)
            if self.watch_ops:
                stack.enter_context(_Watch(self))
            yield self
        if self.races:  # These come to light in finalizers, which cannot raise.
            raise Race(self.races[0])


def cudart():
    """In place of `torch.cuda.cudart`, which ComfyUI pins through."""
    return SimpleNamespace(
        cudaHostRegister=lambda *arguments: _installed[-1]._register(*arguments),
        cudaHostUnregister=lambda address: _pinned_by.pop(address)._unregister(address),
    )


def strict_streams(pinnable_bytes=2**40, watch_ops=True):
    return StrictCuda(pinnable_bytes, watch_ops).installed()
