"""The Hugging Face Hub, through its cache. The library finds the user's token and endpoint."""

import io
import json
import logging
import os
import re
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from glob import escape
from pathlib import Path
from typing import Any
from urllib.parse import quote

from huggingface_hub import HfApi, errors, get_token, snapshot_download
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_backoff  # type: ignore[attr-defined]
from huggingface_hub.utils.tqdm import tqdm

from ggufkit.runtime.errors import GgufkitError, listing
from ggufkit.runtime.progress import Reporter

_PROGRESS_BAR_BYTES = 16 << 20
TIMEOUT_SECONDS = 30
_RETRIES = 3  # after 1, 2 and 4 seconds
TRANSIENT_STATUSES = (408, 429, *range(500, 600))
_LOG_IN = "log in with `hf auth login` or set HF_TOKEN"
_refusal_lock = threading.Lock()  # `_quiet` changes a logger that all threads share


def warn_of_limit(reporter: Reporter, seconds: int) -> None:
    advice = "" if get_token() else f" For a higher limit, {_LOG_IN}."
    reporter.warn(f"The Hub limits your requests, so the next one waits {seconds} s.{advice}")


class _RateLimitHandler(logging.Handler):
    """The library can wait minutes for a limit to pass, and says so only in its log."""

    def __init__(self, reporter: Reporter) -> None:
        super().__init__()
        self._reporter = reporter

    def emit(self, record: logging.LogRecord) -> None:
        if wait := re.match(r"Rate limited\. Waiting (\d+)", record.getMessage()):
            warn_of_limit(self._reporter, int(wait[1]))


@contextmanager
def _quiet(reporter: Reporter | None = None) -> Iterator[None]:
    """The library logs its retries and advice to stderr. They stay for a user who asks for them."""
    logger = logging.getLogger("huggingface_hub")
    before = logger.handlers, logger.propagate
    if "HF_HUB_VERBOSITY" not in os.environ:
        logger.handlers, logger.propagate = [_RateLimitHandler(reporter or Reporter())], False
    try:
        yield
    finally:
        logger.handlers, logger.propagate = before


@contextmanager
def _request(repository: str, revision: str | None, reporter: Reporter) -> Iterator[None]:
    try:
        with _quiet(reporter):
            yield
    except Exception as error:  # the HTTP client's own exceptions come through too
        raise _explain(repository, revision, error) from error


def list_files(repository: str, revision: str | None, reporter: Reporter) -> tuple[str, list[str]]:
    """The revision's commit, and its files."""
    for attempt in range(_RETRIES):
        try:
            return _list_files(repository, revision, reporter)
        except GgufkitError as error:
            if not _was_dropped(error.__cause__):
                raise
        time.sleep(2**attempt)
    return _list_files(repository, revision, reporter)


def _list_files(repository: str, revision: str | None, reporter: Reporter) -> tuple[str, list[str]]:
    """This is the request of `model_info`, which never retries."""
    url = f"{HfApi().endpoint}/api/models/{repository}"
    with _request(repository, revision, reporter):
        response = http_backoff(
            "GET",
            f"{url}/revision/{quote(revision, safe='')}" if revision else url,
            headers=build_hf_headers(),
            timeout=TIMEOUT_SECONDS,
            max_retries=_RETRIES,
            retry_on_status_codes=TRANSIENT_STATUSES,
            retry_on_exceptions=(),  # without a network, the cache should be used at once
        )
        hf_raise_for_status(response)
        info = response.json()
        return info["sha"], sorted(file["rfilename"] for file in info.get("siblings") or ())


def cached(repository: str, revision: str | None, patterns: Sequence[str] = ()) -> Path | None:
    """The cache's folder, unless there is none or it is known to lack a file that matches."""
    try:
        with _quiet():
            folder = snapshot_download(
                repository, revision=revision, allow_patterns=list(patterns), local_files_only=True
            )
    except (OSError, ValueError):
        return None
    wanted = (name for name in _saved_file_list(Path(folder)) if any(fnmatchcase(name, p) for p in patterns))
    return Path(folder) if all(Path(folder, name).exists() for name in wanted) else None


def _file_list_path(folder: Path) -> Path:
    return folder.parents[1] / "ggufkit" / f"{folder.name}.json"


def save_file_list(folder: Path, names: Sequence[str]) -> None:
    """Older versions of the library keep none, and so take a part of a commit's files for the whole."""
    with suppress(OSError):  # the cache may be read-only
        _file_list_path(folder).parent.mkdir(parents=True, exist_ok=True)
        _file_list_path(folder).write_text(json.dumps(list(names)), encoding="ascii")


def _saved_file_list(folder: Path) -> list[str]:
    try:
        return [str(name) for name in json.loads(_file_list_path(folder).read_bytes())]
    except (OSError, ValueError, TypeError):
        return []


