"""Sends each call to its kernel, which is checked before its first use in a process. A check can only veto."""

from __future__ import annotations

import logging
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace

import torch

from .. import devices
from ..decode import decode
from ..kernels import int8, operands
from ..kernels.backend import EAGER, PLAIN, TRITON, Int8Weight, load_backend
from ..kernels.call import BESIDE, Call, forget_prepared
from ..kernels.exact import exact_linear
from ..packed import PackedWeight
from ..scheme import Scheme
from . import check, reasons
from .case import Case, Length
from .plan import EXACT, Plan, dequantizer, make_plan, summarize, usable_backends
from .reasons import Choice, Reason

logger = logging.getLogger("quantloader")

_BACKEND_TITLES = {TRITON: "Triton", EAGER: "the dequantizer of PyTorch and comfy-kitchen"}
_EAGER_FOLD_BYTES = 14  # What adding a LoRA to INT8 codes moves for each weight, without Triton.


def _raised(error: Exception) -> str:
    return f"it raised an error ({reasons.error_text(error)})"


def _is_capturing(device: torch.device) -> bool:
    with devices.activate(device):
        return devices.is_capturing(device)


def _run_check(find_fault: Callable[[], str], device: torch.device, kernel_id: str, title: str) -> str:
    """The fault, or nothing. Running out of memory is no fault, and is the host's to handle."""
    with devices.activate(device):
        devices.synchronize(device)  # An earlier kernel's error is not ours.
        try:
            with devices.lasting_allocations():
                return find_fault()
        except Exception as error:
            if devices.is_out_of_memory(error):
                raise
            try:
                devices.synchronize(device)
            except RuntimeError:  # CUDA does not recover from a bad memory access.
                raise RuntimeError(reasons.crashed(kernel_id, title, error)) from error
            return _raised(error)


