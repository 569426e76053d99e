"""Events that long work sends to its caller, in place of printing."""

from collections.abc import Callable
from dataclasses import dataclass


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


class Reporter:
    """Sends events to an optional callback."""

    def __init__(self, callback: EventCallback | None = None) -> None:
        self._send: EventCallback = callback or (lambda event: None)

    def note(self, text: str) -> None:
        self._send(Note(text))

    def warn(self, text: str) -> None:
        self._send(Note(text, warning=True))

    def progress(self, task: str, done: int, total: int) -> None:
        self._send(Progress(task, done, total))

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
