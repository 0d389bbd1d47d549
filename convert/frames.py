"""How far two renders of the same seed are apart."""

from __future__ import annotations

import math
from dataclasses import dataclass
from statistics import fmean

import torch


def _psnr(mean_square: float) -> float:
    return 10 * math.log10(1 / mean_square) if mean_square else math.inf


def _figures(psnr: float, correlation: float) -> str:
    return "identical" if psnr == math.inf else f"PSNR {psnr:.2f} dB, correlation {correlation:.4f}"


@dataclass(frozen=True)
class FrameComparison:
    psnr: list[float]  # Of each frame, in dB, for values from 0 to 1. Infinite where they are identical.
    correlation: list[float]  # Pearson's, over each frame's pixels and channels.
    difference: torch.Tensor  # Amplified: black where the frames agree.

    @property
    def mean_psnr(self) -> float:
        """Of the mean error over all frames, so that identical ones count too."""
        return _psnr(fmean(10 ** (-value / 10) for value in self.psnr))

    @property
    def mean_correlation(self) -> float:
        return fmean(self.correlation)

    def _frame_line(self, index: int) -> str:
        return f"frame {index}: {_figures(self.psnr[index], self.correlation[index])}"

    def summary(self) -> list[str]:
        lines = [f"Mean: {_figures(self.mean_psnr, self.mean_correlation)}"]
        frames, identical = len(self.psnr), self.psnr.count(math.inf)
        if frames > 1 and identical < frames:
            lines.append(f"Worst is {self._frame_line(self.psnr.index(min(self.psnr)))}")
        if 0 < identical < frames:
            lines.append(f"{identical} of {frames} frames {'is' if identical == 1 else 'are'} identical")
        return lines

    def __str__(self) -> str:
        return "\n".join([*self.summary(), *map(self._frame_line, range(len(self.psnr)))])


def _correlation(a: torch.Tensor, b: torch.Tensor) -> float:
    """A flat frame has none, so it counts as 1 against itself and 0 against any other."""
    if torch.equal(a, b):
        return 1.0
    if a.min() == a.max() or b.min() == b.max():
        return 0.0
    return torch.corrcoef(torch.stack([a.flatten(), b.flatten()]))[0, 1].item()


def _size(frames: torch.Tensor) -> str:
    return f"{len(frames)} frames of {frames.shape[2]}x{frames.shape[1]} with {frames.shape[3]} channels"


def _is_opaque(frames: torch.Tensor) -> bool:
    return frames.shape[3] == 3 or (frames.shape[3] == 4 and bool((frames[..., 3] == 1).all()))


def compare_frames(reference: torch.Tensor, images: torch.Tensor, amplify: float = 8.0) -> FrameComparison:
    """Both are [frames, height, width, channels], as ComfyUI's images are."""
    if reference.dim() != 4 or images.dim() != 4 or not reference.numel():
        raise ValueError("Both inputs must be batches of at least one image.")
    if _is_opaque(reference) and _is_opaque(images):  # An alpha channel that says nothing would flatter both figures.
        reference, images = reference[..., :3], images[..., :3]
    return _compare(reference, images, amplify, peak=1.0)


def _as_frames(latent: torch.Tensor) -> torch.Tensor:
    """From [batch, channels, ...]. A sound's latent becomes one row, and a video's a frame for each of its own."""
    if latent.dim() < 3 or not latent.numel():
        raise ValueError("Both inputs must be latents of a picture, a video or a sound.")
    rows = latent.unsqueeze(2) if latent.dim() == 3 else latent
    return rows.movedim(1, -1).flatten(0, -4)


def compare_latents(reference: torch.Tensor, latents: torch.Tensor, amplify: float = 8.0) -> FrameComparison:
    """Latents have no fixed range, so that of the reference stands for black to white."""
    reference, latents = _as_frames(reference), _as_frames(latents)
    peak = reference.max().item() - reference.min().item()
    return _compare(reference, latents, amplify, peak or 1.0)


def _compare(reference: torch.Tensor, images: torch.Tensor, amplify: float, peak: float) -> FrameComparison:
    if reference.shape != images.shape:
        raise ValueError(
            f"The reference has {_size(reference)}, but the other input has {_size(images)}. "
            "Render both with the same size, length and seed."
        )
    difference = torch.empty((*reference.shape[:3], 3), dtype=torch.float32, device="cpu")
    psnr, correlation = [], []
    for index, pair in enumerate(zip(reference, images, strict=True)):
        a, b = (frame.cpu().double() for frame in pair)
        if not (error := (a - b).abs_() / peak).isfinite().all():
            raise ValueError(f"Frame {index} holds NaN values, so one of the two renders failed.")
        psnr.append(_psnr(error.square().mean().item()))
        correlation.append(_correlation(a, b))
        shown = error if error.shape[2] == 3 else error.amax(2, keepdim=True)
        difference[index] = (shown * amplify).clamp_(0, 1)
    return FrameComparison(psnr, correlation, difference)
