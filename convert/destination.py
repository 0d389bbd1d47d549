from .recipe import refuse_windows_name  # noqa: F401
