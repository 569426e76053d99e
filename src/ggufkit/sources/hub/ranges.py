"""Parts of one file at one commit, by range requests that are retried and checked. Nothing is cached."""

import mmap
import threading
from collections.abc import Generator
from contextlib import closing
from http import HTTPStatus
from typing import Any
from urllib.parse import urljoin, urlsplit

from huggingface_hub import get_session, hf_hub_url
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from ggufkit.runtime.errors import GgufkitError
from ggufkit.runtime.progress import Reporter
from ggufkit.sources.hub.client import TIMEOUT_SECONDS, raise_refusal
from ggufkit.sources.hub.retries import Retries, WrongAnswerError, raise_if_busy
from ggufkit.sources.hub.session import Session

_OVERLAP = 32  # bytes that neighbouring requests share, by which a shifted body shows
_MAPPED_BYTES = 256 << 10
_MOST_SKIPPED = 16 << 20
_MOST_REDIRECTS = 5
_DOWNLOAD = "Run this without --stream, or with another HF_ENDPOINT."


def _buffer(size: int) -> memoryview:
    """A mapping goes back to the system as soon as it is dropped, which keeps the cache to its size."""
    is_large = size > _MAPPED_BYTES
    return memoryview(mmap.mmap(-1, size, access=mmap.ACCESS_COPY) if is_large else bytearray(size))


