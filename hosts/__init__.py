"""The only code that knows the internals of a host."""
