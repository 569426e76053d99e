"""Events that long work sends to its caller, in place of printing."""

import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from ggufkit.runtime.errors import GgufkitWarning


@dataclass(frozen=True)
class Note:
    """Something the user should know. A warning says that the result may not be what they expect."""

    text: str
    warning: bool = False


@dataclass(frozen=True)
class Progress:
    """`done` of `total` units of the task are finished. A task ends when the two are equal."""

    task: str
    done: int
    total: int


Event = Note | Progress
EventCallback = Callable[[Event], None]


def issue_warnings(event: Event) -> None:
    """Through `warnings`, at the line that called ggufkit."""
    if isinstance(event, Note) and event.warning:
        frame, level = sys._getframe(), 1
        while frame.f_back and frame.f_globals.get("__name__", "").startswith(("ggufkit.", "contextlib")):
            frame, level = frame.f_back, level + 1
        warnings.warn(event.text, GgufkitWarning, stacklevel=level)


def each_note_once(on_event: EventCallback | None) -> EventCallback:
    """For a job on several files, each of which would repeat what holds for them all."""
    seen: set[Note] = set()

    def send(event: Event) -> None:
        if event not in seen:
            (on_event or issue_warnings)(event)
        if isinstance(event, Note):
            seen.add(event)

    return send


class Reporter:
    """Sends events to a caller's `on_event`, which may be None. `Reporter()` discards them."""

    def __init__(self, callback: EventCallback | None = lambda event: None) -> None:
        self._send: EventCallback = callback or issue_warnings
        self._watchers: list[Callable[[Progress], None]] = []

    def only(self, is_wanted: Callable[[Event], bool]) -> "Reporter":
        return Reporter(lambda event: self._send(event) if is_wanted(event) else None)

    @contextmanager
    def watched_by(self, watcher: Callable[[Progress], None]) -> Iterator[None]:
        self._watchers.append(watcher)
        try:
            yield
        finally:
            self._watchers.remove(watcher)

    def about(self, subject: str) -> "Reporter":
        """One whose notes and tasks begin with the subject."""

        def send(event: Event) -> None:
            if isinstance(event, Note):
                self._send(replace(event, text=f"{subject}: {event.text}"))
            else:
                self._send(replace(event, task=f"{subject}: {event.task}"))

        return Reporter(send)

    def note(self, text: str) -> None:
        self._send(Note(text))

    def warn(self, text: str) -> None:
        self._send(Note(text, warning=True))

    def progress(self, task: str, done: int, total: int) -> None:
        self._send(event := Progress(task, done, total))
        for watcher in self._watchers:
            watcher(event)

    def task(self, name: str, total: int) -> Callable[[int], None]:
        """Start a task, and return the function that advances it."""
        done = 0

        def advance(amount: int) -> None:
            nonlocal done
            done += amount
            if amount:
                self.progress(name, done, total)

        self.progress(name, 0, total)
        return advance
