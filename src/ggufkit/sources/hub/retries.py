"""Which failures of a range request are tried again, after how long, and how often."""

import re
import time
from contextlib import suppress
from email.utils import parsedate_to_datetime
from http import HTTPStatus
from typing import Any

from ggufkit.runtime.errors import GgufkitError
from ggufkit.runtime.progress import Reporter
from ggufkit.sources.hub.client import TRANSIENT_STATUSES, warn_of_limit
from ggufkit.sources.hub.session import Session

_FIRST_WAIT, _LONGEST_WAIT = 0.25, 30
_LEAST_PATIENCE, _MOST_PATIENCE = 60, 1800  # seconds of waiting
_LONGEST_PAUSE = 900  # that a server may ask for at once
_MOST_PAUSES = 20
_MOST_WRONG_ANSWERS = 5


class WrongAnswerError(Exception):
    """A fresh address may help, but waiting long will not."""


class _BusyError(Exception):
    def __init__(self, status: int, wait: float | None) -> None:
        super().__init__(f"the Hub answers with status {status}")
        self.status, self.wait = status, wait


def raise_if_busy(response: Any) -> None:
    if response.status_code in TRANSIENT_STATUSES:
        raise _BusyError(response.status_code, _asked_wait(response.headers))


def _asked_wait(headers: Any) -> float | None:
    if (after := headers.get("Retry-After", "").strip()).isdecimal():
        return float(after)
    with suppress(ValueError, OverflowError):
        return max(0, parsedate_to_datetime(after).timestamp() - time.time())
    # The Hub's own header gives the requests that remain, and the whole seconds until there are more.
    limit = re.search(r"\br=0\s*;\s*t=(\d+)", headers.get("RateLimit", ""))
    return float(limit[1]) + 1 if limit else None


class Retries:
    """Of one read, since it last got any bytes."""

    def __init__(self, label: str, session: Session, reporter: Reporter) -> None:
        self._label, self._session, self._reporter = label, session, reporter
        # Giving up loses the work so far, so a job sits out an outage for as long as it has run.
        self._patience = min(max(session.age, _LEAST_PATIENCE), _MOST_PATIENCE)
        self.reset()

    def reset(self) -> None:
        self._tries = self._pauses = self._wrong_answers = 0
        self._wait, self._waited = _FIRST_WAIT, 0.0

    def wait_after(self, error: Exception) -> None:
        """Raises if it is time to give up."""
        self._tries += 1
        wait, self._wait = self._wait, min(2 * self._wait, _LONGEST_WAIT)
        if isinstance(error, _BusyError) and error.wait:
            self._pauses += 1
            if self._pauses > _MOST_PAUSES:
                raise self._failure(error)
            return self._pause(error, min(error.wait, _LONGEST_PAUSE))
        self._wrong_answers += isinstance(error, WrongAnswerError)
        if self._waited >= self._patience or self._wrong_answers > _MOST_WRONG_ANSWERS:
            raise self._failure(error)
        self._waited += wait
        if isinstance(error, _BusyError) and error.status == HTTPStatus.TOO_MANY_REQUESTS:
            return self._pause(error, wait)
        return self._session.wait(wait)

    def _pause(self, error: _BusyError, seconds: float) -> None:
        if self._session.pause(seconds) and error.status == HTTPStatus.TOO_MANY_REQUESTS:
            warn_of_limit(self._reporter, max(1, round(seconds)))

    def _failure(self, error: Exception) -> GgufkitError:
        reason = str(error).partition("\n")[0].rstrip(".") or type(error).__name__
        return GgufkitError(
            f"{self._label} could not be read in {self._tries} tries: {reason}.", "Try again."
        )
