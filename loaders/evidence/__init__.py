"""What tells look-alike files apart: configs, declarations, tile sizes and scale order."""
