import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants, scan_cache_dir
from safetensors.torch import load_file

import ggufkit
from fixtures.adapters import save_adapter
from fixtures.checkpoints import edit_config, save_checkpoint
from fixtures.comparison import NARROW
from fixtures.opened import open_weights, refusal, saved_weights
from fixtures.tokenizers import write_json
from ggufkit.format.reader import read_model
from ggufkit.runtime.progress import Progress, Reporter
from ggufkit.sources.checkpoint import read_checkpoint
from ggufkit.sources.hub.client import download
from ggufkit.sources.location import locate

ID = "someone/Tiny-1M"
UNNEEDED = dict.fromkeys(
    [
        "pytorch_model.bin",
        "consolidated.safetensors",
        "training_args.bin",
        "original/config.json",
        "onnx/model.safetensors",
        "checkpoint-5/adapter_config.json",
        "modeling_tiny.py",
    ],
    b"never read",
)


def test_only_what_is_needed_is_downloaded_and_only_once(gguf, hub, tiny_llama):
    hub.publish(ID, tiny_llama, UNNEEDED | {"README.md": b"---\nlicense: mit\n---\n"})
    gguf("convert", ID, "--vocab-only")
    assert "model.safetensors" not in hub.downloads(ID)
    gguf("convert", ID)
    assert hub.downloads(ID) == sorted(["README.md", *(path.name for path in tiny_llama.iterdir())])
    metadata = read_model(Path("Tiny-1M-BF16.gguf")).metadata
    assert metadata["general.source.repo_url"].data == f"https://huggingface.co/{ID}"
    assert metadata["general.license"].data == "mit"


def test_a_pickle_is_downloaded_where_there_is_nothing_else(hub, bare, state):
    torch.save(state, bare / "pytorch_model.bin")
    hub.publish(ID, bare, {"optimizer.pt": b"never read"})
    assert open_weights(ID).equals(state)
    assert "optimizer.pt" not in hub.downloads(ID)


@pytest.mark.parametrize(
    ("form", "found"),
    [
        ("single", "tensors and settings fit the family qwen3"),
        ("shards", "tensor names and settings fit the family qwen3"),
        ("pickle", "compared only once downloaded"),
    ],
)
def test_a_family_is_found_for_an_unknown_class_without_its_weights(form, found, gguf, hub, tmp_path):
    size, kind = "100KB" if form == "shards" else "1GB", "llama" if form == "pickle" else "qwen3"
    folder = save_checkpoint(tmp_path / "model", kind, shard_size=size, **NARROW)
    edit_config(folder, architectures=["NovelForCausalLM"], model_type="novel")
    if form == "pickle":
        torch.save(load_file(path := folder / "model.safetensors"), folder / "pytorch_model.bin")
        path.unlink()
    hub.publish(ID, folder)
    assert gguf("convert", ID, status=1).failed_with(found, f"--family {kind}")
    assert all(name.endswith(".json") for name in hub.downloads(ID))
    assert sum(stop - start for _, start, stop in hub.ranges) < 5000


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"architectures": ["NovelForCausalLM"]}, "not supported"),
        ({"quantization_config": {"quant_method": "awq"}}, "AWQ"),
    ],
)
def test_a_refusal_comes_before_the_weights_are_downloaded(gguf, hub, own_llama, fields, cause):
    edit_config(own_llama, **fields)
    hub.publish(ID, own_llama)
    assert gguf("convert", ID, status=1).failed_with(cause)
    assert hub.downloads(ID) == ["config.json", "generation_config.json"]


def test_missing_shards_are_found_before_any_is_downloaded(hub, bare):
    write_json(
        bare / "model.safetensors.index.json", {"weight_map": {"a": "1.safetensors", "b": "2.safetensors"}}
    )
    hub.publish(ID, bare, {"1.safetensors": b"never read"})
    assert "2.safetensors" in refusal(ID)
    assert "1.safetensors" not in hub.downloads(ID)


def test_revisions(gguf, hub, tiny_llama, own_llama):
    commit = hub.publish(ID, tiny_llama, revision="v1")
    edit_config(own_llama, max_position_embeddings=77)
    hub.publish(ID, own_llama)
    for revision, context in ((None, 77), ("v1", 1024), (commit, 1024)):
        path = ggufkit.convert_model(ID, "out.gguf", revision=revision, force=True).path
        assert read_model(path).metadata["llama.context_length"].data == context
    assert gguf("convert", ID, "--revision", "v2", status=1).failed_with("no revision named v2")


