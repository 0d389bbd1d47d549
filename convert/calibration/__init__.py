"""What a model's layers see while it runs: recording it, storing it and ranking the layers by it."""