def download(
    repository: str, names: Sequence[str], revision: str | None, reporter: Reporter, commit: str | None = None
) -> Path:
    """The cache folder that holds those files, at `commit` if the revision is known to resolve to that.

    The library retries the files, but not the listings that it asks for first.
    """
    for attempt in range(_RETRIES):
        try:
            return _download(repository, names, revision, reporter, commit)
        except GgufkitError as error:
            cause = error.__cause__
            if cause and _status(_cause(cause)) not in TRANSIENT_STATUSES and not _was_dropped(cause):
                raise
            if not cause and commit and list_files(repository, revision, reporter)[0] != commit:
                revision = commit  # the branch has moved on
        time.sleep(2**attempt)
    return _download(repository, names, revision, reporter, commit)


def _download(
    repository: str, names: Sequence[str], revision: str | None, reporter: Reporter, commit: str | None
) -> Path:
    task = f"Downloading {repository}"
    done = total = 0

    class ReportingBar(tqdm):
        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options | {"file": io.StringIO(), "disable": False})  # type: ignore[no-untyped-call]

        def display(self, *args: Any, **options: Any) -> None:
            nonlocal done, total
            if self.unit == "B" and (self.total or 0) >= _PROGRESS_BAR_BYTES:
                done, total = max(done, int(self.n)), max(total, int(self.total))
                # The total grows as further files start, so only the end of the call ends the task.
                reporter.progress(task, min(done, total - 1), total)

    options: dict[str, Any] = {"allow_patterns": [*map(escape, names)], "tqdm_class": ReportingBar}
    try:
        # The library waits for its running downloads when it is interrupted, so it gets a thread of its own.
        with _request(repository, revision, reporter):
            pool = ThreadPoolExecutor(1)
            pending = pool.submit(lambda: snapshot_download(repository, revision=revision, **options))
            pool.shutdown(wait=False)
            folder = Path(pending.result())
    finally:
        # The library leaves its bars open, and they would report again when they are collected.
        reporter, listener = Reporter(), reporter
    # When the Hub stops answering, the library gives what the cache has.
    if missing := [name for name in names if not (folder / name).exists()]:
        raise GgufkitError(f"The Hub did not send {listing(missing)} of {repository}.", "Try again.")
    if commit not in (None, folder.name):
        raise GgufkitError(f"The Hub did not send the latest commit of {repository}.", "Try again.")
    if total:
        listener.progress(task, total, total)
    return folder


def raise_refusal(repository: str, commit: str, response: Any) -> None:
    """For an answer with an error's status, in any thread."""
    with _refusal_lock, _request(repository, commit, Reporter()):
        response.read()
        hf_raise_for_status(response)


def _was_dropped(error: BaseException | None) -> bool:
    """By name, because the library's HTTP client differs between its versions."""
    return error is not None and type(_cause(error)).__name__ in ("RemoteProtocolError", "ReadError")


def _cause(error: BaseException) -> BaseException:
    """The library reports a failed request as a file that is not cached, with the real error as its cause."""
    return error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__ else error


def _status(error: BaseException) -> int | None:
    return error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None


def _explain(repository: str, revision: str | None, error: Exception) -> GgufkitError:
    cause = _cause(error)
    if isinstance(cause, errors.GatedRepoError):
        terms = f"Accept its terms at https://huggingface.co/{repository}"
        if get_token():
            return GgufkitError(
                f"{repository} is gated, and your token does not give access to it.",
                f"{terms}, and check that the token is valid and may read gated repositories.",
            )
        return GgufkitError(f"{repository} is gated, and you are not logged in.", f"{terms}, then {_LOG_IN}.")
    if isinstance(cause, errors.RevisionNotFoundError):
        return GgufkitError(
            f"{repository} has no revision named {revision}.", "A revision is a branch, a tag or a commit."
        )
    status = _status(cause)
    if isinstance(cause, errors.RepositoryNotFoundError) or status in (401, 404):
        access = "check that your token is valid and may read it" if get_token() else _LOG_IN
        return GgufkitError(
            f"{repository} is neither a file or folder here nor a model that the Hugging Face Hub shows you.",
            f"Check the spelling. If it is private, {access}.",
        )
    if isinstance(cause, errors.OfflineModeIsEnabled):
        reason = "HF_HUB_OFFLINE is set"
    elif status:
        said = getattr(cause, "server_message", None)
        reason = f"the Hub answered with status {status}" + (f" ({said})" if said else "")
    else:
        reason = str(cause).partition("\n")[0].rstrip(".") or type(cause).__name__
    return GgufkitError(f"{repository} is not a file or folder here, and could not be downloaded: {reason}.")
