"""ACE-Step 1.5."""

from collections.abc import Collection, Iterator

from .family import Family, Naming


def _inside_the_decoder(modules: Collection[str]) -> Iterator[Naming]:
    """Its LoRAs are trained on the decoder alone."""
    yield Naming({module.removeprefix("decoder."): module for module in modules if module.startswith("decoder.")})


ACE_STEP = Family("ACE-Step", signatures=("lyric_encoder.layers.#.self_attn.q_proj",), other_names=_inside_the_decoder)
