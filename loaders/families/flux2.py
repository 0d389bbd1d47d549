"""Flux 2, whose blocks share three modulation layers."""

from .family import Family, Naming, Renaming, under
from .flux import ATTENTION_PART, EMBEDDER, FINAL_MODULATION, FLUX, SHARED_NAMES, SHARED_SIGNATURE

_NAMES = {
    **SHARED_NAMES,
    **under("time_guidance_embed.timestep_embedder", "time_in", EMBEDDER),
    **under("time_guidance_embed.guidance_embedder", "guidance_in", EMBEDDER),
    **under("transformer_blocks.#.ff", "double_blocks.#.img_mlp", {"linear_in": "0", "linear_out": "2"}),
    **under("transformer_blocks.#.ff_context", "double_blocks.#.txt_mlp", {"linear_in": "0", "linear_out": "2"}),
    "double_stream_modulation_img.linear": "double_stream_modulation_img.lin",
    "double_stream_modulation_txt.linear": "double_stream_modulation_txt.lin",
    "single_stream_modulation.linear": "single_stream_modulation.lin",
    "single_transformer_blocks.#.attn.to_qkv_mlp_proj": "single_blocks.#.linear1",
    "single_transformer_blocks.#.attn.to_out": "single_blocks.#.linear2",
}

FLUX2 = Family(
    "Flux 2",
    signatures=("double_stream_modulation_img.lin", "double_stream_modulation_img.linear"),
    kept=("txt_in", "final_layer", r"\w+_stream_modulation\w*"),
    fused=FLUX.fused,
    diffusers=Naming(_NAMES, swapped=(FINAL_MODULATION,)),
    renaming=Renaming((*SHARED_SIGNATURE, "double_stream_modulation_img.linear.weight")),
    other_names=lambda _: [*filter(None, [FLUX.diffusers]), ATTENTION_PART],  # Some trainers keep Flux 1's names.
)
