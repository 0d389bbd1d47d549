"""Language models that serve as text encoders: Llama, Qwen, Gemma, Mistral and GPT-OSS."""

from .family import Family

LANGUAGE_MODEL = Family(
    "language model",
    signatures=("layers.#.self_attn.o_proj", "layers.#.linear_attn.out_proj"),
    # The towers that read pictures and sound are small, and an error there changes all that the model sees.
    kept=("visual", r"vision_(?:model|tower|encoder)", r"audio_(?:model|tower)", "multi_modal_projector"),
)
