"""Everything about a quantized layer that is not a tensor."""

from __future__ import annotations

import json
from dataclasses import astuple, dataclass, replace
from functools import cached_property, lru_cache
from typing import Literal

Layout = Literal["fp8", "mxfp8", "nvfp4"]
Codes = Literal["e4m3", "e5m2", "e2m1"]

MATMUL_MODES = ("auto", "exact", "fast")
ACTIVATION_MODES = ("auto", "per-token", "per-tensor", "static")

WHOLE = 0  # In a block shape: the whole axis, whatever its length.
PER_TENSOR = (WHOLE, WHOLE)
PER_CHANNEL = (1, WHOLE)

GROUP_SIZE = {"mxfp8": 32, "nvfp4": 16}  # Columns that share one byte of `block_scale`.


@dataclass(frozen=True)
class Scheme:
    """A file's header is enough to build one, and one is enough to choose a route."""

    layout: Layout
    codes: Codes
    shape: tuple[int, int]  # Logical (outputs, inputs).
    block: tuple[int, int] = PER_TENSOR  # Rows and columns that share one entry of `scale`. Edge blocks may be short.
    full_precision: bool = False  # The file asks for unquantized activations.
    matmul: str = "auto"
    activations: str = "auto"

    @property
    def format(self) -> str:
        """The name that users see."""
        if self.layout != "fp8":
            return self.layout
        rows, columns = self.block
        if columns == WHOLE:
            return "fp8-tensor" if rows == WHOLE else "fp8-channel"
        return "fp8-block" if rows == 1 else "fp8-tile"

    @property
    def block_size(self) -> tuple[int, int]:
        """`block`, with WHOLE replaced by the axis's length."""
        return self.block[0] or self.shape[0], self.block[1] or self.shape[1]

    @property
    def grid(self) -> tuple[int, int]:
        """The shape of `scale`."""
        rows, columns = self.block_size
        return -(-self.shape[0] // rows), -(-self.shape[1] // columns)

    def with_policy(self, matmul: str, activations: str) -> Scheme:
        """`auto` keeps what the scheme has, which a format such as fp8w8a8-pt may have set."""
        return replace(self, matmul=matmul, activations=self.activations if activations == "auto" else activations)

    @cached_property
    def text(self) -> str:
        """This scheme as a custom op's argument, which cannot be a dataclass."""
        return json.dumps(astuple(self))

    @staticmethod
    @lru_cache(maxsize=4096)
    def from_text(text: str) -> Scheme:
        layout, codes, shape, block, *policy = json.loads(text)
        return Scheme(layout, codes, tuple(shape), tuple(block), *policy)
