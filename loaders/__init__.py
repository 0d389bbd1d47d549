"""From a file to a model."""
