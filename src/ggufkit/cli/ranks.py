"""Running a command as one of torchrun's ranks. Rank 0 prints, and a failure on any rank ends them all."""

from __future__ import annotations

import io
import os
import signal
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import TYPE_CHECKING, Any, NoReturn

from ggufkit.cli.terminal import show_message
from ggufkit.runtime.errors import GgufkitError
from ggufkit.runtime.group import Group, using

if TYPE_CHECKING:
    from ggufkit.engine.heartbeat import Ending, Heartbeat

Run = Callable[[Callable[[str], None]], int]  # takes what shows its error, and gives the exit status

_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
_RUN_ID = "TORCHELASTIC_RUN_ID"  # a cluster may give torchrun itself all the others
_REFUSED = "The command line was refused."


def is_rank() -> bool:
    """A program that a rank starts, as a training script may, has its variables and is no rank."""
    if not all(map(os.environ.get, _VARIABLES)) or os.environ["WORLD_SIZE"] == "1":
        return False
    import psutil

    for parent in psutil.Process().parents():
        with suppress(psutil.Error):
            theirs = parent.environ()
            if any(theirs.get(name) != os.environ.get(name) for name in (*_VARIABLES, _RUN_ID)):
                break
            if os.path.basename(parent.exe()).lower().startswith("python") and not _is_launcher(parent):  # noqa: PTH119
                return False
    return True


def _is_launcher(process: Any) -> bool:
    """On Windows, a virtual environment's python.exe only starts the real one, with the same arguments."""
    return bool(process.cmdline()[1:] == sys.orig_argv[1:])


def run_as_rank(run: Run) -> int:
    """Ends the process if the run fails, since a thread may still wait for a rank that is gone."""
    from ggufkit.engine.distributed import Ranks
    from ggufkit.engine.heartbeat import Heartbeat

    try:
        with _stdout_to_stderr():
            group = Ranks()
    except GgufkitError as error:
        show_message("error", str(error))
        _leave(1)
    except (SystemExit, KeyboardInterrupt):
        show_message("error", "The run was stopped before all ranks had joined it.")
        _leave(1)
    heartbeat = Heartbeat()
    own = _Rank(group, heartbeat).run(run)
    if failure := heartbeat.end(own):
        _report(failure, group)
        _leave(failure.status)
    group.close()
    return own.status


def _report(failure: Ending, group: Group) -> None:
    """Each machine's log gets the cause once. But a rank that is gone may be the one that would print it."""
    is_shown = failure.rank == group.rank == 0 and failure.message == _REFUSED
    if (group.local_rank == 0 or failure.rank is None) and not is_shown:
        show_message("error", f"Rank {failure.rank}: {failure.message}" if failure.rank else failure.message)


def _leave(status: int) -> NoReturn:
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


@contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Some versions of gloo greet on stdout, where --json prints."""
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        os.dup2(saved, 1)
        os.close(saved)


class _Stopped(BaseException):
    """Unwinds as Ctrl-C does."""


class _Rank:
    def __init__(self, group: Group, heartbeat: Heartbeat) -> None:
        self._group, self._heartbeat = group, heartbeat
        self._is_running = True

    def run(self, run: Run) -> Ending:
        try:
            for name in ("SIGTERM", "SIGINT", "SIGHUP"):
                number = getattr(signal, name, signal.SIGTERM)
                if name == "SIGTERM" or signal.getsignal(number) is not signal.SIG_IGN:
                    signal.signal(number, self._stop)
            self._heartbeat.start()
            ending = self._attempt(run)
            self._is_running = False
        except _Stopped:
            self._is_running = False
            ending = self._ending(1, "The run was stopped.")
        except Exception as error:
            self._is_running = False
            if not isinstance(error, GgufkitError):
                traceback.print_exc()
            ending = self._ending(1, str(error) or type(error).__name__)
        return ending

    def _attempt(self, run: Run) -> Ending:
        errors, unseen = list[str](), io.StringIO()
        with using(self._group), ExitStack() as silence:
            if not self._group.is_first:
                silence.enter_context(redirect_stdout(io.StringIO()))
                silence.enter_context(redirect_stderr(unseen))
            status = run(errors.append)
        if errors:
            return self._ending(status, errors[0])
        if status == 2:  # the parser prints its own errors
            return self._ending(status, unseen.getvalue().rpartition("Error: ")[2].strip() or _REFUSED)
        self._group.barrier()
        return self._ending(status)

    def _stop(self, number: int, frame: object) -> None:
        """The heartbeat calls this again until the work has ended, so no cleaning up need be cut short."""
        if self._is_running:
            stopped = self._ending(128 + number, f"The run was stopped by {signal.Signals(number).name}.")
            self._heartbeat.own = self._heartbeat.own or stopped
            if sys.exception() is None:
                raise _Stopped

    def _ending(self, status: int, message: str = "") -> Ending:
        from ggufkit.engine.heartbeat import Ending

        return Ending(self._group.rank, status, message)
