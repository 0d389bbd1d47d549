"""One file for each model family: its names, prefixes, fused parts and sensitive layers."""
