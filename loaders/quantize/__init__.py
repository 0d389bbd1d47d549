"""Quantizing a `Checkpoint` layer by layer as it loads. `plan` is the way in, and `convert` uses the same parts."""
