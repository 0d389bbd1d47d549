"""Which kernel a call takes, and why."""

from .router import Router
from .wording import Choice

__all__ = ["Choice", "routes"]

routes = Router()
