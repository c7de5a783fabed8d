"""The sums behind an averaged guide, kept in a run's folder as ``guide-0-STOP.npz``.

Sums cannot be taken apart, so a file serves a run that goes as far as it or further.
"""

import time
from contextlib import suppress

from memorable.datamodel.storage.checkpoint import Archives
from memorable.devices import Array

# Writing may take this share of a run's time.
_WRITING_SHARE = 0.05


class Snapshots:
    """Each file that a ``fit`` writes replaces the one that it wrote before."""

    def __init__(self, archives: Archives) -> None:
        self.archives = archives
        self._last: int | None = None
        self._due = 0.0

    def latest(self, after: int, limit: int) -> tuple[int, dict[str, Array]] | None:
        """The furthest sums past ``after`` draws and within ``limit``, with their draws."""
        for start, stop in reversed(self.archives.spans()):
            if after < stop <= limit and (arrays := self.archives.read(start, stop)) is not None:
                return stop, arrays
        return None

    def keep(self, n_draws: int, arrays: dict[str, Array], *, now: bool) -> None:
        """Write the sums over the first ``n_draws`` draws, ``now`` or if it is time to."""
        began = time.monotonic()
        if n_draws == self._last or not (now or began >= self._due):
            return
        if self.archives.write(0, n_draws, arrays):
            if self._last is not None:
                with suppress(OSError):
                    self.archives.path(0, self._last).unlink()
            self._last = n_draws
        self._due = began + (time.monotonic() - began) / _WRITING_SHARE
