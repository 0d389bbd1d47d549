"""Seeded LoRA files of every kind that ComfyUI reads, for the layers of a state dict."""

import torch

from .reference import block_layers


def _lora(noise, rows, columns):
    return {"lora_down.weight": noise(4, columns), "lora_up.weight": noise(rows, 4), "alpha": torch.tensor(2.0)}


def _loha(noise, rows, columns, rank=4):
    shapes = {"a": (rows, rank), "b": (rank, columns)}
    parts = {f"hada_w{index}_{side}": noise(*shape) * 3 for index in (1, 2) for side, shape in shapes.items()}
    return parts | {"alpha": torch.tensor(rank / 2)}


def _lokr(noise, rows, columns):
    return {"lokr_w1": noise(4, 8) * 2, "lokr_w2": noise(rows // 4, columns // 8), "alpha": torch.tensor(1e9)}


def _lokr_of_factors(noise, rows, columns):
    outer = {"lokr_w1_a": noise(4, 3) * 8, "lokr_w1_b": noise(3, 8) * 8}
    return outer | {
        "lokr_w2_a": noise(rows // 4, 2) * 4,
        "lokr_w2_b": noise(2, columns // 8),
        "alpha": torch.tensor(3.0),
    }


def _glora(noise, rows, columns):
    shapes = {"a1": (columns, 4), "a2": (4, columns), "b1": (rows, 4), "b2": (4, columns)}
    return {f"{name}.weight": noise(*shape) for name, shape in shapes.items()}


def _decomposed(make, axis, size=1.0):
    def decomposed(noise, rows, columns):
        shape, norm = ((rows, 1), 1.0) if axis == "rows" else ((1, columns), (rows / columns) ** 0.5)
        return make(noise, rows, columns) | {"dora_scale": size * norm * (1 + noise(*shape))}

    return decomposed


ON_THE_KERNEL = {
    "LoRA": _lora,
    "LoHa": _loha,
    "LoKr": _lokr,
    "LoKr of factors": _lokr_of_factors,
    "DoRA": _decomposed(_lora, "rows"),
    "DoRA by columns": _decomposed(_lora, "columns"),
    "DoRA that silences rows": _decomposed(_lora, "rows", size=0.0),
    "LoKr with DoRA": _decomposed(_lokr, "rows"),
    "LoHa with DoRA by columns": _decomposed(_loha, "columns"),
}
KINDS = ON_THE_KERNEL | {
    "LoHa of high rank": lambda noise, rows, columns: _loha(noise, rows, columns, rank=16),
    "full-size diff": lambda noise, rows, columns: {"diff": noise(rows, columns) / 25},
}
_WRITERS = KINDS | {"GLoRA": _glora}


def lora_file(kind, state, layers=None, seed=0, prefix="diffusion_model."):
    generator = torch.Generator().manual_seed(seed)

    def noise(*shape):
        return torch.randn(*shape, generator=generator) * 0.05

    return {
        f"{prefix}{name}.{suffix}": tensor
        for name in layers or block_layers(state)
        for suffix, tensor in _WRITERS[kind](noise, *state[f"{name}.weight"].shape).items()
    }
