"""--stream and dry runs, against a Hub that misbehaves. A downloaded copy's file is the reference."""

import itertools
import json
import shutil
import signal
import struct
import threading
import time
from pathlib import Path

import pytest
from huggingface_hub import constants
from safetensors.torch import save_file

import ggufkit
from fixtures.adapters import save_adapter
from fixtures.checkpoints import edit_config, save_checkpoint
from fixtures.hub import DROPPED
from ggufkit.cli.ranks import _Stopped
from ggufkit.sources.hub import client
from ggufkit.sources.hub.session import Session

ID, WEIGHTS = "someone/Tiny-1M", "model.safetensors"
REAL_WAIT = Session.wait


@pytest.fixture(scope="module")
def sharded(tmp_path_factory):
    return save_checkpoint(tmp_path_factory.mktemp("sharded") / "Tiny", dtype="bfloat16", shard_size="1MB")


def cached_weights():
    return [p for p in Path(constants.HF_HUB_CACHE).rglob("*") if p.suffix in (".safetensors", ".gguf")]


def fetched(hub):
    return sum(stop - start for _, start, stop in hub.ranges)


def assert_as_downloaded(gguf, hub, *words):
    """streamed.gguf is what the command gives without --stream."""
    assert not cached_weights()
    hub.tamper, hub.serves_ranges = lambda answer: None, True
    gguf(*words, "-o", "downloaded.gguf")
    assert cached_weights()
    assert Path("streamed.gguf").read_bytes() == Path("downloaded.gguf").read_bytes()


def with_other_weights(folder):
    """The same files but for one weight in each shard, so that only the commit tells them apart."""
    return {path.name: path.read_bytes()[:-2] + b"\x80\x3f" for path in folder.glob("*.safetensors")}


@pytest.mark.slow
@pytest.mark.parametrize("command", [["convert", ID], ["quantize", ID, "Q8_0"]], ids=["convert", "quantize"])
def test_a_hub_that_drops_limits_and_moves(gguf, hub, sharded, monkeypatch, command):
    commit, count = hub.publish(ID, sharded, access="gated"), itertools.count(1)
    monkeypatch.setenv("HF_TOKEN", hub.TOKEN)

    def tamper(answer):
        if (number := next(count)) == 2:
            hub.publish(ID, sharded, with_other_weights(sharded))
        if number in (15, 30):
            hub.expire()
        if number % 7 == 0:
            answer.status, answer.headers, answer.body = 429, {"Retry-After": "7"}, b""
        elif number % 11 == 0:
            answer.status, answer.body = (503, DROPPED)[number % 2], b""
        elif number % 3 == 0:
            answer.dropped_after = len(answer.body) // 2

    hub.tamper, hub.redirects, hub.answers = tamper, True, [DROPPED]
    said = gguf(*command, "--stream", "-o", "streamed.gguf").err
    assert f"Streaming {ID} at commit {commit}" in said and "waits 7 s" in said
    assert hub.signature == 2 and 6 < max(hub.waits) <= 7
    assert set(hub.storage_tokens) == {None}
    # A dropped transfer goes on where it broke off, so no weight comes twice.
    assert fetched(hub) < 1.01 * sum(path.stat().st_size for path in sharded.glob("*.safetensors"))
    assert_as_downloaded(gguf, hub, *command, "--revision", commit)


def test_a_branch_that_moves_just_after_it_is_resolved(gguf, hub, tiny_llama, monkeypatch):
    commit, list_files = hub.publish(ID, tiny_llama), client.list_files

    def listing(*arguments):
        found = list_files(*arguments)
        hub.publish(ID, extra={"config.json": b"{}"})
        return found

    monkeypatch.setattr(client, "list_files", listing)
    assert commit in gguf("convert", ID, "--stream").err


def other_range(answer):
    size = answer.headers["Content-Range"].partition("/")[2]
    answer.body = answer.body[2:]
    answer.headers["Content-Range"] = f"bytes {answer.start + 2}-{answer.start + 1 + len(answer.body)}/{size}"


def shifted(answer):
    answer.body = answer.body[2:] + b"\0\0"


def short(answer):
    answer.body = answer.body[2:]


def whole_status(answer):
    answer.status = 200
    del answer.headers["Content-Range"]


