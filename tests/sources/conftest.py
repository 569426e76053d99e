import time
from types import SimpleNamespace

import huggingface_hub.utils._http
import pytest
from huggingface_hub import constants

import ggufkit.sources.hub.client
from fixtures.hub import MockHub
from fixtures.opened import saved_weights
from ggufkit.sources.hub.session import Session


@pytest.fixture
def state(tiny_llama):
    return saved_weights(tiny_llama)


@pytest.fixture
def bare(own_llama):
    """The tiny checkpoint without its weights, for a test to save `state` into."""
    (own_llama / "model.safetensors").unlink()
    return own_llama


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The only Hub that this test and its child processes see, with an empty cache and no token."""
    server, home = MockHub(), tmp_path / "hf-home"
    settings = {"HF_HUB_CACHE": str(home / "hub"), "HF_TOKEN_PATH": str(home / "token")}
    for name, value in (settings | {"HF_ENDPOINT": server.endpoint, "HF_HOME": str(home)}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    for name in ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"):
        monkeypatch.delenv(name, raising=False)
    # The library has read its environment already.
    settings |= {
        "ENDPOINT": server.endpoint,
        "HUGGINGFACE_CO_URL_TEMPLATE": server.endpoint + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_OFFLINE": False,
    }
    for name, value in settings.items():
        monkeypatch.setattr(constants, name, value)
    # Retries wait no real time.
    for module in (ggufkit.sources.hub.client, huggingface_hub.utils._http):
        monkeypatch.setattr(module, "time", SimpleNamespace(**vars(time) | {"sleep": lambda seconds: None}))
    server.waits, wait = [], Session.wait
    monkeypatch.setattr(Session, "wait", lambda self, seconds: (server.waits.append(seconds), wait(self, 0)))
    yield server
    server.close()
