"""Checks by the user's own llama.cpp: a real load, tokenization, a few generated tokens, and chats."""

import json
import os
import re
import shutil
import subprocess
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from pathlib import Path

from ggufkit.format.model import Model
from ggufkit.runtime.checks import Check, Finding, NotRunError, run_check
from ggufkit.runtime.errors import GgufkitError
from ggufkit.verify.chat import chat_checks, chats_not_run
from ggufkit.verify.chat_reference import ChatReference
from ggufkit.verify.draft import drafts_in_server
from ggufkit.verify.media import takes_media
from ggufkit.verify.reranking import reranks
from ggufkit.verify.server import ERROR_LINE, SERVER, TIMEOUT_SECONDS, failure_cause
from ggufkit.verify.structure import NO_TENSORS
from ggufkit.vocab.chat.samples import shared_length
from ggufkit.vocab.checks.metadata import generates
from ggufkit.vocab.checks.probes import PROBES
from ggufkit.vocab.llama_cpp.tokenizer import Tokenizer
from ggufkit.vocab.llama_cpp.vocab import LlamaVocab

_TOKENIZE, _COMPLETE, _EMBED, _BENCH = "llama-tokenize", "llama-completion", "llama-embedding", "llama-bench"
_PROMPT = "The capital of France is"
_GENERATED_TOKENS = 8
# Most of llama.cpp's programs print from a log thread, and exit without waiting for it. So on a busy machine
# the end of their output is often lost, be it an error or an embedding.
_EMBEDDING_ATTEMPTS = 20
_LOAD_ERROR = re.compile(r"^\w+: (error|failed).*", re.M)


