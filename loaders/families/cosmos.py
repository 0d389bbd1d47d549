"""Cosmos Predict 2 and Anima."""

from .family import Family

COSMOS = Family("Cosmos", signatures=("blocks.#.mlp.layer1",), prefixes=("net.",))
