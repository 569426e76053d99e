"""Telling every rank at once that one has failed or is gone, whatever work it is in."""

import _thread
import signal
import threading
from contextlib import suppress
from typing import NamedTuple

from ggufkit.engine.distributed import LOST, gathered

_BEAT_SECONDS = 0.25


class Ending(NamedTuple):
    """A failure has a message, and no rank if that is not known."""

    rank: int | None
    status: int = 0
    message: str = ""


class Heartbeat:
    """A thread on which the ranks exchange their endings. A failure calls the main one's SIGTERM handler."""

    def __init__(self) -> None:
        self.own: Ending | None = None
        self._failure: Ending | None = None
        self._has_ended = threading.Event()
        self._thread = threading.Thread(target=self._beat, daemon=True)

    def start(self) -> None:
        self._thread.start()

    def end(self, own: Ending) -> Ending | None:
        """Waits for the others, and gives the first failure of any rank."""
        self.own = self.own or own
        self._has_ended.set()
        self._thread.join()
        return self._failure

    def _beat(self) -> None:
        try:
            self._failure = self._first_failure()
        except RuntimeError:
            self._failure = Ending(None, 1, LOST)
        else:
            with suppress(RuntimeError):  # no rank may leave before all have read the last beat
                gathered(None)
        while not self._has_ended.is_set():
            _thread.interrupt_main(signal.SIGTERM)
            self._has_ended.wait(_BEAT_SECONDS)

    def _first_failure(self) -> Ending | None:
        while True:
            self._has_ended.wait(_BEAT_SECONDS)
            endings = gathered(self.own)
            failure = next((ending for ending in endings if ending and ending.message), None)
            if failure or all(endings):
                return failure
