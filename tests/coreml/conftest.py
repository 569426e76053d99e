import gc
import shutil
from pathlib import Path

import pytest

import ggufkit


@pytest.fixture(autouse=True)
def small_heap():
    """Saving a package collects garbage several times, which would walk all that the tests have imported."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture(scope="session")
def exported(tiny_llama, tmp_path_factory):
    """A folder of two chunks, which tests must not change. `folder` is a copy that they may."""
    options = {"context": 32, "batch": 8, "max_chunk_size": "700k"}
    result = ggufkit.export_coreml(tiny_llama, tmp_path_factory.mktemp("coreml"), **options)
    assert len(result.packages) == 4
    return result.path


@pytest.fixture
def folder(exported, tmp_path):
    return Path(shutil.copytree(exported, tmp_path / "folder"))
