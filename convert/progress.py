"""Progress in words."""

from time import monotonic


def _duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest:02} s" if minutes else f"{rest} s"


class Pace:
    """Estimates the time left from the speed so far. The first stretch, mostly plain copying, is left out of it."""

    _TOO_EARLY, _WARM_UP = 0.01, 0.15

    def __init__(self) -> None:
        self._time, self._share = monotonic(), 0.0

    def text(self, done: int, total: int) -> str:
        now, share = monotonic(), done / total if total else 1.0
        if share <= max(self._share, self._TOO_EARLY):
            return f"{share:.0%}"
        left = (now - self._time) / (share - self._share) * (1 - share)
        if share >= self._WARM_UP and not self._share:
            self._time, self._share = now, share
        return f"{share:.0%}, {_duration(left)} left"
