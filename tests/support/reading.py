"""Small files for the reader's tests, and the check that they read right."""

import torch
from safetensors.torch import save_file

from quantloader.loaders.reading.reader import read_checkpoint
from quantloader.ops.decode import decode


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def saved(folder, metadata=None, /, **layers):
    """Each layer is its tensors by suffix."""
    tensors = {f"{name}.{key}": tensor.clone() for name, stored in layers.items() for key, tensor in stored.items()}
    save_file(tensors, folder / "model.safetensors", metadata)
    return folder / "model.safetensors"


def values_of(checkpoint):
    """Every tensor, with packed weights decoded."""
    values = {f"{name}.weight": decode(spec.load(), torch.float32) for name, spec in checkpoint.layers.items()}
    values |= {
        f"{name}.weight": spec.load(torch.float32).dequantize() for name, spec in checkpoint.kitchen_layers.items()
    }
    return values | {key: spec.load() for key, spec in checkpoint.tensors.items()}


def assert_values(checkpoint, expected, atol=1e-9):
    """A weight may be padded, with zeros."""
    values = values_of(checkpoint)
    for key, wanted in expected.items():
        inside = tuple(map(slice, wanted.shape))
        torch.testing.assert_close(
            values[key][inside], wanted, rtol=1e-5, atol=atol, msg=lambda text, key=key: key + text
        )
        assert values[key].count_nonzero() == values[key][inside].count_nonzero(), key
    return checkpoint


def assert_reads(path, expected, *arguments, atol=1e-9, **options):
    return assert_values(read_checkpoint(path, *arguments, **options), expected, atol)
