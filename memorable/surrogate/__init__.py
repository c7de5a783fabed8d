"""Row effects for any model: most act locally like some kernel smoother, and refits tell which."""

from memorable.surrogate.mixture import Surrogate

__all__ = ["Surrogate"]
