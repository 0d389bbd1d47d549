"""One module for each way to store a layer, with a `Dialect` record. The first to claim a layer reads it."""

from . import (
    compressed_tensors,
    kitchen,
    lightx2v,
    lookalikes,
    plain_fp8,
    quantloader,
    quanto,
    scaled_fp8,
    sdnq,
    torchao,
)

DIALECTS = [
    torchao.DIALECT,
    quanto.DIALECT,
    quantloader.DIALECT,
    kitchen.DIALECT,
    sdnq.DIALECT,
    compressed_tensors.DIALECT,
    lightx2v.DIALECT,
    lookalikes.DIALECT,
    scaled_fp8.DIALECT,
    plain_fp8.DIALECT,
]
