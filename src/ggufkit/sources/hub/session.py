"""What one job shares in its dealings with the Hub: its commits, its connections and its read-ahead."""

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from ggufkit.runtime.errors import GgufkitError
from ggufkit.sources.hub.read_ahead import ReadAhead, cache_size

_CONNECTIONS = 16
_POLL_SECONDS = 0.2
_active: ContextVar["Session | None"] = ContextVar("session", default=None)


class Session:
    """A branch is resolved once, however often the job opens a model. `listings` has what it gave."""

    def __init__(self, max_memory: int | None = None) -> None:
        self.listings: dict[tuple[str, str | None], tuple[str, list[str]]] = {}
        self.read_ahead = ReadAhead(cache_size(max_memory), self.stop)
        self._connections = threading.Semaphore(_CONNECTIONS)
        self._began = self._paused_until = time.monotonic()
        self._was_paused = False
        self._stopped, self._reason = threading.Event(), GgufkitError("Reading from the Hub was stopped.")
        self._caller, self._earlier_exception = threading.get_ident(), sys.exception()

    @property
    def age(self) -> float:
        return time.monotonic() - self._began

    @contextmanager
    def connection(self) -> Iterator[None]:
        with self._connections:
            self.wait(max(0, self._paused_until - time.monotonic()))
            yield

    def pause(self, seconds: float) -> bool:
        """Holds back every request. Says whether that is the first pause, or lengthens one noticeably."""
        now, before = time.monotonic(), self._paused_until
        self._paused_until = max(before, now + seconds)
        is_news, self._was_paused = not self._was_paused or now + seconds > max(before, now) + 10, True
        return is_news

    def wait(self, seconds: float) -> None:
        """Raises as soon as the job has failed or is interrupted."""
        until = time.monotonic() + seconds
        while not self._stopped.is_set() and not self._is_interrupted():
            if (left := until - time.monotonic()) <= 0:
                return
            self._stopped.wait(min(left, _POLL_SECONDS))
        raise GgufkitError(self._reason.message, self._reason.hint)

    def stop(self, reason: GgufkitError | None = None) -> None:
        if reason and not self._stopped.is_set():
            self._reason = reason
        self._stopped.set()

    def _is_interrupted(self) -> bool:
        """After Ctrl-C or a signal the caller first waits for its workers, which must not go on retrying."""
        handled: object = sys._current_exceptions().get(self._caller)
        handled = handled[1] if isinstance(handled, tuple) else handled  # a tuple until Python 3.12
        is_ending = isinstance(handled, BaseException) and not isinstance(handled, Exception | GeneratorExit)
        return is_ending and handled is not self._earlier_exception


@contextmanager
def hub_session(max_memory: int | None) -> Iterator[Session]:
    token = _active.set(session := Session(max_memory))
    try:
        yield session
    finally:
        _active.reset(token)
        session.stop()
        session.read_ahead.close()


def current_session() -> Session:
    """Outside a job, each use stands alone."""
    return _active.get() or Session()


def room_for_streams() -> int:
    """The bytes that the job's read-ahead may still grow by."""
    return current_session().read_ahead.room
