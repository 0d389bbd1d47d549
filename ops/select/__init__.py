"""Which kernel a call takes, and why."""

from .reasons import Choice
from .selector import selector

__all__ = ["Choice", "selector"]