class Selector:
    """Holds every choice that this process has made."""

    def __init__(self) -> None:
        self.calls: defaultdict[Scheme, Counter[str]] = defaultdict(Counter)  # By kernel id.
        self.lora_calls: Counter[str] = Counter()  # By the way that the branch arrived.
        # Calls read these without the lock. Only the making of an entry takes it.
        self._plans: dict[Case, Plan] = {}
        self._backends: dict[tuple[object, ...], str] = {}
        self._vetoes: dict[tuple[object, ...], Reason] = {}
        self._lock = threading.RLock()
        self._is_precise = ContextVar("is_precise", default=False)

    def call_totals(self) -> Counter[str]:
        """How often each kernel has run in this process."""
        return sum(list(self.calls.values()), Counter())

    def faults(self) -> list[tuple[str, str]]:
        """The id of each kernel or backend that has been vetoed in this process, and why."""
        named = ((str(key[2] if len(key) > 2 else key[0]), reason.text) for key, reason in list(self._vetoes.items()))
        return list(dict.fromkeys(named))

    def forget(self) -> None:
        """Drops every choice that this process has made, as a restart would."""
        with self._lock:
            for table in (self._plans, self._backends, self._vetoes, operands.constants):
                table.clear()
            int8.hadamard.cache_clear()
            forget_prepared()

    @contextmanager
    def precise_inputs(self, is_precise: bool = True) -> Iterator[None]:
        """Within this, and in this thread, no kernel rounds its input to 4 bits. Compiled code obeys it as it is."""
        token = self._is_precise.set(is_precise)
        try:
            yield
        finally:
            self._is_precise.reset(token)

    def _veto(self, key: tuple[object, ...], reason: Reason, device: torch.device) -> None:
        with self._lock:
            if reason not in self._vetoes.values():
                logger.warning("quantloader: on %s, %s. %s", devices.identify(device).name, *reason[:2])
            self._vetoes[key] = reason

    def _veto_backend(self, backend: str, device: torch.device, fault: str) -> None:
        remedy = reasons.triton_remedy(devices.identify(device)) if backend == TRITON else ""
        self._veto((backend, device), reasons.vetoed(_BACKEND_TITLES[backend], fault, remedy), device)
        self._backends.clear()

    def _checked_backend(
        self, job: object, device: torch.device, dtype: torch.dtype, find: Callable[[str], str]
    ) -> str:
        """The best backend in which `find` finds no fault. So a broken install fails once, and not once a kernel."""
        if known := self._backends.get((job, device, dtype)):
            return known
        if _is_capturing(device):
            return usable_backends(device, dtype, {(TRITON, device): reasons.CAPTURING, **self._vetoes})[0]
        with self._lock:
            while (name := usable_backends(device, dtype, self._vetoes)[0]) != PLAIN:
                fault = _run_check(lambda: find(name), device, name, _BACKEND_TITLES[name])
                if not fault:
                    break
                self._veto_backend(name, device, fault)
            self._backends[job, device, dtype] = name
            return name

    def _dequantizing_backend(self, scheme: Scheme, device: torch.device, dtype: torch.dtype) -> str:
        def find_fault(name: str) -> str:
            return check.check_dequantizer(load_backend(name).dequantize, Case(scheme, device, dtype))

        return self._checked_backend(scheme, device, dtype, find_fault)

    def _kernel_fault(self, plan: Plan, case: Case, tokens: int) -> str:
        kernel = plan.kernel
        if kernel is None:
            return ""
        return _run_check(
            lambda: check.check_kernel(plan.run, case, tokens, kernel.rounds_weight), case.device, plan.id, plan.title
        )

    def _veto_kernel(self, plan: Plan, device: torch.device, fault: str, *case: Case) -> None:
        title = f"the {plan.title} with Triton" if plan.backend == TRITON else f"the {plan.title}"
        self._veto((plan.backend, device, plan.id, *case), reasons.vetoed(title, fault), device)

    def checked_plan(self, case: Case, tokens: int) -> Plan:
        """Made once, so that a case never changes its kernel in mid-run."""
        with self._lock:
            if case in self._plans:
                return self._plans[case]
            backend = self._dequantizing_backend(case.scheme, case.device, case.dtype)
            plan = make_plan(case, self._vetoes)
            if _is_capturing(case.device):
                why = plan.reasons if plan.kernel is None else [reasons.CAPTURING]
                plan = Plan(plan.gpu, None, backend, EXACT, why)
            while fault := self._kernel_fault(plan, case, tokens):
                self._veto_kernel(plan, case.device, fault, case)
                plan = make_plan(case, self._vetoes)
            self._plans[case] = plan
            return plan

    def _retire(self, plan: Plan, case: Case, error: Exception) -> None:
        """Takes a plan that passed its check and then raised out of use."""
        with self._lock:
            self._plans.pop(case, None)
            if plan.kernel is None:  # Every dequantizer gives the same values.
                self._veto_backend(plan.backend, case.device, _raised(error))
            elif not plan.has_served:
                self._veto_kernel(plan, case.device, _raised(error), case)
            else:
                self._veto_kernel(plan, case.device, _raised(error))
                self._plans.clear()  # So that the next run does not stop at another layer on this kernel.
                raise RuntimeError(reasons.failed_midway(plan.title, error)) from error

    # Beneath a frame that torch.compile has given up on, it would trace the checks and kernels and compile them
    # piecemeal. This is the guard that `torch.library.custom_op` uses; the public one imports Dynamo at once.
    @torch._disable_dynamo
    def linear(self, call: Call[PackedWeight], sample_tokens: int) -> torch.Tensor:
        """A new contiguous [M, N] of the input's dtype."""
        scheme, dtype, length = call.weight.scheme, call.x.dtype, Length.of(sample_tokens)
        call.is_long = length is Length.LONG
        has_lora = call.is_long and call.branch is not None
        is_precise = scheme.code_type.bits < 8 and self._is_precise.get()
        case = Case(scheme, call.x.device, dtype, length, has_lora, is_precise, devices.sums_in_half(dtype))
        while True:
            plan = self._plans.get(case) or self.checked_plan(case, len(call.x))
            try:
                y = plan.run(call)
                break
            except Exception as error:
                if plan.backend == PLAIN or devices.is_out_of_memory(error):
                    raise
                call.lora_way = ""
                # If this raises too, the call is at fault and not the kernel.
                exact_linear(replace(call, x=call.x[:1], is_long=False), decode)
                self._retire(plan, case, error)
        plan.has_served = True
        self.calls[scheme][plan.id] += 1
        if call.lora_way:
            self.lora_calls[call.lora_way] += 1
        takes_lora = has_lora and plan.kernel is not None and plan.backend == TRITON
        if takes_lora and call.lora_way == BESIDE and reasons.LORA_BESIDE not in plan.reasons:
            plan.reasons.append(reasons.LORA_BESIDE)
        return y

    @torch._disable_dynamo
    def int8_linear(self, call: Call[Int8Weight], sample_tokens: int) -> torch.Tensor:
        """The same for a file's own INT8, whose GEMM is kitchen's on every device. Only the LoRA has a choice."""
        device, dtype, name = call.x.device, call.x.dtype, PLAIN
        if (
            call.branch is not None
            and Length.of(sample_tokens) is Length.LONG
            and devices.identify(device).kitchen_cuda
        ):
            name = self._checked_backend(
                "int8", device, dtype, lambda name: check.check_add_to_int8(load_backend(name), device, dtype)
            )
        outputs, inputs = call.weight.codes.shape
        # Beside the GEMM, a branch reads the input, and reads and writes the output.
        is_cheaper_beside = sample_tokens * (2 * inputs + 4 * outputs) < _EAGER_FOLD_BYTES * outputs * inputs
        if name == EAGER and is_cheaper_beside and call.input_act is None:
            name = PLAIN
        with devices.activate(device):
            y = int8.stored_linear(call, None if name == PLAIN else load_backend(name))
        if call.lora_way:
            self.lora_calls[call.lora_way] += 1
        return y

    @torch._disable_dynamo
    def dequantize(self, weight: PackedWeight, dtype: torch.dtype) -> torch.Tensor:
        """A new contiguous tensor of the weight's logical shape. Every dequantizer gives the same values."""
        device = weight.qdata.device
        backend = self._dequantizing_backend(weight.scheme, device, dtype)
        try:
            with devices.activate(device):
                return dequantizer(backend, devices.identify(device))(weight, dtype)
        except Exception as error:
            if backend == PLAIN or devices.is_out_of_memory(error):
                raise
            values = decode(weight, dtype)  # If this raises too, the call is at fault and not the kernel.
            self._veto_backend(backend, device, _raised(error))
            return values

    def describe(self, scheme: Scheme, device: torch.device) -> Choice:
        """The kernels that such a layer has run on, or else will get. Long inputs come first: they take the time."""
        device = devices.indexed(device)
        plans = [(case, plan) for case, plan in list(self._plans.items()) if case[:2] == (scheme, device)]
        if not any(plan.has_served for _, plan in plans):
            cases = [Case(scheme, device, torch.bfloat16, length) for length in Length]
            plans = [(case, make_plan(case, self._vetoes)) for case in cases]
        return summarize(sorted(plans, key=lambda each: (-each[0].length, each[0].is_precise)))


selector = Selector()
