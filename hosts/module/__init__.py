"""Any `nn.Module`, with no ComfyUI."""
