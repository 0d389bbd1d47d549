"""From a file's tensors to layers: what the dialects work on, and the reader that runs them."""
