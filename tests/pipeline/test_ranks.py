"""Several ranks on gloo, against one process."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from fixtures.checkpoints import edit_weights
from fixtures.drafts import save_with_layer
from fixtures.ollama import free_port
from fixtures.projectors import picture
from fixtures.ranks import launch, loopback, shorten
from fixtures.readers import imatrix_difference, imatrix_of, types_of, values_of
from ggufkit.runtime.group import Group, using
from ggufkit.runtime.memory import reachable_bytes
from ggufkit.runtime.threads import thread_count
from ggufkit.storage.cache import read_cache

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform == "win32", reason="the ranks are forked")]

SHORT = ("-c", 32, "--chunks", 3, "-t", 1)
WHOLE_BATCHES = (
    "-c",
    260,
    "--chunks",
    2,
    "-t",
    1,
)  # so a rank's batches are one process's, and only sums differ


def documents(printed):
    decoder, found = json.JSONDecoder(), []
    while printed := printed.lstrip():
        document, end = decoder.raw_decode(printed)
        found, printed = [*found, document], printed[end:]
    return found


def succeeded(ranks):
    """Rank 0, which alone may have printed or left anything."""
    assert [rank.status for rank in ranks] == [0] * len(ranks), [rank.err for rank in ranks]
    assert not any(rank.out or rank.err or set(rank.files) - {"cache"} for rank in ranks[1:])
    assert not list(ranks[0].folder.rglob(".ggufkit-*"))
    return ranks[0]


def distance(ours, theirs):
    return np.linalg.norm(ours - theirs) / max(np.linalg.norm(theirs), 1e-30)


def test_torchrun_gives_the_imatrix_of_one_process(gguf, tiny_gguf):
    command = "imatrix", tiny_gguf, "--chunks", 5, "--process-output", "--json", "-o"
    address = "--master-addr", "127.0.0.1", "--master-port", free_port()
    words = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", 2, *address, "-m", "ggufkit"]
    done = subprocess.run(
        [*map(str, (*words, *command, "two.gguf"))],
        env=os.environ | loopback(),
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == gguf(*command, "one.gguf").json | {"path": "two.gguf"}
    assert done.stderr.count("Calibration on 5 chunks") == 1 and "2 ranks" in done.stderr
    assert imatrix_difference("two.gguf", "one.gguf") < 1e-5
    assert sorted(path.name for path in Path().iterdir()) == ["one.gguf", "two.gguf"]
    # Components are approximate and have no sign, so what they add up to is compared.
    two, one = (values_of(name)["blk.0.attn_k.weight.pca"] for name in ("two.gguf", "one.gguf"))
    assert distance(two[0], one[0]) < 1e-2 and distance(two[1:].T @ two[1:], one[1:].T @ one[1:]) < 0.1


def test_more_ranks_than_chunks_and_experts_that_a_rank_never_sees(
    gguf, converted_case, tmp_path, monkeypatch
):
    shorten(monkeypatch)
    _, model = converted_case("mixtral-plain")
    _, embedder = converted_case("bert-cls")
    gguf("quantize", model, "Q8_0", "-o", scored := tmp_path / "scored.gguf")
    gguf("quantize", embedder, "Q4_0", "-o", embedding := tmp_path / "embedding.gguf")
    commands = [
        ("imatrix", model, "-c", 2, "--chunks", 2, "-o", "few.gguf"),
        ("eval", scored, "--reference", model, "-c", 32, "--chunks", 4),
        ("eval", embedding, "--reference", embedder, "-c", 32, "--chunks", 2),
        (
            "quantize",
            model,
            "Q4_0",
            "--effort",
            "best",
            *WHOLE_BATCHES,
            "--cache-dir",
            "cache",
            "-o",
            "best.gguf",
        ),
    ]
    commands = [(*words, "--json") for words in commands]
    first = succeeded(launch(tmp_path, [commands] * 3))
    results = documents(first.out), [gguf(*words).json for words in commands]

    assert imatrix_difference(first.folder / "few.gguf", "few.gguf") < 1e-5
    assert 1 in imatrix_of("few.gguf")["blk.0.ffn_up_exps.weight"][1]  # a token of only one rank
    for index in (1, 2):
        ours, theirs = (each[index]["files"][0] for each in results)
        assert ours["chunk_errors"] == pytest.approx(theirs["chunk_errors"], rel=1e-2)
        assert ours["standard_error"] == pytest.approx(theirs["standard_error"], rel=1e-2)
    ours, theirs = (read_cache(next((folder / "cache").iterdir())) for folder in (first.folder, tmp_path))
    assert set(ours) == set(theirs)
    for key in (key for key in ours if not key.startswith(("components/", "rows/"))):
        assert distance(ours[key], theirs[key]) < 1e-3, key
    ours, theirs, source = map(values_of, (first.folder / "best.gguf", "best.gguf", model))
    assert distance(ours[name := "token_embd.weight"], theirs[name]) < 0.3 * distance(
        theirs[name], source[name]
    )
    ours, theirs = (each[3]["check"] for each in results)
    assert ours["delivered"] == "measured" and ours["measured"] == pytest.approx(theirs["measured"], rel=0.3)


def test_lists_other_parts_and_commands_that_are_not_shared(gguf, tiny_gguf, tiny_smolvlm, tmp_path):
    sizes = {"intermediate_size": 256, "num_attention_heads": 4, "num_key_value_heads": 1}
    drafted, seer = save_with_layer(tmp_path / "Tiny-1M", **sizes).folder, tiny_smolvlm[0]
    (images := tmp_path / "images").mkdir()
    for seed in range(3):
        picture(40, 40, seed).save(images / f"{seed}.png")
    types = (
        "quantize",
        tiny_gguf,
        "Q4_0,Q8_0",
        "--calibrate",
        *SHORT,
        "--card",
        "--eval-chunks",
        1,
        "-o",
        "types/",
    )
    commands = [
        ("convert", tiny_gguf, "--outtype", "f16", "-o", "f16.gguf"),
        types,
        types,
        ("quantize", tiny_gguf, "--target-bpw", "7,8", *SHORT, "-o", "sizes/"),
        ("imatrix", drafted, *SHORT, "-o", "drafted.gguf"),
        ("quantize", drafted, "Q4_0", "--effort", "best", *SHORT, "-o", "model.gguf"),
        ("imatrix", seer, "--images", images, *SHORT, "-o", "seen.gguf"),
        ("quantize", seer, "Q8_0", "--images", images, "--mmproj-type", "Q8_0", *SHORT, "-o", "seer/"),
    ]
    first = succeeded(launch(tmp_path, [[(*words, "--json") for words in commands]] * 2))
    _, made, again, sized, _, with_draft, _, with_projector = documents(first.out)
    assert not made["skipped"] and len(again["skipped"]) == 2 and (first.folder / made["card"]).exists()
    assert [round(file["bits_per_weight"]) for file in sized["files"]] == [7, 8]
    for result, kind in ((with_draft, "Q4_0"), (with_projector, "Q8_0")):
        assert kind in types_of(first.folder / result["other_files"][0]["path"]).values()
    for words in (commands[4], commands[6]):
        gguf(*words)
        assert imatrix_difference(first.folder / words[-1], words[-1]) < 1e-4


def test_other_inputs_are_refused_and_a_copy_is_not(tiny_llama, own_llama, text_file, tmp_path):
    def outcome(*second):
        command = "imatrix", *SHORT, "--force", "-f"
        return launch(tmp_path, [[(*command, text_file, tiny_llama)], [(*command, *second)]])

    succeeded(outcome(shutil.copy(text_file, tmp_path / "copy.txt"), own_llama, "--max-memory", "900G"))
    edit_weights(own_llama, lambda tensors: tensors["model.layers.1.mlp.up_proj.weight"][77, 5].add_(1))
    (tmp_path / "other.txt").write_bytes(text_file.read_bytes()[1:])
    for second, cause in (
        ((text_file, own_llama), "Rank 1 was given a model with other weights than rank 0"),
        ((tmp_path / "other.txt", tiny_llama), "Rank 1 was given another text"),
        ((text_file, tiny_llama, "--process-output"), "Rank 1 was given another --process-output"),
        ((text_file, tiny_llama, "--proces"), "Rank 1: No such option"),
        ((tmp_path / "missing.txt", tiny_llama), "missing.txt"),
    ):
        first, other = outcome(*second)
        assert first.status == other.status and first.status in (1, 2) and not other.err
        assert first.err.count("error:") == 1 and cause in first.err


def test_a_failure_ends_all_ranks_and_the_same_command_resumes(tiny_gguf, tmp_path):
    """Rank 1 fails twice, each time between rank 0's save and its own."""

    def run(*outputs, fault=None):
        command = "quantize", tiny_gguf, "Q4_0", "--effort", "best", *SHORT, "-o"
        return launch(tmp_path, [[(*command, output) for output in outputs]] * 2, {1: fault})

    first, other = run("out.gguf", fault=("full disk", 3))
    assert first.status == other.status == 1 and "error: Rank 1: [Errno 28] No space" in first.err
    first, other = run("out.gguf", fault=("kill", 13))
    assert (first.status, other.status) == (1, -signal.SIGKILL) and "another rank was lost" in first.err
    assert "Resuming" in first.err and "out.gguf" not in first.files
    assert list(first.folder.glob(".ggufkit-*/*.safetensors")) and list(other.folder.glob(".*/index.partial"))
    assert succeeded(run("out.gguf", "whole.gguf")).err.count("Resuming") == 1
    assert (first.folder / "out.gguf").read_bytes() == (first.folder / "whole.gguf").read_bytes()


