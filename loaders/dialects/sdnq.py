"""FP8 and INT8 from SDNQ, whose scale is called `scale`, as many models call a parameter of their own.

A weight is [N, K] with scales [N, 1], or [N, groups, width] with [N, groups, 1]. For SDNQ's own 8-bit matmul it is
transposed, to [K, N] with [1, N]. No tensor says whether the weights were rotated: only the config does.
"""

import torch

from ...ops.decode import decode_rows
from ...ops.formats import PER_CHANNEL
from ..checkpoint import LayerSpec
from ..errors import CheckpointError
from ..evidence.rotation import SAMPLE_ROWS, is_rotated
from ..files.header import Entry
from ..stored.layer import CODES, Dialect, Specs, StoredFile, StoredLayer
from ..stored.specs import scaled_spec

_METHOD = "sdnq"
# Those that matter leave a tensor of their own, such as svd_up or zero_point, which is refused. use_hadamard does not.
_SETTINGS = """
    add_skip_keys codebook_steps dequantize_fp32 dynamic_loss_average_error_weight dynamic_loss_max_error_weight
    dynamic_loss_max_row_error_weight dynamic_loss_threshold hadamard_group_size is_integer is_training is_unsigned
    minimum_allowed_channel_size minimum_allowed_numel modules_dtype_dict modules_to_not_use_matmul non_blocking
    quant_conv quant_embedding quantization_device quantized_matmul_dtype return_device sdnq_version svd_rank svd_steps
    use_dynamic_quantization use_grad_ckpt use_quantized_matmul use_quantized_matmul_conv use_static_quantization
    use_stochastic_rounding use_svd weights_dtype weights_dtype_order modules_to_not_convert
"""


def _by_rows(codes: Entry, scale: Entry) -> bool:
    return len(codes.shape) in (2, 3) and codes.shape[-1] > 1 and scale.shape == (*codes.shape[:-1], 1)


def _transposed(codes: Entry, scale: Entry) -> bool:
    return len(codes.shape) == 2 and codes.shape[1] > 1 and scale.shape == (1, codes.shape[1])


def claims(layer: StoredLayer) -> bool:
    codes, scale = layer.parts.get("weight"), layer.parts.get("scale")
    if codes is None or scale is None or codes.is_float or not scale.is_float or layer.format:
        return False
    if layer.source.sidecar.method == _METHOD:
        return True
    return layer.scale is None and (_by_rows(codes, scale) or _transposed(codes, scale))


def _spec(layer: StoredLayer) -> LayerSpec:
    codes, scale = layer.need("weight"), layer.need("scale")
    if codes.dtype not in (*CODES, torch.int8):
        cause = "It is in one of SDNQ's packed or unsigned formats."
        raise layer.error(cause, "Load it with SDNQ, or use an FP8 or INT8 version of the model.")
    if _by_rows(codes, scale):
        rows, *row = codes.shape
        matrix = layer.derive(
            "weight", codes, (rows, codes.numel // max(rows, 1)), codes.dtype, lambda data: data.flatten(1)
        )
        return scaled_spec(layer, matrix, layer.floats(scale), (1, row[-1]))
    if not _transposed(codes, scale):
        raise layer.wrong_shape(scale, codes.shape, "Load it with SDNQ, or use another version of the model.")
    matrix = layer.derive("weight", codes, codes.shape[::-1], codes.dtype, lambda data: data.t().contiguous())
    return scaled_spec(layer, matrix, layer.floats(scale), PER_CHANNEL)


def _first_rows(spec: LayerSpec) -> torch.Tensor:
    rows = torch.arange(min(SAMPLE_ROWS, spec.scheme.shape[0]), device="cpu")
    return decode_rows(spec.load(), rows, torch.float32)


def _prove_unrotated(specs: list[LayerSpec], source: StoredFile) -> None:
    rotated, path = is_rotated(specs, _first_rows), source.files.path
    if rotated:
        cause = "A sample shows that SDNQ rotated its weights, and this pack cannot undo that."
        raise CheckpointError(path, cause, "Use a version that was quantized without use_hadamard.")
    if rotated is None:
        cause = "Its config.json is missing, and a sample does not show whether SDNQ rotated its weights."
        raise CheckpointError(path, cause, "Put the model in a folder of its own with its config.json.")
    source.evidence.append("It has no config of its own, and a sample shows that its weights are not rotated.")


def read(layers: list[StoredLayer], source: StoredFile) -> Specs:
    source.producers["SDNQ"] += len(layers)
    source.evidence.append("8-bit codes beside a scale for each row or group are SDNQ's.")
    specs = [_spec(layer) for layer in layers]
    config = source.sidecar.needed()
    if config is None or config.method != _METHOD:
        _prove_unrotated(specs, source)
    yield from zip(layers, specs, strict=True)


DIALECT = Dialect(claims, read, methods=(_METHOD,), settings=tuple(_SETTINGS.split()))
