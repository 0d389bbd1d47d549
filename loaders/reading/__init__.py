"""The reader, which runs the checks and the dialects over a safetensors file."""