@pytest.mark.parametrize(
    ("access", "without", "wrong"),
    [
        ("gated", "gated, and you are not logged in", "gated, and your token"),
        ("private", "hf auth login", "check that your token"),
    ],
)
def test_the_users_token_opens_what_is_closed(gguf, hub, tiny_llama, monkeypatch, access, without, wrong):
    hub.publish(ID, tiny_llama, access=access)
    assert gguf("convert", ID, status=1).failed_with(without)
    monkeypatch.setenv("HF_TOKEN", "hf_other")
    assert gguf("convert", ID, status=1).failed_with(wrong)
    monkeypatch.setenv("HF_TOKEN", hub.TOKEN)
    gguf("convert", ID)


def test_a_missing_repository(gguf, hub):
    assert gguf("convert", ID, status=1).failed_with("neither a file or folder here nor a model", "spelling")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "cause"), [("offline", "HF_HUB_OFFLINE"), ("down", "503"), ("gone", "refused")]
)
def test_the_cache_is_used_when_the_hub_fails(gguf, hub, tiny_llama, monkeypatch, fault, cause):
    hub.publish(ID, tiny_llama)
    hub.publish("someone/partial", tiny_llama)
    gguf("convert", ID, "-o", "online.gguf")
    gguf("convert", "someone/partial", "--vocab-only")
    if fault == "offline":
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    elif fault == "down":
        hub.outage = 503
    else:
        hub.close()
    assert "cached copy" in gguf("convert", ID, "-o", "cached.gguf").err
    assert Path("cached.gguf").read_bytes() == Path("online.gguf").read_bytes()
    assert gguf("convert", "someone/partial", status=1).failed_with("no weights", "Only the cache")
    assert gguf("convert", "someone/other", status=1).failed_with("could not be downloaded", cause)


def test_a_file_that_the_cache_lacks_is_not_passed_over_in_silence(gguf, hub, tiny_llama):
    hub.publish(ID, tiny_llama, {"chat_template.jinja": b"{{ messages }}"})
    gguf("convert", ID)
    (locate(ID, Reporter()).folder / "chat_template.jinja").unlink()
    assert not scan_cache_dir(constants.HF_HUB_CACHE).warnings  # our listing does not disturb `hf cache`
    hub.outage = 503
    assert "not cached: chat_template.jinja" in gguf("convert", ID, "--force").err


def test_a_hub_that_fails_after_the_listing_leaves_no_file_out(hub, tiny_llama):
    hub.publish(ID, tiny_llama)
    download(ID, ["config.json"], None, Reporter())
    hub.outage = 503
    with pytest.raises(ggufkit.GgufkitError, match=r"tokenizer\.json|503"):
        download(ID, ["config.json", "tokenizer.json"], None, Reporter())


def test_a_wait_for_the_rate_limit_is_announced(gguf, hub, tiny_llama, tiny_gguf):
    hub.publish(ID, tiny_llama, {"T-F32.gguf": tiny_gguf.read_bytes()})
    hub.limited = {"model.safetensors", "T-F32.gguf"}
    for done in (gguf("convert", ID), gguf("inspect", f"{ID}:F32")):
        assert done.err.count("the next one waits 1 s. For a higher limit, log in") == 1


def test_a_gguf_file_by_its_type(gguf, hub, tiny_gguf):
    names = ["T-Q4_K_S.gguf", "T-UD-Q4_K_M.gguf", "mmproj-Q4_K_M.gguf", "a-Q2_K.gguf", "b-Q2_K.gguf"]
    shards = [f"Q8_0/T-Q8_0-0000{n}-of-00002.gguf" for n in (1, 2)]
    others = {name: name.encode() for name in names + shards}
    hub.publish(ID, extra=others | {"T.q4_k_m.gguf": tiny_gguf.read_bytes()})
    assert gguf("inspect", f"{ID}:Q4_K_M", "--json").json["tensors"]
    assert gguf("inspect", f"{ID}:Q6_K", status=1).failed_with("matches no GGUF file", "Q4_K_S")
    assert gguf("inspect", f"{ID}:Q2_K", status=1).failed_with("a-Q2_K.gguf, b-Q2_K.gguf")
    assert gguf("convert", ID, status=1).failed_with(f"{ID}:Q4_K_M")
    gguf("tokenize", f"{ID}:Q4_K_M", "text")
    assert hub.downloads(ID) == ["T.q4_k_m.gguf"]
    assert locate(f"{ID}:q8_0", Reporter()).as_posix().endswith(shards[0])
    assert hub.downloads(ID) == [*shards, "T.q4_k_m.gguf"]
    hub.outage = 503
    assert gguf("inspect", f"{ID}:Q4_K_M", "--json").json["tensors"]


