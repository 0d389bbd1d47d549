"""A new dialect is one file and one row, and a new grouped format needs no edit to the reader."""

import json

import pytest
import torch

from quantloader import CheckpointError
from quantloader.loaders import dialects
from quantloader.loaders.reading.reader import read_checkpoint
from quantloader.loaders.stored.layer import Dialect
from quantloader.loaders.stored.specs import scaled_spec
from quantloader.ops.formats import FORMATS, PER_TENSOR, Format
from support import dialect_writers as writers
from support import reference
from support.reading import assert_reads, randn, saved
from support.reference import comfy_quant


def _read_acme(layers, source):
    source.producers["Acme"] += len(layers)
    for layer in layers:
        yield layer, scaled_spec(layer, layer.need("q.codes"), layer.scalar(layer.need("q.divisor"), inverted=True))


ACME = Dialect(
    claims=lambda layer: "q.codes" in layer.parts,
    read=_read_acme,
    code_keys=("q.codes",),
    scale_keys=("q.divisor",),
    labels={"acme8": "fp8"},
    fields=("vintage",),
    methods=("acme",),
    settings=("polish",),
    header_keys=lambda _: {"acme"},
)


@pytest.fixture
def with_acme():
    dialects.DIALECTS.insert(0, ACME)
    yield
    dialects.DIALECTS.remove(ACME)


def acme_file(folder, **others):
    stored, value = reference.comfy_fp8(randn(16, 32))
    header = {
        "_quantization_metadata": json.dumps({"layers": {"a": {"format": "acme8", "vintage": 1}}}),
        "quantization_config": json.dumps({"quant_method": "acme", "polish": True}),
        "acme": "1",
    }
    layer = {"q.codes": stored["weight"], "q.divisor": 1 / stored["weight_scale"]}
    return saved(folder, header, a=layer, **others), {"a.weight": value}


def test_a_dialect_brings_its_own_labels_keys_and_settings(tmp_path, with_acme):
    checkpoint = assert_reads(*acme_file(tmp_path))
    assert (checkpoint.producer, checkpoint.warnings, checkpoint.tensors, checkpoint.metadata) == ("Acme", [], {}, {})
    assert "declares 1 of its layers" in checkpoint.evidence[0]


def test_its_scales_are_guarded_like_any_other(tmp_path, with_acme):
    with pytest.raises(CheckpointError, match="orphaned"):
        read_checkpoint(acme_file(tmp_path, b={"q.divisor": torch.ones(())})[0])
    with pytest.raises(CheckpointError, match="scale is missing"):
        read_checkpoint(acme_file(tmp_path, b={"weight": reference.comfy_fp8(randn(64, 64))[0]["weight"]})[0])


def test_without_its_row_the_label_is_unknown(tmp_path):
    with pytest.raises(CheckpointError, match='"acme8", is unknown'):
        read_checkpoint(saved(tmp_path, a={"weight": randn(4, 4), "comfy_quant": comfy_quant(format="acme8")}))


MXFP4 = Format(
    "mxfp4",
    codes="e2m1",
    quantizer="",
    variants={"mxfp4": PER_TENSOR},
    comfy_labels={"e2m1": "mxfp4"},
    kitchen_layout="",
    group=32,
    scale_codes="e8m0",
    stores_float_scale=False,
)


def mxfp4(weight):
    """Codes with the even column in the low nibble, scale bytes in row order, and the value."""
    exponents = (weight.unflatten(1, (-1, 32)).abs().amax(2) / 6).log2().ceil()
    spread = exponents.exp2().repeat_interleave(32, 1)
    index = torch.bucketize(weight.abs() / spread, (writers.E2M1[1:] + writers.E2M1[:-1]) / 2)
    nibbles = (index + 8 * (weight < 0)).to(torch.uint8)
    value = writers.E2M1[index] * weight.sign() * spread
    return nibbles[:, ::2] | nibbles[:, 1::2] << 4, (exponents + 127).to(torch.uint8), value


@pytest.mark.parametrize("dialect", ["comfyui", "ours", "modelopt", "compressed-tensors", "torchao"])
def test_four_bits_need_not_be_nvfp4(tmp_path, monkeypatch, dialect):
    monkeypatch.setitem(FORMATS, "mxfp4", MXFP4)
    codes, scales, value = mxfp4(randn(128, 256))
    canonical = {"weight": codes << 4 | codes >> 4, "weight_scale": writers.swizzled(scales)}
    stored = {
        "comfyui": canonical | {"comfy_quant": comfy_quant(format="mxfp4")},
        "ours": canonical | {"comfy_quant": comfy_quant(format="quantloader", version=1, layout="mxfp4", block=[0, 0])},
        "modelopt": {"weight": codes, "weight_scale": scales},
        "compressed-tensors": {"weight_packed": codes, "weight_scale": scales},
        "torchao": {"_weight_qdata": codes, "_weight_scale": scales},
    }[dialect]
    beside, other_value = reference.comfy_nvfp4(randn(128, 64))
    checkpoint = assert_reads(saved(tmp_path, a=stored, b=beside), {"a.weight": value, "b.weight": other_value})
    assert [spec.scheme.variant for spec in checkpoint.layers.values()].count("mxfp4") == 1 and not checkpoint.warnings
