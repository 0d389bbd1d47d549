"""Each GPU's rates, and the time that they give a launch. docs/results.md says where each comes from."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from .counting import Launch

TRITON_SHARE = 0.85  # Of the vendor's GEMM.
RESIDENT_WARPS = 32  # On each multiprocessor.
SAGE_ATTENTION_GAIN = 2  # Over a GeForce's 16-bit rate.


@dataclass(frozen=True, eq=False)
class Gpu:
    name: str
    capability: tuple[int, int]
    bytes_per_second: float
    teraflops: dict[str, float]  # By `Launch.unit`.
    multiprocessors: int
    cache_bytes: int
    launch_seconds: float = 3e-6
    is_geforce: bool = True

    def seconds(self, launches: Iterable[Launch]) -> float:
        """A kernel waits for its memory or for its arithmetic, whichever takes longer. Kernels run one by one."""
        total = 0.0
        for launch in launches:
            arithmetic = launch.flops / (self.teraflops[launch.unit] * 1e12) if launch.flops else 0.0
            total += self.launch_seconds + max(self.bytes_moved(launch) / self.bytes_per_second, arithmetic)
        return total

    def bytes_moved(self, launch: Launch) -> int:
        in_flight = min(launch.bytes_a_warp * RESIDENT_WARPS * self.multiprocessors, launch.reread_bytes)
        return launch.nbytes + (launch.reread_bytes if in_flight > self.cache_bytes else 0)

    def summing_in_half(self) -> "Gpu":
        """fp16 accumulation doubles a GeForce's 16-bit GEMM. SageAttention has it already."""
        return self.scaled({"16-bit": 2}) if self.is_geforce else self

    def scaled(self, factors: dict[str, float]) -> "Gpu":
        """With other assumptions: factors for "memory", "launch" or a unit's rate."""
        return replace(
            self,
            bytes_per_second=self.bytes_per_second * factors.get("memory", 1),
            launch_seconds=self.launch_seconds * factors.get("launch", 1),
            teraflops={unit: rate * factors.get(unit, 1) for unit, rate in self.teraflops.items()},
        )


@dataclass(frozen=True)
class Machine:
    gpu: Gpu
    triton: bool = True
    windows: bool = False
    kitchen_cuda: bool = True

    @classmethod
    def usual(cls, gpu: Gpu, triton: bool, kitchen_cuda: bool = True) -> "Machine":
        """A GeForce without Triton is the Windows portable build."""
        return cls(gpu, triton, gpu.is_geforce and not triton, kitchen_cuda)

    def __str__(self) -> str:
        system, build = "Windows" if self.windows else "Linux", "cu130" if self.kitchen_cuda else "cu128"
        return f"{self.gpu.name}, {system}, {build}, {'with' if self.triton else 'without'} Triton"


def _geforce(teraflops: dict[str, float]) -> dict[str, float]:
    units = (unit for unit in ("16-bit", "fp8") if unit in teraflops)
    triton = {f"triton-{unit}": TRITON_SHARE * teraflops[unit] for unit in units}
    return teraflops | triton | {"attention": SAGE_ATTENTION_GAIN * teraflops["16-bit"]}


_RTX_3090 = _geforce({"fp32": 36, "16-bit": 71, "int8": 284})
_RTX_4090 = _geforce({"fp32": 83, "16-bit": 165, "fp8": 330, "int8": 661})
_RTX_5090 = _geforce({"fp32": 105, "16-bit": 246, "fp8": 480, "mxfp8": 660, "int8": 726, "nvfp4": 1306})
_H100 = {"fp32": 67, "16-bit": 798, "fp8": 1300, "fp8-tiles": 1070, "int8": 820, "attention": 600}
_H100 |= {"triton-16-bit": 470}  # Our kernels' small tiles bound these.

GPUS = {
    "3090": Gpu("RTX 3090", (8, 6), 0.84e12, _RTX_3090, multiprocessors=82, cache_bytes=6 << 20),
    "4090": Gpu("RTX 4090", (8, 9), 0.9e12, _RTX_4090, multiprocessors=128, cache_bytes=72 << 20),
    "5090": Gpu("RTX 5090", (12, 0), 1.51e12, _RTX_5090, multiprocessors=170, cache_bytes=96 << 20),
    "h100": Gpu("H100", (9, 0), 2.9e12, _H100, multiprocessors=132, cache_bytes=50 << 20, is_geforce=False),
}
