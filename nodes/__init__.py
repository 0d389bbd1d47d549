"""Node definitions: widgets in, one call out."""