def header(name, change):
    return lambda answer: answer.headers.update({name: change(answer.headers.get(name))})


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (other_range, "another range"),
        (shifted, "other bytes than it says"),
        (short, "not as long as its range"),
        (whole_status, "its size was"),
        (header("Content-Range", lambda given: given + "0"), "its size was"),
        (header("ETag", lambda given: '"another"'), "its ETag"),
        (header("X-Repo-Commit", lambda given: "0" * 40), "its commit was"),
        (header("Content-Encoding", lambda given: "gzip"), "compresses"),
        (lambda answer: setattr(answer, "status", 502), "status 502"),
        (lambda answer: setattr(answer, "dropped_after", 0), "could not be read in"),
    ],
)
def test_wrong_answers_give_an_error_and_no_file(gguf, hub, tiny_llama, fault, cause):
    hub.publish(ID, tiny_llama)
    hub.tamper = lambda answer: answer.start and fault(answer)  # the header is served well
    assert gguf("convert", ID, "--stream", status=1).failed_with(WEIGHTS, cause)
    assert not list(Path().glob("*.gguf"))


def test_a_server_that_ignores_ranges(gguf, hub, tiny_llama, monkeypatch):
    hub.publish(ID, tiny_llama)
    hub.serves_ranges = False
    with monkeypatch.context() as patch:
        patch.setattr("ggufkit.sources.hub.ranges._MOST_SKIPPED", 1000)  # as if the file were large
        assert gguf("convert", ID, "--stream", status=1).failed_with("ignores range", "without --stream")
    gguf("convert", ID, "--stream", "-o", "streamed.gguf")
    assert_as_downloaded(gguf, hub, "convert", ID)


@pytest.mark.parametrize("fault", ["cut", "longer", "overlap", "shape"])
def test_a_header_that_does_not_fit_its_file(gguf, hub, tiny_llama, fault):
    data = (tiny_llama / WEIGHTS).read_bytes()
    end = 8 + struct.unpack("<Q", data[:8])[0]
    entries, body = json.loads(data[8:end]), data[end:]
    norm = entries["model.norm.weight"]
    if fault == "overlap":
        norm["data_offsets"] = [place - 2 for place in norm["data_offsets"]]
    if fault == "shape":
        norm["dtype"] = "F32"
    text, body = json.dumps(entries).encode(), {"cut": body[:-1], "longer": body + b"\0"}.get(fault, body)
    hub.publish(ID, tiny_llama, {WEIGHTS: struct.pack("<Q", len(text)) + text + body})
    assert gguf("convert", ID, "--stream", status=1).failed_with(WEIGHTS, "damaged")


def test_a_pickle_is_refused_before_it_is_downloaded(gguf, hub, bare):
    hub.publish(ID, bare, {"pytorch_model.bin": b"PK"})
    assert gguf("convert", ID, "--stream", status=1).failed_with("only safetensors", f"hf download {ID}")
    assert "pytorch_model.bin" not in hub.downloads(ID)


def test_weights_that_are_here_are_not_streamed(gguf, hub, tiny_llama):
    hub.publish(ID, tiny_llama)
    gguf("convert", ID)
    for model in (ID, tiny_llama):
        assert "nothing is streamed" in gguf("convert", model, "--stream", "--force").err
    assert not hub.ranges


def test_ctrl_c_ends_the_retries_at_once(hub, tiny_llama, tmp_path, monkeypatch, request):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    hub.publish(ID, tiny_llama)
    monkeypatch.setattr(Session, "wait", REAL_WAIT)
    count = itertools.count()

    def tamper(answer):
        if answer.start:
            answer.status, answer.headers = 503, {"Retry-After": "3"}
            if not next(count):
                time.sleep(0.1)  # until the caller waits for its workers
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    hub.tamper = tamper
    with pytest.raises(KeyboardInterrupt):
        ggufkit.convert_model(ID, tmp_path / "out.gguf", stream=True, threads=1)
    assert next(count) < 10  # one reader alone would try twenty times


def test_a_rank_that_is_stopped_ends_its_retries():
    session = Session()
    try:
        raise _Stopped
    except _Stopped:
        with pytest.raises(ggufkit.GgufkitError, match="was stopped"):
            session.wait(0)


@pytest.mark.slow
def test_a_gguf_set_on_the_hub(gguf, hub, llama, tiny_gguf):
    Path("repo").mkdir()
    llama.run("llama-gguf-split", "--split-max-tensors", 8, tiny_gguf, "repo/T-F32")
    hub.publish(ID, "repo")
    words = "quantize", f"{ID}:F32", "Q8_0", "--keep-split", "--json"
    planned = gguf(*words, "--dry-run").json["shards"]
    streamed = gguf(*words, "--stream", "-o", "streamed/").json["shards"]
    assert not hub.sent and len(streamed) == 3
    for plan, ours, theirs in zip(planned, streamed, gguf(*words).json["shards"], strict=True):
        assert Path(ours["path"]).read_bytes() == Path(theirs["path"]).read_bytes()
        assert plan["size"] == theirs["size"]


