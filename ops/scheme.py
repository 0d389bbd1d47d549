"""Everything about a quantized layer that is not a tensor."""

from __future__ import annotations

import json
import math
from dataclasses import astuple, dataclass, field, replace
from functools import cached_property, lru_cache

from .formats import CODE_TYPES, FORMATS, PER_TENSOR, CodeType, Format

MATMUL_MODES = ("auto", "exact", "fast")
ACTIVATION_MODES = ("auto", "per-token", "per-tensor", "static")


@dataclass(frozen=True)
class Scheme:
    """A file's header is enough to build one, and one is enough to choose a kernel."""

    format_name: str  # A key of `FORMATS`.
    codes: str  # A key of `CODE_TYPES`.
    shape: tuple[int, int]  # Logical (outputs, inputs).
    block: tuple[int, int] = PER_TENSOR  # Rows and columns that share one entry of `scale`. Edge blocks may be short.
    full_precision: bool = False  # The file asks for unquantized activations.
    matmul: str = "auto"
    activations: str = "auto"
    overruled_activations: str = field(
        default="", compare=False
    )  # The file's own, where a loader's option took its place.

    @property
    def format(self) -> Format:
        return FORMATS[self.format_name]

    @property
    def code_type(self) -> CodeType:
        return CODE_TYPES[self.codes]

    @property
    def variant(self) -> str:
        """The name that users see."""
        return self.format.variant(self.block)

    @property
    def block_shape(self) -> tuple[int, int]:
        """`block`, with WHOLE replaced by the axis's length."""
        return self.block[0] or self.shape[0], self.block[1] or self.shape[1]

    @property
    def grid(self) -> tuple[int, int]:
        """The shape of `scale`."""
        rows, columns = self.block_shape
        return -(-self.shape[0] // rows), -(-self.shape[1] // columns)

    @property
    def nbytes(self) -> int:
        """Of a weight in this scheme that has no `input_scale`."""
        byte_shapes = self.format.code_shape(self.shape), self.format.block_scale_shape(self.shape)
        return sum(map(math.prod, byte_shapes)) + 4 * math.prod(self.grid)

    def with_policy(self, matmul: str, activations: str) -> Scheme:
        """`auto` keeps what the scheme has, which a format such as fp8w8a8-pt may have set."""
        if activations == "auto":
            return replace(self, matmul=matmul)
        return replace(self, matmul=matmul, activations=activations, overruled_activations=self.own_activations)

    @property
    def own_activations(self) -> str:
        """What a saved file should say: the format's choice, and not the loader's."""
        return self.overruled_activations or self.activations

    @cached_property
    def text(self) -> str:
        """This scheme as a custom op's argument, which cannot be a dataclass."""
        return json.dumps(astuple(self))

    @staticmethod
    @lru_cache(maxsize=4096)
    def from_text(text: str) -> Scheme:
        name, codes, shape, block, *policy = json.loads(text)
        return Scheme(name, codes, tuple(shape), tuple(block), *policy)
