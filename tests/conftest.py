import gc
import json
import os
import shutil
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import pytest
import typer
from hypothesis import settings

import ggufkit
from fixtures.llama_cpp import LlamaCpp
from fixtures.ollama import Ollama
from ggufkit.cli import run
from ggufkit.corpus.shipped import calibration_text
from ggufkit.storage.disks import disk_folder

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_configure():
    # On a memory file system, working data would not wait beside the tests' outputs.
    tempfile.tempdir = str(disk_folder())
    gc.set_threshold(50_000)  # with torch and transformers imported, a full collection is slow


def unavailable(reason):
    """A user's machine may lack llama.cpp, Ollama or a network. CI may not."""
    if os.environ.get("CI"):
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)


@pytest.fixture(scope="session")
def llama():
    try:
        return LlamaCpp.find()
    except LookupError as error:
        unavailable(str(error))


@pytest.fixture(scope="session")
def ollama(tmp_path_factory):
    try:
        found = Ollama.find(tmp_path_factory.mktemp("ollama"))
    except LookupError as error:
        unavailable(str(error))
    with found.serving():
        yield found


@pytest.fixture(scope="session")
def download():
    """Fetches the named files of a Hub repository, and gives their folder."""
    from huggingface_hub import snapshot_download

    def fetch(repository, *patterns):
        try:
            return snapshot_download(repository, allow_patterns=list(patterns))
        except Exception as error:
            unavailable(f"{repository} could not be downloaded: {error}")

    return fetch


@pytest.fixture
def small_samples(monkeypatch):
    """Choosing types encodes a sample of each tensor in every type, which is usually all of a tiny one."""
    monkeypatch.setattr("ggufkit.quantize.plan.costs._SAMPLE_WEIGHTS", 1 << 13)


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    def failed_with(self, *phrases):
        """One error that names the cause, and nothing on stdout."""
        assert self.status != 0 and self.out == "", self.err
        assert self.err.lower().count("error:") == 1, self.err
        assert all(phrase in self.err for phrase in phrases), self.err
        return True


# Typer builds its parser anew for each command line, which takes longer than many commands do.
_get_command = cache(typer.main.get_command)


@pytest.fixture
def gguf(capsys, tmp_path, monkeypatch):
    """Runs the command line in this process, in an empty folder.

    A traceback fails the test, and so does any exit status but `status`.
    """
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(typer.main, "get_command", _get_command)

    def command(*arguments, status=0):
        capsys.readouterr()
        outcome = Outcome(run(list(map(str, arguments))), *capsys.readouterr())
        assert outcome.status == status, outcome.err + outcome.out
        return outcome

    return command


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    """A checkpoint that tests must not change. `own_llama` is a copy that they may."""
    from fixtures.checkpoints import save_checkpoint

    return save_checkpoint(tmp_path_factory.mktemp("checkpoint") / "Tiny-1M", dtype="bfloat16")


@pytest.fixture
def own_llama(tiny_llama, tmp_path):
    return Path(shutil.copytree(tiny_llama, tmp_path / "own" / tiny_llama.name))


@pytest.fixture(scope="session")
def tiny_gguf(tiny_llama, tmp_path_factory):
    """That checkpoint in F32, where llama.cpp does not round activations."""
    return ggufkit.convert_model(tiny_llama, tmp_path_factory.mktemp("converted"), outtype="f32").path


@pytest.fixture(scope="session")
def converted_case(tmp_path_factory):
    """Gives a case of `fixtures.families` and its F32 file, which tests must not change."""
    from fixtures.families import all_cases

    cases, shared = all_cases(), tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        shared = shared.parent

    def get(name):
        if not (folder := shared / f"converted-{name}").exists():
            own = tmp_path_factory.mktemp("converting")
            ggufkit.convert_model(cases[name](own / "checkpoint"), own / "f32.gguf", outtype="f32")
            with suppress(OSError):  # another worker was first
                own.rename(folder)
        return folder / "checkpoint", folder / "f32.gguf"

    return get


@pytest.fixture(scope="session")
def text_file(tmp_path_factory):
    """A few chunks of varied text."""
    path = tmp_path_factory.mktemp("text") / "text.txt"
    path.write_bytes(calibration_text()[:3600].encode() + b"\n")
    return path


@pytest.fixture(scope="session")
def tiny_smolvlm(tmp_path_factory):
    """A checkpoint with a vision tower, its text model in F32, and its projector."""
    from fixtures.projectors.idefics3 import save_smolvlm

    folder = tmp_path_factory.mktemp("smolvlm")
    checkpoint = save_smolvlm(folder / "Seer-2M")
    file = ggufkit.convert_model(checkpoint, folder, outtype="f32")
    return checkpoint, file.path, file.other_files[0].path
