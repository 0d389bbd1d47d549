"""Quantized models for kijai's ComfyUI-WanVideoWrapper. Only `internals` knows how the wrapper works inside."""