class LlamaPrograms:
    """The programs in `folder` (or its bin or build/bin), or else on the PATH."""

    def __init__(self, folder: Path | None) -> None:
        self._places = folder and os.pathsep.join(str(folder / part) for part in ("", "bin", "build/bin"))
        self._absence = f"not in {folder}" if folder else "not on the PATH; give its folder with --llama-cpp"
        names = (_TOKENIZE, _COMPLETE, _EMBED, SERVER)
        if folder and not any(shutil.which(name, path=self._places) for name in names):
            raise GgufkitError(f"{folder} holds none of llama.cpp's programs ({', '.join(names)}).")

    def checks(self, path: Path, model: Model, threads: int) -> list[Check]:
        return [
            run_check("llama.cpp tokenizes", lambda: self._tokenizes(path, model)),
            run_check("llama.cpp loads and runs", lambda: self.runs(path, model, threads)),
        ]

    def chat_checks(
        self, path: Path, model: Model, reference: Callable[[], ChatReference | None], threads: int
    ) -> list[Check]:
        """`reference` is slow, and gives None for a model that has no chat template."""
        try:
            program = self._find(SERVER)
            if not model.tensors:
                return chats_not_run(NO_TENSORS)
            if not generates(model.metadata) or not (expected := reference()):
                return chats_not_run("it is not a chat model")
            return chat_checks(program, path, LlamaVocab(model.metadata), expected, threads)
        except GgufkitError as error:
            return chats_not_run(error.message)

    def drafts(self, draft: Path, text: Path, threads: int) -> Finding:
        return drafts_in_server(self._find(SERVER), draft, text, threads)

    def takes_media(self, path: Path, projector: Path, modalities: Collection[str], threads: int) -> Finding:
        return takes_media(self._find(SERVER), path, projector, modalities, threads)

    def _tokenizes(self, path: Path, model: Model) -> Finding:
        program = self._find(_TOKENIZE)

        def tokenize(text: str) -> list[int]:
            printed = self._output(program, path, ["--stdin", "--ids", "--no-bos", "--no-escape"], text)
            return [int(number) for number in re.findall(r"\d+", printed.strip().rpartition("\n")[2])]

        try:
            tokenizer = Tokenizer(model.metadata)
        except GgufkitError as error:
            tokenize(_PROMPT)
            cause = f"there is nothing to compare with: {error.message}"
            return "not run", f"it loads the vocabulary, but {cause}"
        # One process for all probes, because each process loads the vocabulary again.
        text = "\n".join(probe for probe in PROBES if _can_encode(tokenizer, probe) and "\r" not in probe)
        ours, theirs = tokenizer.encode(text, add_special=False, parse_special=True), tokenize(text)
        if ours == theirs:
            return "passed", f"all {len(ours):,} tokens of the probes equal ggufkit's reading of the file"
        at = shared_length(ours, theirs)
        near = "".join(map(tokenizer.text, ours[at : at + 6]))
        return "failed", f"at {near!r} it reads {theirs[at : at + 6]}, and ggufkit {ours[at : at + 6]}"

    def runs(self, path: Path, model: Model, threads: int, adapter: Path | None = None) -> Finding:
        # The option is a list, in which quotes keep a name with a comma whole.
        lora = ["--lora", '"{}"'.format(str(adapter.absolute()).replace('"', '""'))] if adapter else []
        if model.purpose == "reranker" and model.tensors:
            return reranks(self._find(SERVER), path, model, threads, *lora)
        program = self._find(_EMBED if model.purpose == "embedding" else _COMPLETE)
        if not model.tensors:
            return "not run", NO_TENSORS
        options = ["-p", _PROMPT, "-c", "256", "-t", str(threads), *lora]
        if model.purpose != "embedding":
            options += ["-n", str(_GENERATED_TOKENS), "--temp", "0", "-no-cnv"]
            return "passed", f"{_COMPLETE} wrote {self._output(program, path, options).strip()!r}"
        for _ in range(_EMBEDDING_ATTEMPTS):
            printed = self._output(program, path, [*options, "--embd-output-format", "array"])
            if "]]" in printed:
                break
        try:
            return "passed", f"{_EMBED} gave {len(json.loads(printed)[0]):,} finite values"
        except (ValueError, LookupError):
            return "failed", f"{_EMBED} gave no finite embedding: {printed.strip()[:60]!r}"

    def _find(self, name: str) -> str:
        if not (program := shutil.which(name, path=self._places)):
            raise NotRunError(f"{name} is {self._absence}")
        return program

    def _output(self, program: str, path: Path, options: Sequence[str], text: str = "") -> str:
        status, printed, log = _run(program, path, options, text)
        if status > 0 and not ERROR_LINE.search(log):
            log += self._load_error(path)
        if status:
            raise GgufkitError(f"{Path(program).stem} ended with status {status}: {failure_cause(log)}")
        return printed

    def _load_error(self, path: Path) -> str:
        """Why the file does not load, if it does not. llama-bench has no log thread, so it loses nothing."""
        with suppress(GgufkitError):
            one_token = ["-v", "-p", "0", "-n", "1", "-r", "1", "-ngl", "0"]
            status, _, log = _run(self._find(_BENCH), path, one_token)
            if status and (line := _LOAD_ERROR.search(log)):
                return f"\n{line[0]}"
        return ""


def _run(program: str, path: Path, options: Sequence[str], text: str = "") -> tuple[int, str, str]:
    """The exit status, stdout and stderr."""
    command = [program, "-m", str(path.absolute()), *options]
    try:
        done = subprocess.run(command, input=text.encode(), capture_output=True, timeout=TIMEOUT_SECONDS)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise GgufkitError(f"{Path(program).stem} did not finish: {error}") from error
    return done.returncode, done.stdout.decode(errors="replace"), done.stderr.decode(errors="replace")


def _can_encode(tokenizer: Tokenizer, text: str) -> bool:
    """llama.cpp aborts where byte tokens are missing, which the vocabulary checks already report."""
    try:
        tokenizer.encode(text, add_special=False)
    except GgufkitError:
        return False
    return True
