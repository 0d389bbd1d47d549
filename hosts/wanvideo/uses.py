from .sampling import after_first_pass  # noqa: F401
