"""Each card's rates, and the time that they give a launch. docs/speed.md says where each comes from."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from .counting import Launch

TRITON_SHARE = 0.85  # Of the vendor's GEMM, on a GeForce.
SAGE_ATTENTION_GAIN = 2  # Over a GeForce's 16-bit rate.


@dataclass(frozen=True, eq=False)
class Gpu:
    name: str
    capability: tuple[int, int]
    bytes_per_second: float
    teraflops: dict[str, float]  # By `Launch.unit`.
    launch_seconds: float = 3e-6
    is_geforce: bool = True

    def seconds(self, launches: Iterable[Launch]) -> float:
        """A kernel waits for its memory or for its arithmetic, whichever takes longer. Kernels run one by one."""
        total = 0.0
        for launch in launches:
            arithmetic = launch.flops / (self.teraflops[launch.unit] * 1e12) if launch.flops else 0.0
            total += self.launch_seconds + max(launch.nbytes / self.bytes_per_second, arithmetic)
        return total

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


def _geforce(name: str, capability: tuple[int, int], bytes_per_second: float, teraflops: dict[str, float]) -> Gpu:
    derived = {f"triton-{unit}": TRITON_SHARE * teraflops[unit] for unit in ("fp8", "mxfp8") if unit in teraflops}
    derived["attention"] = SAGE_ATTENTION_GAIN * teraflops["16-bit"]
    return Gpu(name, capability, bytes_per_second, teraflops | derived)


_HOPPER = {"fp32": 67, "16-bit": 798, "fp8": 1300, "fp8-tiles": 1070, "triton-fp8": 470, "int8": 820, "attention": 600}

GPUS = {
    "3090": _geforce("RTX 3090", (8, 6), 0.84e12, {"fp32": 36, "16-bit": 71, "int8": 284}),
    "4090": _geforce("RTX 4090", (8, 9), 0.9e12, {"fp32": 83, "16-bit": 165, "fp8": 330, "int8": 661}),
    "5090": _geforce(
        "RTX 5090", (12, 0), 1.51e12, {"fp32": 105, "16-bit": 246, "fp8": 480, "mxfp8": 660, "int8": 726, "nvfp4": 1306}
    ),
    "h100": Gpu("H100", (9, 0), 2.9e12, _HOPPER, is_geforce=False),
}
