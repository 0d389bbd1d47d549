"""Flux 2, whose blocks share three modulation layers."""

from .family import Family, Naming, Renaming, under
from .flux import EMBEDDER, FINAL_MODULATION, FLUX, FLUX2_BLOCKS, SHARED_NAMES, SHARED_SIGNATURE, TRAINERS_NAMES

_NAMES = {
    **SHARED_NAMES,
    **FLUX2_BLOCKS,
    **under("time_guidance_embed.timestep_embedder", "time_in", EMBEDDER),
    **under("time_guidance_embed.guidance_embedder", "guidance_in", EMBEDDER),
    "double_stream_modulation_img.linear": "double_stream_modulation_img.lin",
    "double_stream_modulation_txt.linear": "double_stream_modulation_txt.lin",
    "single_stream_modulation.linear": "single_stream_modulation.lin",
}

FLUX2 = Family(
    "Flux 2",
    signatures=("double_stream_modulation_img.lin", "double_stream_modulation_img.linear"),
    kept=("txt_in", "final_layer", r"\w+_stream_modulation\w*"),
    fused=FLUX.fused,
    diffusers=Naming(_NAMES, swapped=(FINAL_MODULATION,)),
    renaming=Renaming((*SHARED_SIGNATURE, "double_stream_modulation_img.linear.weight")),
    other_names=lambda _: [*filter(None, [FLUX.diffusers]), *TRAINERS_NAMES],  # Some trainers keep Flux 1's names.
)
