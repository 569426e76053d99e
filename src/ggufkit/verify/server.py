"""The user's own llama-server, run on a loopback port for as long as a check needs it."""

import json
import os
import re
import secrets
import socket
import subprocess
import time
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from http import HTTPStatus
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any

from ggufkit.runtime.errors import GgufkitError

SERVER = "llama-server"
TIMEOUT_SECONDS = 1800
_HOST = "127.0.0.1"
_CONTEXT = 2048
_ATTEMPTS = 5  # the server exits without waiting for its log thread, so the cause of a failure can be lost
ERROR_LINE = re.compile(r"error|failed|abort|assert|terminate|what\(\)", re.I)
_TEMPLATE_ERROR = re.compile(r"(?:^Error|chat_templates_init: error): (?!-|$)(.*)", re.M)


class RefusedError(GgufkitError):
    """The server runs, and answered a request with an error."""


def failure_cause(log: str) -> str:
    """The line of a program's log, or of its answer, that names the cause of a failure."""
    if found := _TEMPLATE_ERROR.search(log):
        return f"in the chat template, {found[1].strip()}"
    lines = log.strip().splitlines() or ["no message"]
    return next((line for line in lines if ERROR_LINE.search(line)), lines[-1]).strip()


@dataclass(frozen=True)
class Server:
    port: int
    key: str

    def ask(self, route: str, body: Mapping[str, Any] | None = None) -> Any:
        # Unlike urllib, this client never goes through a proxy that the environment names.
        headers = {"Authorization": f"Bearer {self.key}", "Content-Type": "application/json"}
        try:
            with closing(HTTPConnection(_HOST, self.port, timeout=TIMEOUT_SECONDS)) as connection:
                data = None if body is None else json.dumps(body)
                connection.request("POST" if data else "GET", route, data, headers)
                response = connection.getresponse()
                answer = json.loads(response.read())
        except (OSError, HTTPException, ValueError) as error:
            raise GgufkitError(f"{SERVER} gave no answer to {route}: {error}") from error
        if response.status != HTTPStatus.OK:
            raise RefusedError(failure_cause(str(answer.get("error", {}).get("message", response.status))))
        return answer


@contextmanager
def serving(program: str, model: Path, threads: int, *more: str) -> Iterator[Server]:
    """Raises GgufkitError, with the server's own message, if it does not start."""
    with socket.create_server((_HOST, 0)) as free:
        server = Server(free.getsockname()[1], secrets.token_hex(16))
    # The user's LLAMA_ARG_ variables could name another template or model, or open the server to others.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("LLAMA_ARG_")}
    options = ["--host", _HOST, "--port", server.port, "-c", _CONTEXT, "-t", threads, "-np", 1]
    command = [program, "-m", str(model.absolute()), *map(str, options), "--jinja", "--no-warmup", *more]
    environment["LLAMA_API_KEY"] = server.key
    for _ in range(_ATTEMPTS):
        with TemporaryFile() as log, _start(command, environment, log) as process:
            try:
                if _comes_up(server, process):
                    yield server
                    return
            finally:
                process.kill()
            log.seek(0)
            printed = log.read().decode(errors="replace")
        if process.returncode < 0 or ERROR_LINE.search(printed):
            break
    raise GgufkitError(f"{SERVER} does not start (status {process.returncode}): {failure_cause(printed)}")


def _start(command: list[str], environment: Mapping[str, str], log: IO[bytes]) -> subprocess.Popen[bytes]:
    try:
        return subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=environment)
    except OSError as error:
        raise GgufkitError(f"{SERVER} does not start: {error}") from error


def _comes_up(server: Server, process: subprocess.Popen[bytes]) -> bool:
    deadline, pause = time.monotonic() + TIMEOUT_SECONDS, 0.02
    while process.poll() is None:
        with suppress(GgufkitError):
            server.ask("/health")
            return True
        if time.monotonic() > deadline:
            raise GgufkitError(f"{SERVER} did not start in {TIMEOUT_SECONDS // 60} minutes")
        time.sleep(pause := min(1.2 * pause, 1.0))
    return False
