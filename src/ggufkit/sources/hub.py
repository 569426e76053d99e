"""Downloads from the Hugging Face Hub, through its cache."""

import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from huggingface_hub import errors, snapshot_download
from huggingface_hub.utils.tqdm import tqdm

from ggufkit.runtime.errors import GgufkitError
from ggufkit.runtime.progress import Reporter

_WORTH_A_BAR = 16 << 20


def download(repository: str, patterns: Sequence[str], revision: str | None, reporter: Reporter) -> Path:
    """The cache folder that holds the repository's files matching `patterns`."""
    task = f"Downloading {repository}"
    done = total = 0

    class ReportingBar(tqdm):
        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options | {"file": io.StringIO(), "disable": False})  # type: ignore[no-untyped-call]

        def display(self, *args: Any, **options: Any) -> None:
            nonlocal done, total
            if self.unit == "B" and (self.total or 0) >= _WORTH_A_BAR:
                done, total = max(done, self.n), max(total, self.total)
                # The total grows as further files start, so only the end of the call ends the task.
                reporter.progress(task, min(done, total - 1), total)

    try:
        folder = snapshot_download(
            repository, revision=revision, allow_patterns=list(patterns), tqdm_class=ReportingBar
        )
    except Exception as error:  # the HTTP client's own exceptions come through too
        raise _explain(repository, revision, error) from error
    if total:
        reporter.progress(task, total, total)
    return Path(folder)


def _explain(repository: str, revision: str | None, error: Exception) -> GgufkitError:
    log_in = "log in with `hf auth login` or set HF_TOKEN"
    # When the cache cannot stand in for the Hub, the Hub's answer is the cause of that error.
    cause = (
        error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__ else error
    )
    if isinstance(cause, errors.GatedRepoError):
        return GgufkitError(
            f"{repository} is gated, and you have not been given access.",
            f"Accept its terms at https://huggingface.co/{repository}, then {log_in}.",
        )
    if isinstance(cause, errors.RevisionNotFoundError):
        return GgufkitError(f"{repository} has no revision named {revision}.")
    status = cause.response.status_code if isinstance(cause, errors.HfHubHTTPError) else None
    if isinstance(cause, errors.RepositoryNotFoundError) or status in (401, 404):
        return GgufkitError(
            f"{repository} is neither a file or folder here nor a model that the Hugging Face Hub shows you.",
            f"Check the spelling. If it is private, {log_in}.",
        )
    if isinstance(cause, errors.OfflineModeIsEnabled):
        reason = "HF_HUB_OFFLINE is set"
    elif status:
        reason = f"the Hub answered with status {status}"
    else:
        reason = str(cause).partition("\n")[0] or type(cause).__name__
    return GgufkitError(f"{repository} is not a file or folder here, and could not be downloaded: {reason}.")
