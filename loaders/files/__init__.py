"""Safetensors files as tables of tensors: headers, shards, mapping and limits."""
