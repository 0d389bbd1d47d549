"""One module for each way to store a layer, with a `Dialect` record. The first to claim a layer reads it."""

from . import (
    ai_toolkit,
    compressed_tensors,
    diffusers_bfl,
    int8,
    kitchen,
    lightx2v,
    lookalikes,
    plain_fp8,
    quantloader,
    quanto,
    scaled,
    sdnq,
    torchao,
    vllm_omni,
)

DIALECTS = [
    torchao.DIALECT,
    quanto.DIALECT,
    quantloader.DIALECT,
    diffusers_bfl.DIALECT,
    ai_toolkit.DIALECT,
    vllm_omni.DIALECT,
    int8.DIALECT,
    kitchen.DIALECT,
    sdnq.DIALECT,
    compressed_tensors.DIALECT,
    lightx2v.DIALECT,
    lookalikes.DIALECT,
    scaled.DIALECT,
    plain_fp8.DIALECT,
]
