"""One module for each way to store a layer.

A dialect has `claims(layer)`, and `read(layers, source)`, which yields a spec for each layer that it claimed. It sees
them together because tile size and scale order are decided for the whole file. The first dialect to claim a layer
reads it.
"""

from . import comfyui_host, compressed_tensors, lightx2v, lookalikes, plain_fp8, quantloader, scaled_fp8, torchao

DIALECTS = (torchao, quantloader, comfyui_host, compressed_tensors, lightx2v, lookalikes, scaled_fp8, plain_fp8)
