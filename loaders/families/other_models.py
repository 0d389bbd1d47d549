"""Models for sound, and the language models that serve as text encoders."""

from collections.abc import Collection, Iterator

from .family import Family, Naming


def _inside_the_decoder(modules: Collection[str]) -> Iterator[Naming]:
    """Its LoRAs are trained on the decoder alone."""
    yield Naming({module.removeprefix("decoder."): module for module in modules if module.startswith("decoder.")})


ACE_STEP = Family("ACE-Step", signatures=("lyric_encoder.layers.#.self_attn.q_proj",), other_names=_inside_the_decoder)


LANGUAGE_MODEL = Family(
    "language model",
    signatures=("layers.#.self_attn.o_proj", "layers.#.linear_attn.out_proj"),
    # The towers that read pictures and sound are small, and an error there changes all that the model sees.
    kept=("visual", r"vision_(?:model|tower|encoder)", r"audio_(?:model|tower)", "multi_modal_projector"),
)