class RemoteFile:
    """Its size and its ETag are pinned by the first answers that give them."""

    def __init__(self, repository: str, name: str, commit: str, session: Session, reporter: Reporter) -> None:
        self._repository, self._commit, self._session, self._reporter = repository, commit, session, reporter
        self._label, self._url = f"{repository}/{name}", hf_hub_url(repository, name, revision=commit)
        self._headers = build_hf_headers() | {"Accept-Encoding": "identity"}
        self._location: str | None = None  # where the Hub last sent us
        self._pinned: dict[str, str] = {"commit": commit}
        self._overlaps: dict[int, bytes] = {}
        self._lock = threading.Lock()

    @property
    def size(self) -> int:
        """Known after the first read."""
        return int(self._pinned["size"])

    def read(self, start: int, stop: int) -> memoryview:
        """Those bytes, or as many as the file has. A dropped transfer goes on from where it broke off."""
        first, stop = max(0, start - _OVERLAP), self._within(stop)
        if start >= stop:
            return memoryview(b"")
        buffer, filled, location = _buffer(stop - first), 0, self._location
        retries = Retries(self._label, self._session, self._reporter)
        while first + filled < self._within(stop):
            before, at = filled, max(0, filled - _OVERLAP)
            try:
                with self._session.connection():
                    location = location or self._locate()
                    with closing(self._chunks(location, first + at, stop)) as chunks:
                        for chunk in chunks:
                            if at < filled and buffer[at:filled][: len(chunk)] != chunk[: filled - at]:
                                raise self._shifted(first + at)
                            buffer[at : at + len(chunk)] = chunk
                            at += len(chunk)
                            filled = max(filled, at)
                self._location = location
                if filled == before and first + filled < self._within(stop):
                    raise WrongAnswerError("the server sends less than is asked for")
            except GgufkitError:
                raise
            except Exception as error:  # the HTTP client's own exceptions differ between versions
                if isinstance(error, WrongAnswerError):  # such as a signed address that has expired
                    location = self._location = None
                if filled == before:
                    retries.wait_after(error)
            if filled > before:
                retries.reset()
        if first + filled > start:
            self._compare(start, buffer[: start - first])
            self._compare(first + filled, buffer[max(0, filled - _OVERLAP) : filled])
        return buffer[start - first : filled]

    def _within(self, stop: int) -> int:
        return min(stop, self.size) if "size" in self._pinned else stop

    def _locate(self) -> str:
        """Asked without a range, so that the address serves any. Requests to it are not rate-limited."""
        url = self._url
        for _ in range(_MOST_REDIRECTS):
            response = get_session().head(url, follow_redirects=False, **self._options(url))
            self._check(response)
            if not response.has_redirect_location:
                if "Content-Length" in response.headers and "Content-Encoding" not in response.headers:
                    self._pin("size", response.headers["Content-Length"])
                break
            url = urljoin(url, response.headers["Location"])
            if not self._is_hub(url) or "X-Repo-Commit" in response.headers:  # else it was only renamed
                break
        return url

    def _chunks(self, url: str, start: int, stop: int) -> Generator[memoryview, None, None]:
        if start >= (stop := self._within(stop)):
            return
        options = self._options(url, Range=f"bytes={start}-{stop - 1}")
        # The client drops the token when it follows a redirect to another host.
        with get_session().stream("GET", url, follow_redirects=True, **options) as response:
            if response.status_code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE and not start:
                self._pin("size", "0")
                return
            for each in (*response.history, response):
                self._check(each)
            at, end = self._extent(response)
            if at > start:
                raise WrongAnswerError("the server sends another range than is asked for")
            if start - at > max(_MOST_SKIPPED, stop - start):
                raise GgufkitError(f"The server of {self._label} ignores range requests.", _DOWNLOAD)
            for chunk in response.iter_raw():
                if at + len(chunk) > end:
                    raise self._shifted(start)
                if wanted := memoryview(chunk)[max(0, start - at) : stop - at]:
                    yield wanted
                at += len(chunk)
                if stop <= at and stop < end:
                    return

    def _extent(self, response: Any) -> tuple[int, int]:
        """The part of the file that the body is said to be."""
        headers = response.headers
        if headers.get("Content-Encoding", "identity") != "identity":
            raise WrongAnswerError("the server compresses its ranges")
        length = headers.get("Content-Length")
        if response.status_code == HTTPStatus.PARTIAL_CONTENT or "Content-Range" in headers:
            part, _, size = headers.get("Content-Range", "").removeprefix("bytes ").partition("/")
            first, _, last = part.partition("-")
        else:  # a mirror may ignore the range, and send the file from its start
            size = length or self._pinned.get("size", "")
            first, last = "0", str(int(size) - 1) if size.isdecimal() else ""
        if size == "*":
            size = self._pinned.get("size", "")
        if not all(number.isdecimal() for number in (first, last, size)):
            raise WrongAnswerError("the server does not say which range it sends")
        self._pin("size", size)
        if int(last) >= int(size) or length not in (None, str(int(last) + 1 - int(first))):
            raise WrongAnswerError("the server's answer is not as long as its range")
        return int(first), int(last) + 1

    def _check(self, response: Any) -> None:
        raise_if_busy(response)
        url, headers = str(response.url), response.headers
        if response.status_code >= HTTPStatus.BAD_REQUEST:
            if response.request.method == "HEAD" or url == self._url:
                raise_refusal(self._repository, self._commit, response)
            raise WrongAnswerError(f"the Hub's storage answers with status {response.status_code}")
        if self._is_hub(url):
            self._pin("commit", headers.get("X-Repo-Commit"))
            self._pin("size", headers.get("X-Linked-Size"))
            self._pin("checksum", headers.get("X-Linked-Etag"))
        if not response.has_redirect_location:  # each host has ETags of its own
            self._pin(f"ETag at {urlsplit(url).hostname}", headers.get("ETag"))

    def _pin(self, what: str, value: str | None) -> None:
        if value is None:
            return
        value = value.removeprefix("W/").strip('"')
        if what == "size" and not value.isdecimal():
            raise WrongAnswerError("the server gives a size that is no number")
        if (pinned := self._pinned.setdefault(what, value)) != value:
            raise GgufkitError(
                f"{self._label} changed while it was read: its {what} was {pinned!r}, and is {value!r}.",
                "A commit's files never change, so a mirror or a proxy is at fault. Try again without it.",
            )

    def _compare(self, place: int, before: memoryview) -> None:
        """The bytes before `place` end one request and begin its neighbour."""
        with self._lock:
            if (other := self._overlaps.pop(place, None)) is None:
                self._overlaps[place] = bytes(before)
            elif other != before:
                raise self._shifted(place)

    def _shifted(self, place: int) -> GgufkitError:
        return GgufkitError(
            f"The server of {self._label} sends other bytes than it says, near byte {place:,}.", _DOWNLOAD
        )

    def _is_hub(self, url: str) -> bool:
        return urlsplit(url)[:2] == urlsplit(self._url)[:2]

    def _options(self, url: str, **more: str) -> dict[str, Any]:
        """Only the Hub itself gets the token."""
        withheld = "" if self._is_hub(url) else "authorization"
        headers = {name: value for name, value in self._headers.items() if name.lower() != withheld}
        return {"headers": headers | more, "timeout": TIMEOUT_SECONDS}
