"""Quantizing a `Reading` layer by layer, for the `quantize` option and the converter. `plan` is the way in."""
