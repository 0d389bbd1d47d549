"""Z-Image and Lumina 2."""

from .family import Family, Naming, under

_ATTENTION = {**{f"to_{part}": "qkv" for part in "qkv"}, "to_out.0": "out", "norm_q": "q_norm", "norm_k": "k_norm"}
_NAMES = {
    **under("layers.#.attention", "layers.#.attention", _ATTENTION),
    **under("context_refiner.#.attention", "context_refiner.#.attention", _ATTENTION),
    **under("noise_refiner.#.attention", "noise_refiner.#.attention", _ATTENTION),
    "all_x_embedder.2-1": "x_embedder",
    "all_final_layer.2-1.linear": "final_layer.linear",
    "all_final_layer.2-1.adaLN_modulation.1": "final_layer.adaLN_modulation.1",
}

Z_IMAGE = Family(
    "Z-Image",
    signatures=("noise_refiner.#.feed_forward.w1",),
    sensitive=(r"\w+_refiner",),  # All of the input passes through these few blocks first.
    stacks=(r"\w+_refiner",),
    diffusers=Naming(_NAMES),
)
