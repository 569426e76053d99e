import os

import pytest
from hypothesis import settings

from fixtures.llama_cpp import LlamaCpp

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def unavailable(reason):
    """A user's machine may lack llama.cpp or a network. CI may not."""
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
def download():
    """Fetches the named files of a Hub repository, and gives their folder."""
    from huggingface_hub import snapshot_download

    def fetch(repository, *patterns):
        try:
            return snapshot_download(repository, allow_patterns=list(patterns))
        except Exception as error:
            unavailable(f"{repository} could not be downloaded: {error}")

    return fetch
