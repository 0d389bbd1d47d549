"""From the table to a plan: the first row that fits a case, and why those above it are not in use."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch

from .. import cpu, devices
from ..decode import decode
from ..devices import DeviceInfo
from ..kernels.backend import EAGER, PLAIN, TRITON, Dequantize, load_backend
from ..kernels.call import Call
from ..kernels.exact import cpu_linear, exact_linear
from ..packed import PackedWeight
from . import reasons, settings, table
from .case import FLOATS, Case
from .reasons import Choice, Reason
from .table import Kernel

EXACT, CPU = "exact", "cpu"  # The kernels beneath the table, which take any layer.
_TITLES = {EXACT: "dequantize, then matmul", CPU: "chunked decode and matmul"}

# By the backend, the device, and then a kernel's id and the case where it is not the whole backend that failed.
Vetoes = Mapping[tuple[object, ...], Reason]


def dequantizer(backend: str, gpu: DeviceInfo) -> Dequantize:
    if backend != PLAIN:
        return load_backend(backend).dequantize
    return cpu.dequantize if gpu.kind == "cpu" else decode


@dataclass
class Plan:
    """What one case runs."""

    gpu: DeviceInfo
    kernel: Kernel | None  # None for the kernels beneath the table.
    backend: str
    id: str
    reasons: list[Reason] = field(default_factory=list)
    has_served: bool = False

    @property
    def title(self) -> str:
        return _TITLES[self.id] if self.kernel is None else self.kernel.title

    def run(self, call: Call[PackedWeight]) -> torch.Tensor:
        if self.gpu.kind == "cpu":
            return cpu_linear(call)
        with devices.activate(call.x.device):
            if self.kernel is None:
                return exact_linear(call, dequantizer(self.backend, self.gpu))
            return self.kernel.run(call, load_backend(self.backend))


def usable_backends(device: torch.device, dtype: torch.dtype, vetoes: Vetoes) -> list[str]:
    """The best first. The plain one is always there."""
    gpu = devices.identify(device)
    if not gpu.is_gpu or dtype not in FLOATS:
        return [PLAIN]
    installed = (TRITON, EAGER) if gpu.triton and gpu.suits_triton else (EAGER,)
    off = settings.switched_off()
    return [*(name for name in installed if (name, device) not in vetoes and name not in off), PLAIN]


def _why_not(kernel: Kernel, case: Case, gpu: DeviceInfo) -> list[Reason]:
    if kernel.id in settings.switched_off():
        return [reasons.switched_off(kernel.id, kernel.title)]
    if (kernel.id, case.length) in settings.demotions(gpu):
        return [reasons.demoted(kernel.title)]
    unmet = [reason for need in kernel.needs if (reason := need(case, gpu))]
    by_choice = [reason for reason in unmet if not reason.is_fallback]
    return by_choice or unmet  # What a kernel would need is of no interest if the options rule it out.


def make_plan(case: Case, vetoes: Vetoes) -> Plan:
    """Runs no kernel, and does not import Triton."""
    gpu, scheme = devices.identify(case.device), case.scheme
    backends = usable_backends(case.device, case.dtype, vetoes)
    found = [vetoes[name, case.device] for name in (TRITON, EAGER) if (name, case.device) in vetoes]
    last_resort = Plan(gpu, None, backends[0], CPU if gpu.kind == "cpu" and scheme.matmul != "exact" else EXACT, found)
    fitting = [kernel for kernel in table.TABLE if gpu.is_gpu and kernel.fits(case, gpu)]
    if scheme.matmul == "exact" or not fitting:
        return last_resort
    if scheme.full_precision and scheme.matmul != "fast":
        found.append(reasons.FULL_PRECISION)
        return last_resort
    if case.dtype not in FLOATS:
        found.append(reasons.unusual_dtype(case.dtype))
        return last_resort
    off = settings.switched_off()
    found += [reasons.switched_off(name, f"{name} backend") for name in (TRITON, EAGER) if name in off]
    if gpu.family and not gpu.triton:
        found.append(reasons.no_triton(gpu))

    for kernel in fitting:
        if unmet := _why_not(kernel, case, gpu):
            found += unmet
            continue
        for backend in (name for name in backends if name in kernel.backends):
            key = backend, case.device, kernel.id
            veto = vetoes.get(key) or vetoes.get((*key, case))
            if veto is None:
                return Plan(gpu, kernel, backend, kernel.id, found)
            found.append(veto)
    return last_resort


def _why(case: Case, plan: Plan) -> str:
    """No figure here: reports group the layers by this text."""
    gpu = plan.gpu
    if plan.id == CPU:
        return "it runs on a CPU"
    if plan.kernel is not None:
        return "it passed its check" if plan.has_served else "to be checked on first use"
    if case.scheme.matmul == "exact":
        return "matmul is set to exact"
    if gpu.kind == "absent":
        return "this machine has no such GPU, so its kernels are unknown"
    if plan.reasons and gpu.suits_triton:
        return ""
    if any(kernel.fits(Case(case.scheme, case.device, case.dtype), gpu) for kernel in table.TABLE):
        return f"no quantized kernel is faster for inputs of {case.length.label}"
    return f"{gpu.name} has no {case.scheme.variant} kernel"


def summarize(plans: Sequence[tuple[Case, Plan]]) -> Choice:
    """Headed by the first plan. What other inputs get follows."""
    (first_case, first), *others = plans
    texts = [_why(first_case, first)]
    has_several_dtypes = len({case.dtype for case, _ in plans}) > 1
    for case, plan in others:
        if plan.id != first.id:
            inputs = f"{str(case.dtype).removeprefix('torch.')} inputs" if has_several_dtypes else "inputs"
            occasion = " in precise steps" if case.is_precise else ""
            texts.append(f"{inputs} of {case.length.label}{occasion} take {plan.title}")
    found = [reason for _, plan in plans for reason in plan.reasons]
    text = "; ".join(dict.fromkeys(filter(None, [*texts, *(reason.text for reason in found)])))
    remedy = " ".join(dict.fromkeys(reason.remedy for reason in found))
    return Choice(first.id, first.title, text, any(reason.is_fallback for reason in found), remedy)
