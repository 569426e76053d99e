"""A card's `-hf` and `hf download` lines, as llama.cpp and huggingface_hub run them against a mock Hub."""

import os
import shlex
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from fixtures.hub import MockHub
from ggufkit.publish.hub_commands import Repository
from ggufkit.publish.launch import Launch

SHARDS = ["M-Q8_0-00001-of-00002.gguf", "M-Q8_0-00002-of-00002.gguf"]
PROJECTOR, DRAFT = "mmproj-M-F16.gguf", "mtp-M-Q2_K.gguf"
# In the Hub's order. Each has its type, and the tag that Ollama is given.
MODELS = {
    "M-1.5GB-Q4_K_M.gguf": ("Q4_K_M", "M-1.5GB-Q4_K_M.gguf"),
    "M-BF16.gguf": ("BF16", "BF16"),
    "M-F16.gguf": ("F16", "M-F16.gguf"),
    "M-Q2_K.gguf": ("Q2_K", "M-Q2_K.gguf"),
    "M-Q2_K_S.gguf": ("Q2_K_S", "Q2_K_S"),
    "M-Q4_K_M.gguf": ("Q4_K_M", "M-Q4_K_M.gguf"),
    SHARDS[0]: ("Q8_0", None),
    "M-imatrix-Q5_0.gguf": ("Q5_0", "Q5_0"),
    f"{'M' * 80}.gguf": ("Q4_0", None),
    "mine.gguf": ("Q6_K", "mine.gguf"),
}
ODD = "-m[1] *é#.gguf"
REPOSITORY = Repository("owner/M-GGUF", [*MODELS, ODD, PROJECTOR, DRAFT])


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Its files hold no model, so llama-server ends once it has fetched them."""
    with closing(MockHub()) as server:
        names = sorted([*REPOSITORY.files, SHARDS[1], "-m1 xé#.gguf"])
        server.publish(REPOSITORY.name, extra={name: name.encode() for name in names})
        for name in ("MODEL_ENDPOINT", "HF_ENDPOINT"):
            monkeypatch.setenv(name, server.endpoint)
        for name in ("LLAMA_CACHE", "HF_HOME", "HF_HUB_CACHE"):
            monkeypatch.setenv(name, str(tmp_path / "cache"))
        for part in ("XET", "TELEMETRY", "UPDATE_CHECK"):
            monkeypatch.setenv(f"HF_HUB_DISABLE_{part}", "1")
        monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
        yield server


def fetched_by(line, llama, hub):
    llama.run(*shlex.split(line), "--port", 0, check=False)
    return set(hub.downloads(REPOSITORY.name))


@pytest.mark.parametrize("file", MODELS)
def test_llama_server_fetches_the_file_that_is_meant(llama, hub, file):
    [line] = REPOSITORY.servers(file, MODELS[file][0], Launch(file))
    assert fetched_by(line, llama, hub) == {*(SHARDS if file in SHARDS else [file]), PROJECTOR}
    assert ("--hf-file" not in line) == (MODELS[file][0] in ("BF16", "Q2_K", "Q2_K_S", "Q8_0"))


def test_the_drafts_line_fetches_a_draft(llama, hub):
    plain, drafting = REPOSITORY.servers("M-Q2_K.gguf", "Q2_K", Launch("", projector=PROJECTOR, draft=DRAFT))
    assert DRAFT not in fetched_by(plain, llama, hub) and DRAFT in fetched_by(drafting, llama, hub)


def test_ollama_gets_a_types_tag_only_where_one_file_has_it():
    for file, (file_type, tag) in MODELS.items():
        assert REPOSITORY.ollama_name(file, file_type) == (tag and f"hf.co/owner/M-GGUF:{tag}")


def test_a_name_that_no_address_holds_gets_only_a_download_line():
    assert not REPOSITORY.servers(ODD, "Q8_0", Launch(ODD)) and not REPOSITORY.ollama_name(ODD, "Q8_0")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("names", "more"), [(["M-Q2_K.gguf", PROJECTOR, DRAFT], []), ([SHARDS[0], ODD, PROJECTOR], SHARDS[1:])]
)
def test_hf_downloads_exactly_the_files(hub, tmp_path, names, more):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    line = REPOSITORY.download(names)
    subprocess.run(line, shell=True, check=True, cwd=tmp_path, env=os.environ | {"PATH": path})
    assert {file.name for file in tmp_path.glob("*.gguf")} == {*names, *more}