def test_progress_rises_and_ends_once(hub):
    shards = {f"T-F16-0000{n}-of-00002.gguf": bytes([n]) * (24 << 20) for n in (1, 2)}
    hub.publish(ID, extra=shards)
    events = []
    locate(f"{ID}:F16", Reporter(events.append))
    assert events[-1] == Progress(f"Downloading {ID}", 48 << 20, 48 << 20)
    assert events[:-1] and all(event.done < event.total for event in events[:-1])
    assert [event.done for event in events] == sorted(event.done for event in events)


@pytest.mark.slow
def test_the_library_prints_nothing_and_loads_no_torch_for_an_adapter(hub, tiny_llama, tmp_path):
    save_adapter(tmp_path / "adapter", tiny_llama)
    edit_config(tmp_path / "adapter", file="adapter_config.json", base_model_name_or_path=ID)
    hub.publish(ID, tiny_llama, {"README.md": b"# Tiny"})
    hub.publish("someone/adapter", tmp_path / "adapter")
    script = (
        "import ggufkit, sys; ggufkit.convert_model('someone/adapter'); assert 'torch' not in sys.modules"
    )
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, b"", b"")
    assert list(tmp_path.glob("adapter-*.gguf"))


@pytest.mark.slow
@pytest.mark.parametrize("named_by", ["id", "ownerless id", "--base", "cache folder"])
def test_an_adapters_base_is_taken_at_its_revision(hub, tiny_llama, tmp_path, named_by):
    base_id = "tiny" if named_by == "ownerless id" else ID
    adapter = tmp_path / "adapter"
    save_adapter(adapter, tiny_llama)
    local = open_weights(adapter)
    commit = hub.publish(base_id, tiny_llama, revision="v1")
    hub.publish(base_id, tiny_llama, {"model.safetensors": b"a later one"})
    fields = {"base_model_name_or_path": base_id, "revision": "v1"}
    if named_by == "cache folder":
        fields = {"base_model_name_or_path": f"/elsewhere/hub/models--someone--Tiny-1M/snapshots/{commit}"}
    edit_config(adapter, file="adapter_config.json", **fields)
    hub.publish("someone/adapter", adapter)
    opened = open_weights("someone/adapter", base=ID if named_by == "--base" else None)
    assert opened.equals({name: local.values(name) for name in local.tensors})


def test_reference_folders_hold_the_weights(hub, tiny_llama, tmp_path, state):
    save_adapter(tmp_path / "adapter", tiny_llama)
    hub.publish(ID, tiny_llama)
    hub.publish("someone/adapter", tmp_path / "adapter")
    shutil.rmtree(tmp_path / "adapter")
    base, adapter = read_checkpoint(locate("someone/adapter", Reporter()), ID).reference_folders()
    assert saved_weights(base).keys() == state.keys()
    assert (adapter / "adapter_model.safetensors").exists()
    assert read_checkpoint(locate(ID, Reporter())).reference_folders() == (base, None)


@pytest.mark.parametrize(
    "answers",
    [[429], [500, 502, 503], [None, 429], [None, None, 504]],
    ids=["429", "5xx", "second request", "third request"],
)
def test_a_transient_error_is_retried_and_no_stale_copy_is_used(hub, answers):
    hub.publish(ID, extra={"config.json": b"old"})
    locate(ID, Reporter())
    hub.publish(ID, extra={"config.json": b"new"})
    hub.answers, events = list(answers), []
    assert (locate(ID, Reporter(events.append)).folder / "config.json").read_bytes() == b"new"
    assert not hub.answers and not any("cached" in event.text for event in events)