@pytest.mark.slow
def test_an_adapters_base_is_streamed(gguf, hub, tiny_llama):
    save_adapter(Path("adapter"), tiny_llama)
    edit_config(Path("adapter"), file="adapter_config.json", base_model_name_or_path=ID)
    hub.publish(ID, tiny_llama)
    hub.publish("someone/adapter", "adapter")
    size = gguf("convert", "someone/adapter", "--dry-run", "--json").json["size"]
    assert fetched(hub) < 20_000
    gguf("convert", "adapter", "--stream", "-o", "streamed.gguf")
    assert_as_downloaded(gguf, hub, "convert", "adapter")
    assert gguf("convert", "someone/adapter", "--json").json["size"] == size


@pytest.mark.slow
def test_a_dry_run_reads_headers_alone(gguf, hub, sharded, text_file):
    hub.publish(ID, sharded)
    ends = {p.name: 8 + struct.unpack("<Q", p.read_bytes()[:8])[0] for p in sharded.glob("*.safetensors")}
    text = "-f", text_file, "--chunks", 2, "-c", 64
    gguf("imatrix", ID, *text, "--dry-run")
    gguf("quantize", ID, "Q4_K_M", "--effort", "best", "--only-my-text", *text, "--dry-run")
    gguf("quantize", ID, "Q4_K_M,Q8_0", *text, "--dry-run")
    size = gguf("convert", ID, "--dry-run", "--json").json["size"]
    assert hub.ranges and all(stop <= ends[name] for name, _, stop in hub.ranges) and not cached_weights()
    assert gguf("convert", ID).status == 0 and next(Path().glob("*.gguf")).stat().st_size == size


@pytest.mark.parametrize("is_equal", [True, False])
def test_a_dry_run_samples_a_tied_head_that_is_stored(gguf, hub, bare, state, is_equal):
    head = state["model.embed_tokens.weight"].clone()
    head[-1] += not is_equal
    save_file(state | {"lm_head.weight": head}, bare / WEIGHTS)
    edit_config(bare, tie_word_embeddings=True)
    hub.publish(ID, bare)
    size = gguf("convert", ID, "--dry-run", "--json").json["size"]
    assert fetched(hub) < 20_000
    assert gguf("convert", ID, "--json").json["size"] == size


@pytest.mark.slow
def test_calibration_resumes_at_its_own_commit_alone(hub, tiny_llama, text_file, tmp_path):
    old = hub.publish(ID, tiny_llama)
    text = ggufkit.Calibration(files=[text_file], chunks=2, chunk_size=64)

    def run(name, interrupts=False, **options):
        """Whether it resumed, and its file."""
        notes, output = [], tmp_path / name

        def listen(event):
            notes.append(getattr(event, "text", ""))
            if interrupts and getattr(event, "task", "").startswith("Quantizing"):
                raise KeyboardInterrupt

        ggufkit.quantize_model(ID, "Q4_0", output, calibrate=text, on_event=listen, **options)
        return any("Resuming" in note for note in notes), output.read_bytes()

    for name in ("a.gguf", "b.gguf"):
        with pytest.raises(KeyboardInterrupt):
            run(name, interrupts=True, stream=True)
    hub.publish(ID, tiny_llama, with_other_weights(tiny_llama))
    moved = run("a.gguf", stream=True)
    shutil.rmtree(constants.HF_HUB_CACHE)  # so the small files get new times
    resumed = run("b.gguf", stream=True, revision=old)
    assert not cached_weights() and moved[1] != resumed[1]
    assert moved == (False, run("new.gguf")[1])
    assert resumed == (True, run("old.gguf", revision=old)[1])


@pytest.mark.slow
def test_a_batch_scores_its_own_commit_and_skips_finished_files_unread(gguf, hub, tiny_llama, text_file):
    commit = hub.publish(ID, tiny_llama)
    hub.tamper = lambda answer: answer.start and hub.publish(ID, extra={"config.json": b"{}"})
    words = "quantize", ID, "Q4_0,Q8_0", "--stream", "-o", "out/", "--json"
    batch = gguf(*words, "--card", "--eval-file", text_file, "--eval-chunks", 1).json
    assert batch["evaluation"]["files"][1]["divergence"] < 0.01 and not cached_weights()
    hub.ranges.clear()
    assert len(gguf(*words, "--revision", commit).json["skipped"]) == 2 and fetched(hub) < 20_000
    hub.publish(ID, tiny_llama, with_other_weights(tiny_llama))
    assert gguf(*words, status=1).failed_with("other inputs")