def test_ranks_start_again_if_one_has_lost_its_state(tiny_gguf, tmp_path):
    commands = [[("imatrix", tiny_gguf, *SHORT, "-o", "out.gguf")]] * 2
    _, other = launch(tmp_path, commands, {1: ("kill", 2)})
    shutil.rmtree(other.folder)
    first = succeeded(launch(tmp_path, commands))
    assert "not every rank has the state" in first.err
    assert {int(counts[0]) for _, counts in imatrix_of(first.folder / "out.gguf").values()} == {3 * 32}


def test_a_program_that_a_rank_starts_runs_by_itself(tiny_gguf):
    """As from a training script, whose other ranks would never join it."""
    variables = {"RANK": "1", "LOCAL_RANK": "1", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"}
    variables |= {"MASTER_PORT": str(free_port()), **loopback()}
    script = (
        "import subprocess, sys; subprocess.run([sys.executable, '-m', 'ggufkit', '--version'], timeout=60)"
    )
    done = subprocess.run([sys.executable, "-c", script], env=os.environ | variables, capture_output=True)
    assert done.stdout.startswith(b"ggufkit ")


def test_a_rank_is_known_when_torchrun_has_its_variables_too():
    """As on a cluster that sets them for each machine, with one rank on each."""
    variables = {"RANK": "1", "LOCAL_RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"}
    rank = "from ggufkit.cli.ranks import is_rank; print(is_rank())"
    torchrun = "import os, subprocess, sys; os.environ['TORCHELASTIC_RUN_ID'] = 'none'; "
    torchrun += f"subprocess.run([sys.executable, '-c', {rank!r}])"
    environment = os.environ | variables | {"MASTER_PORT": "1"}
    done = subprocess.run([sys.executable, "-c", torchrun], env=environment, capture_output=True)
    assert done.stdout.strip() == b"True"


def test_a_rank_takes_its_share_of_the_machine(monkeypatch):
    monkeypatch.setattr("loky.cpu_count", lambda: 8)
    whole, group = reachable_bytes(), Group()
    group.sharing_cores, group.sharing_memory = 3, 1000
    with using(group):
        assert (thread_count(None), thread_count(8)) == (2, 8) and reachable_bytes() < whole
