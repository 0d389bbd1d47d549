"""Calibration inside ComfyUI's sampling.

Clones of a MODEL share their modules, but each has its own wrappers. So the hooks go on in a wrapper, for one run.
"""

from __future__ import annotations

import logging
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from comfy.patcher_extension import WrappersMP

from .execution import progress_bar
from .internals import calling_forward

_KEY = "quantloader.calibration"


def _is_past_halfway(sigma: torch.Tensor, options: dict[str, Any]) -> bool:
    sigmas = options.get("sample_sigmas")
    return sigmas is None or bool(sigma.max().item() <= sigmas[(len(sigmas) - 1) // 2].item() * (1 + 1e-4))


def eagerly() -> Any:
    """Compiled code would not call hooks that were added after it was traced."""
    return torch.compiler.set_stance("force_eager") if hasattr(torch.compiler, "set_stance") else nullcontext()


def model_tensors(patcher: Any) -> dict[str, torch.Tensor]:
    """An earlier run may have left its LoRAs in the model, and speed LoRAs change biases and norms too."""
    parameters = dict(patcher.model.diffusion_model.named_parameters())
    for key, backup in patcher.backup.items():
        if (name := key.removeprefix("diffusion_model.")) in parameters:
            parameters[name] = backup.weight
    return parameters


def _inputs_of(conds: dict[str, Any], args: tuple[Any, ...]) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    """A run's encoded prompts, and its noise, its latent and the pictures in its conditioning."""
    texts: list[torch.Tensor] = []
    latents = list(filter(torch.is_tensor, args[:2]))
    for name, value in (item for listed in conds.values() for each in listed or () for item in each.items()):
        tensors = filter(torch.is_tensor, value if isinstance(value, list) else [value])
        (texts if name == "cross_attn" else latents).extend(tensors)
    return texts, latents


def calibrating(patcher: Any, calibrator: Any, rank: bool, on_sampled: Callable[[], None]) -> Any:
    """A clone of a MODEL that feeds a `Calibrator`, and ranks its layers at the middle step of each run."""
    ranking_due = False

    def sample(executor: Any, *args: Any, **kwargs: Any) -> Any:
        nonlocal ranking_due
        ranking_due = rank
        sampled = executor.class_obj.model_patcher
        calibrator.start_run()
        calibrator.note_inputs(*_inputs_of(executor.class_obj.conds, args))
        calibrator.identify(model_tensors(sampled))
        # Some layers run once before the first step, such as MiniMax H3's token refiner.
        model = sampled.model.diffusion_model
        with eagerly(), calling_forward(model), calibrator.recording(model):
            result = executor(*args, **kwargs)
        calibrator.finish_run()
        on_sampled()
        return result

    def apply_model(executor: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
        nonlocal ranking_due
        model = executor.class_obj.diffusion_model  # On a second GPU, it is a copy.
        with calling_forward(model), calibrator.recording(model):
            result = executor(*args, **kwargs)
            options = next((arg for arg in (*args, *kwargs.values()) if isinstance(arg, dict) and "sigmas" in arg), {})
            if ranking_due and _is_past_halfway(args[1], options):
                ranking_due = False
                logging.info("quantloader: ranking the layers, which runs the model about 20 more times.")
                calibrator.rank(model, lambda: executor(*args, **kwargs), progress_bar())
        return result

    clone = patcher.clone()
    clone.add_wrapper_with_key(WrappersMP.OUTER_SAMPLE, _KEY, sample)
    clone.add_wrapper_with_key(WrappersMP.APPLY_MODEL, _KEY, apply_model)
    return clone
