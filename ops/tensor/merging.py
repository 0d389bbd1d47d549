from .layout import merge_into as merged  # noqa: F401
from .layout import merge_into_tensor as merged_tensor  # noqa: F401
