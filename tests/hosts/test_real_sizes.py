"""What converting gives at the shapes of published models."""

from functools import cache

import pytest

from quantloader import CheckpointError
from quantloader.convert.budget import mixed_targets
from quantloader.convert.export import stored_bytes
from quantloader.loaders.quantize.plan import quantized
from support import real_shapes

checkpoint = cache(real_shapes.checkpoint)

PUBLISHED_BILLIONS = dict(zip(real_shapes.CONFIGS, (20.4, 33.1, 11.9, 12.8, 8.1, 14.3, 16.3), strict=True))


@pytest.mark.parametrize("name", real_shapes.CONFIGS)
def test_sizes_in_a_file_and_on_load(name):
    source = checkpoint(name)
    assert source.file_bytes / 2e9 == pytest.approx(PUBLISHED_BILLIONS[name], abs=0.1)
    for format, most in (("fp8-tensor", 0.53), ("nvfp4", 0.39)):
        assert real_shapes.file_bytes(source, format) <= most * source.file_bytes
        assert stored_bytes(quantized(source, format)) <= most * source.file_bytes


def test_s2v_gives_its_audio_attention_the_format_and_spares_its_modulation():
    layers = quantized(checkpoint("Wan S2V"), "nvfp4").layers
    attention, modulation = (
        layers[f"audio_injector.{name}"].scheme for name in ("injector.3.q", "injector_adain_layers.3.linear")
    )
    assert (attention.variant, attention.full_precision) == ("nvfp4", False)
    assert (modulation.variant, modulation.full_precision) == ("fp8-tensor", True)


def mixed(name, gigabytes, **options):
    plan = real_shapes.plan(checkpoint(name), "mixed", target_bytes=round(gigabytes * 1e9), **options)
    return plan.output(mixed_targets(plan, plan.targets()))


@pytest.mark.parametrize(
    ("gigabytes", "modulation", "others"),
    [
        (7.5, {"nvfp4", "fp8-tensor"}, {"nvfp4"}),
        (10, {"fp8-tensor"}, {"nvfp4", "fp8-tensor"}),
        (14, {"fp8-tensor", None}, {"fp8-tensor"}),
    ],
)
def test_mixed_chooses_among_all_layers(gigabytes, modulation, others):
    output = mixed("Flux 1", gigabytes)
    formats = output.formats()
    in_blocks = [
        key.removesuffix(".weight") for key, spec in checkpoint("Flux 1").tensors.items() if len(spec.shape) == 2
    ]
    in_blocks = [name for name in in_blocks if "_blocks." in name]
    assert gigabytes - 0.06 < output.most_bytes / 1e9 <= gigabytes
    assert {formats.get(name) for name in in_blocks if name.endswith(".lin")} == modulation
    assert {formats.get(name) for name in in_blocks if not name.endswith(".lin")} == others
    assert all(layer.scheme.full_precision for name, layer in output.checkpoint.layers.items() if name.endswith(".lin"))


def test_a_target_out_of_reach_says_what_takes_the_space():
    with pytest.raises(CheckpointError) as caught:
        mixed("Flux 1", 8, keep=("single_blocks",))
    # 38 blocks of 15 x 3072 x 3072 weights, and 19 of 36 x 3072 x 3072 at 4.5 bits.
    assert "10.8 GB in layers that your patterns keep (the largest is single_blocks." in str(caught.value)
    assert "3.6 GB in nvfp4 layers" in str(caught.value)