@pytest.mark.parametrize(
    ("address", "expected"),
    [
        (f"https://huggingface.co/{ID}", "main"),
        (f"hf.co/{ID}/", "main"),
        (f"http://www.HuggingFace.co/{ID}?library=transformers#usage", "main"),
        (Path(f"https://huggingface.co/{ID}/tree/v1"), "v1"),
        (f"https://hf.co/{ID}/tree/refs%2Fpr%2F1", "refs/pr/1"),
        (f"https://huggingface.co/{ID}/blob/v1/config.json", "v1"),
        (f"hf://{ID}@refs/pr/1", "refs/pr/1"),
        (f"hf://models/{ID}", "main"),
        ("https://huggingface.co/tiny/tree/main", "no owner"),
        (f"hf.co/{ID}:q4_k_m", "T-Q4_K_M.gguf"),
        (f"hf.co/{ID}:latest", "T-Q4_K_M.gguf"),
        (f"{ID}:T-Q4_K_M.gguf", "T-Q4_K_M.gguf"),
        (f"https://huggingface.co/{ID}/resolve/main/a%20b.gguf?download=true", "a b.gguf"),
        (f"https://huggingface.co/{ID}/blob/main/Q8/T-00002-of-00002.gguf", "Q8/T-00001-of-00002.gguf"),
        (f"https://huggingface.co/{ID}/tree/main/Q8", "Q8/T-00001-of-00002.gguf"),
        (f"hf://{ID}/T-Q4_K_M.gguf", "T-Q4_K_M.gguf"),
    ],
)
def test_an_address_names_what_its_page_shows(hub, address, expected):
    names = ["T-Q4_K_M.gguf", "a b.gguf", "Q8/T-00001-of-00002.gguf", "Q8/T-00002-of-00002.gguf"]
    hub.publish("tiny", extra={"config.json": b"no owner"})
    for revision in ("main", "v1", "refs/pr/1"):
        files = {name: name.encode() for name in names} | {"config.json": revision.encode()}
        hub.publish(ID, extra=files, revision=revision)
    found = locate(address, Reporter())
    assert (found if isinstance(found, Path) else found.folder / "config.json").read_text() == expected


def test_addresses_on_the_command_line(gguf, hub, tiny_llama, tmp_path):
    hub.publish(ID, tiny_llama, {"checkpoint-5/config.json": b"{}"})
    page = f"https://huggingface.co/{ID}"
    gguf("convert", page)
    assert read_model(Path("Tiny-1M-BF16.gguf")).metadata["general.source.repo_url"].data == page
    save_adapter(tmp_path / "adapter", tiny_llama)
    assert f"merged into {ID}" in gguf("convert", "adapter", "--base", page).err
    assert gguf("convert", f"{page}/tree/main", "--revision", "v1", status=2).failed_with("main", "v1")
    assert gguf("convert", f"{page}/blob/main/gone.gguf", status=1).failed_with(
        "no file or folder named gone.gguf"
    )
    assert gguf("convert", f"{page}/tree/main/checkpoint-5", status=1).failed_with(
        "--include 'checkpoint-5/*'"
    )
    assert gguf("convert", "hf.co/datasets/someone", status=1).failed_with("not the address of a model")
    assert gguf("convert", "https://example.org/a/b", status=1).failed_with(
        "not an address on the Hugging Face Hub"
    )


SIDECARS = [
    f"{kind}-T-Q4_K_M" for kind in ("mtp", "mmproj", "imatrix", "eagle3", "dflash", "dspark", "draft")
]


@pytest.mark.parametrize(
    ("stems", "tag", "expected"),
    [
        (
            [*SIDECARS, "MTP/T-Q4_K_M", "T-DFlash-Q4_K_M", "T-imatrix-Q4_K_M", "T-Q4_K_M"],
            "Q4_K_M",
            "T-Q4_K_M",
        ),
        ([*SIDECARS, "T-UD-Q4_K_M"], "Q4_K_M", "T-UD-Q4_K_M"),
        (["T-MTP-Q4_K_M", "mtp-T-MTP-Q4_K_M"], "Q4_K_M", "T-MTP-Q4_K_M"),
        (["T-imatrix-Q4_K_M", "mmproj-Q4_K_M", "imatrix"], "Q4_K_M", "T-imatrix-Q4_K_M"),
        (["T-Q4_K_M-imat", "T-Q4_K_M_XL"], "Q4_K_M", "T-Q4_K_M-imat"),
        ([*SIDECARS, "T-Q4_K_M"], "mtp-T-Q4_K_M", "mtp-T-Q4_K_M"),
        (["imatrix", "T-Q4_K_M"], "imatrix", "imatrix"),
        (["mtp-T-Q8_0", "T-Q4_K_M"], "Q8_0", None),
    ],
)
def test_a_tag_names_the_main_model(hub, stems, tag, expected):
    hub.publish(ID, extra={f"{stem}.gguf": stem.encode() for stem in stems})
    if expected:
        assert locate(f"{ID}:{tag}", Reporter()).read_text() == expected
    else:
        assert "It has Q4_K_M." in refusal(f"{ID}:{tag}")
