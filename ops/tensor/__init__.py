"""A packed weight as a comfy-kitchen `QuantizedTensor`: its layout, its aten handlers and the custom ops."""
