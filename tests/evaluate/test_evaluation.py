"""`gguf eval`: its numbers against llama-perplexity and transformers, and what it refuses."""

import json
import re
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from gguf import GGUFReader, GGUFWriter

import ggufkit
from fixtures.checkpoints import edit_weights, load_reference, run_reference, save_checkpoint
from fixtures.families.gemma import GEMMA2
from fixtures.families.t5 import save_t5
from fixtures.tokenizers import save_byte_level_bpe, save_sentencepiece, save_wordpiece
from ggufkit.evaluate import divergence
from ggufkit.evaluate.comparable import shared_vocabulary
from ggufkit.evaluate.logits import Comparison
from ggufkit.format.metadata import Metadata, strings
from ggufkit.format.reader import read_model

SHORT = ("-c", 64, "--chunks", 2)


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    """A tiny vocabulary then has several uneven slices, and a chunk several jobs."""
    monkeypatch.setattr(divergence, "_SLICE_TOKENS", 200)
    monkeypatch.setattr(divergence, "_JOB_POSITIONS", 25)


@pytest.fixture(scope="module")
def rounded(tiny_gguf, tmp_path_factory):
    return ggufkit.convert_model(tiny_gguf, tmp_path_factory.mktemp("rounded"), outtype="q8_0").path


def disturbed(folder):
    """A copy with noise in every matrix, and its F32 file, in which no program rounds anything."""
    copy = shutil.copytree(folder, folder.with_name("disturbed"))
    generator = torch.Generator().manual_seed(1)

    def disturb(tensors):
        for tensor in tensors.values():
            if tensor.ndim == 2:
                tensor += 0.05 * tensor.std() * torch.randn(tensor.shape, generator=generator)

    edit_weights(copy, disturb)
    return copy, ggufkit.convert_model(copy, folder.with_name("disturbed.gguf"), outtype="f32").path


def changed(source, target, name, value):
    """A copy of an F32 file, with one of a tensor's values replaced."""
    shutil.copy(source, target)
    tensor = next(tensor for tensor in GGUFReader(target, "r+").tensors if tensor.name == name)
    tensor.data.reshape(-1)[-1] = value
    return target


def assert_scores(result, expected, got, next_tokens):
    p, q = (torch.as_tensor(np.concatenate(logits)).double().log_softmax(-1) for logits in (expected, got))
    divergences, (file,) = (p.exp() * (p - q)).sum(-1).numpy(), result.files
    perplexities = [float(torch.nn.functional.nll_loss(x, torch.tensor(next_tokens)).exp()) for x in (p, q)]
    assert result.tokens == len(divergences)
    assert file.divergence == pytest.approx(divergences.mean(), rel=1e-3)
    assert file.standard_error == pytest.approx(divergences.std(ddof=1) / result.tokens**0.5, rel=1e-3)
    assert file.chunk_errors == pytest.approx(divergences.reshape(result.chunks, -1).mean(1), rel=1e-3)
    assert file.percentile_99 == pytest.approx(np.percentile(divergences, 99), rel=1e-3)
    assert [result.reference_perplexity, file.perplexity] == pytest.approx(perplexities, rel=1e-3)
    assert file.top_agreement == (p.argmax(-1) == q.argmax(-1)).double().mean()


@pytest.mark.slow
@pytest.mark.parametrize("tokenizer", [save_byte_level_bpe, save_sentencepiece])
def test_it_agrees_with_llama_perplexity(llama, tmp_path, text_file, tokenizer):
    folder = save_checkpoint(tmp_path / "model", tokenizer=tokenizer)
    exact, (_, file) = ggufkit.convert_model(folder, tmp_path, outtype="f32").path, disturbed(folder)
    options = ["-f", text_file, "-c", 256, "-b", 256, "--chunks", 2, "-t", 1, "--no-warmup"]
    options += ["-fa", "off", "-ctk", "f32", "-ctv", "f32", "--kl-divergence-base", tmp_path / "logits"]
    llama.run("llama-perplexity", "-m", exact, *options)
    report = llama.divergence_report("-m", file, *options)

    def theirs(name):
        line = re.search(rf"{name} *:(.*)", report)[1]
        return [float(number) for number in re.findall(r"[\d.]+", line)]

    result = ggufkit.evaluate_files([file], folder, texts=[text_file], chunks=2, chunk_size=256)
    (ours,) = result.files
    assert [ours.divergence, ours.standard_error] == pytest.approx(theirs("Mean +KLD"), rel=5e-3)
    assert [ours.percentile_99] == pytest.approx(theirs("99.0% +KLD"), rel=5e-3)
    assert ours.perplexity == pytest.approx(theirs(r"Mean PPL\(Q\)")[0], rel=1e-4)
    assert result.reference_perplexity == pytest.approx(theirs(r"Mean PPL\(base\)")[0], rel=1e-4)
    assert 100 * ours.top_agreement == pytest.approx(theirs("Same top p")[0], abs=0.5)


@pytest.mark.slow
def test_t5_is_scored_on_the_decoders_tokens(tmp_path, text_file):
    folder = save_t5(tmp_path / "t5")
    copy, file = disturbed(folder)
    ids = [token.id for token in ggufkit.tokenize_text(file, text_file.read_text(encoding="utf-8"))]
    end, start = 1, 0
    chunks = [[*ids[at : at + 31], end, start, *ids[at + 31 : at + 62]] for at in (0, 64)]
    expected, got = (
        [run_reference(model, chunk)[:-1] for chunk in chunks]
        for model in (load_reference(path, "encoder-decoder") for path in (folder, copy))
    )
    result = ggufkit.evaluate_files([file], folder, texts=[text_file], chunks=2, chunk_size=64)
    assert_scores(result, expected, got, [token for chunk in chunks for token in chunk[33:]])
    assert result.files[0].top_agreement < 1


@pytest.mark.slow
def test_a_tied_capped_head_and_an_odd_chunk_agree_with_transformers(tmp_path, text_file):
    folder = save_checkpoint(tmp_path / "gemma", "gemma2", **GEMMA2)
    copy, file = disturbed(folder)
    ids = [token.id for token in ggufkit.tokenize_text(file, text_file.read_text(encoding="utf-8"))][:201]
    expected, got = ([run_reference(load_reference(path), ids)[100:-1]] for path in (folder, copy))
    result = ggufkit.evaluate_files([file], folder, texts=[text_file], chunks=1, chunk_size=201)
    assert_scores(result, expected, got, ids[101:])


@pytest.mark.slow
def test_a_tiny_divergence_survives_a_large_vocabulary():
    generator = np.random.default_rng(0)
    expected = generator.normal(20, 4, (16, 250_000)).astype(np.float32)
    got = expected + generator.normal(3, 0.005, expected.shape).astype(np.float32)
    comparison = Comparison(np.zeros(16, np.int64))
    for first in range(0, 250_000, 4096):
        comparison.add(expected[:, first : first + 4096], got[:, first : first + 4096], first)
    p, q = (torch.from_numpy(x).double().log_softmax(-1) for x in (expected, got))
    assert comparison.divergence.mean() == pytest.approx(float((p.exp() * (p - q)).sum(-1).mean()), rel=0.02)


@pytest.mark.slow
def test_a_file_does_not_diverge_from_itself(gguf, rounded):
    result = gguf("eval", rounded, "--reference", rounded, *SHORT, "--json").json
    (file,) = result["files"]
    assert [file[key] for key in ("divergence", "standard_error", "percentile_99")] == [0, 0, 0]
    assert (file["top_agreement"], file["perplexity"]) == (1, result["reference_perplexity"])
    assert (file["size"], result["tokens"], result["chunks"]) == (rounded.stat().st_size, 62, 2)
    assert file["bits_per_weight"] == pytest.approx(8.5, abs=0.05)
    assert "evaluation" in result["datasets"][0]


@pytest.mark.slow
def test_the_reference_runs_once_and_nothing_is_printed(tiny_llama, tiny_gguf, rounded, capfd):
    events = []
    options = {"chunks": 2, "chunk_size": 64}
    both = ggufkit.evaluate_files([tiny_gguf, rounded], tiny_llama, on_event=events.append, **options)
    assert capfd.readouterr() == ("", "")
    ended = [
        event.task for event in events if isinstance(event, ggufkit.Progress) and event.done == event.total
    ]
    steps = [f"{verb} {path.name}" for path in (tiny_gguf, rounded) for verb in ("Running", "Scoring")]
    assert ended == ["Running the reference", *steps]
    assert any("estimated to take" in event.text for event in events if isinstance(event, ggufkit.Note))
    (alone,) = ggufkit.evaluate_files([rounded], tiny_gguf, threads=1, **options).files
    assert both.files[0].divergence < 1e-7 < alone.divergence
    assert both.files[1].divergence == pytest.approx(alone.divergence, rel=1e-3)


@pytest.mark.slow
def test_the_table_has_a_row_for_each_file(gguf, tiny_gguf, rounded):
    odd = shutil.copy(rounded, "[red]\x1b[2J.gguf")
    outcome = gguf("eval", tiny_gguf, odd, "--reference", tiny_gguf, *SHORT, "--plot", "plot.png")
    heading, exact, other, reference = outcome.out.splitlines()[:4]
    assert len(heading) == len(exact) == len(other)
    assert exact.endswith("100.0%") and other.startswith("[red]\\x1b[2J.gguf ")
    assert reference.split() == ["reference", exact.split()[-2]]
    assert outcome.out.splitlines()[-1] == "Wrote plot.png"
    assert Path("plot.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_a_file_that_a_smaller_one_beats_is_marked(gguf, tiny_gguf, rounded):
    changed(tiny_gguf, "bent.gguf", "output_norm.weight", 30)
    out = gguf("eval", "bent.gguf", rounded, "--reference", tiny_gguf, *SHORT, "--plot", "plot.svg").out
    assert ", beaten " in out.splitlines()[1] and ", recommended " in out.splitlines()[2]
    assert f"Leave out bent.gguf: it is beaten by {rounded}" in out
    assert all(f"{words} -->" in Path("plot.svg").read_text("utf-8") for words in ("(beaten)", "excellent"))


@pytest.mark.slow
def test_a_split_file_has_the_size_of_all_its_shards(llama, rounded, tiny_gguf, tmp_path):
    llama.run("llama-gguf-split", "--split-max-tensors", 12, rounded, tmp_path / "part")
    shards = sorted(tmp_path.iterdir())
    split, whole = ggufkit.evaluate_files([shards[0], rounded], tiny_gguf, chunks=1, chunk_size=32).files
    assert len(shards) > 1
    assert (split.size, split.divergence) == (sum(path.stat().st_size for path in shards), whole.divergence)


@pytest.mark.slow
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("name", "value"), [("blk.0.ffn_up.weight", np.nan), ("output.weight", -np.inf)])
def test_logits_that_are_not_finite_get_no_number(gguf, tiny_gguf, rounded, name, value):
    broken = changed(tiny_gguf, "broken.gguf", name, value)
    outcome = gguf("eval", broken, rounded, "--reference", tiny_gguf, *SHORT, "--json", status=1)
    bad, good = json.loads(outcome.out, parse_constant=pytest.fail)["files"]
    assert (bad["finite"], bad["divergence"], bad["perplexity"]) == (False, None, None)
    assert good["finite"] and good["divergence"] > 0
    assert "broken.gguf are NaN or infinite" in outcome.err
    assert "not finite" in gguf("eval", broken, "--reference", tiny_gguf, *SHORT, status=1).out
    assert gguf("eval", rounded, "--reference", broken, *SHORT, status=1).failed_with(
        "reference's logits are NaN"
    )


@pytest.mark.slow
def test_a_perplexity_that_overflows_leaves_the_json_valid(gguf, tiny_gguf):
    wild = changed(tiny_gguf, "wild.gguf", "output_norm.weight", 1e7)
    outcome = gguf("eval", wild, "--reference", tiny_gguf, *SHORT, "--json")
    (file,) = json.loads(outcome.out, parse_constant=pytest.fail)["files"]
    assert (file["finite"], file["perplexity"]) == (True, None)
    assert file["divergence"] > 1000


@pytest.mark.slow
def test_padding_is_no_difference_of_vocabulary(own_llama, tmp_path):
    rows = json.loads((own_llama / "config.json").read_bytes())["vocab_size"]
    padded = save_checkpoint(tmp_path / "padded", vocab_size=rows + 8)
    file = ggufkit.convert_model(padded, tmp_path / "padded.gguf", outtype="f32").path

    def take_its_weights(tensors):
        weights = load_reference(padded).state_dict()
        tensors.update({name: weights[name][: len(tensor)].clone() for name, tensor in tensors.items()})

    edit_weights(own_llama, take_its_weights)
    (score,) = ggufkit.evaluate_files([file], own_llama, chunks=1, chunk_size=32).files
    assert score.divergence < 1e-7


def test_swapped_tokens_are_another_vocabulary(tiny_gguf):
    model = read_model(tiny_gguf)
    tokens = model.metadata["tokenizer.ggml.tokens"].plain()
    tokens[300], tokens[301] = tokens[301], tokens[300]
    other = replace(model, metadata=Metadata(model.metadata | {"tokenizer.ggml.tokens": strings(tokens)}))
    with pytest.raises(ggufkit.GgufkitError, match=r"other.gguf has another vocabulary.*token 300"):
        shared_vocabulary(model, [("other.gguf", other)])


def test_models_that_cannot_be_compared_are_refused(gguf, tiny_gguf, tmp_path):
    small = save_checkpoint(tmp_path / "small", tokenizer=lambda folder: save_byte_level_bpe(folder, 400))
    assert gguf("eval", tiny_gguf, "--reference", small, status=1).failed_with("another vocabulary", "tokens")
    assert gguf("eval", tiny_gguf, "--reference", save_t5(tmp_path / "t5"), status=1).failed_with(
        "different kinds"
    )
    bert = save_checkpoint(tmp_path / "bert", "bert", tokenizer=save_wordpiece, auto_class="AutoModel")
    assert gguf("eval", tiny_gguf, "--reference", bert, status=1).failed_with("decoder and embedding")


@pytest.mark.parametrize(
    ("line", "status", "cause"),
    [
        ("m.gguf absent.gguf", 1, "absent.gguf does not exist"),
        ("m.gguf .", 1, "not a GGUF file"),
        ("m.gguf -f absent.txt", 1, "absent.txt"),
        ("m.gguf --chunks 0", 2, "--chunks"),
        ("m.gguf -c 2", 1, "too few tokens to score"),
        ("m.gguf --plot absent/plot.png", 1, "no folder"),
        ("m.gguf --plot plot.json", 2, ".png"),
        ("m.gguf --plot old.png", 1, "--force"),
        ("m.gguf -f old.png --plot old.png --force", 1, "also an input"),
    ],
)
def test_bad_input_is_found_before_any_work(gguf, tiny_gguf, monkeypatch, line, status, cause):
    monkeypatch.setattr(divergence, "Reference", None)
    Path("m.gguf").symlink_to(tiny_gguf)
    Path("old.png").write_text("earlier")
    assert gguf("eval", *line.split(), "--reference", "m.gguf", status=status).failed_with(cause)
    assert sorted(path.name for path in Path().iterdir()) == ["m.gguf", "old.png"]
    assert Path("old.png").read_text() == "earlier"


@pytest.mark.parametrize("files", ["m.gguf", Path("m.gguf"), []])
def test_files_must_be_a_list_with_something_in_it(files):
    with pytest.raises(ggufkit.GgufkitError) as caught:
        ggufkit.evaluate_files(files, "m.gguf")
    assert caught.value.usage


@pytest.mark.slow
def test_a_wildcard_may_match_files_that_are_not_models(gguf, tiny_gguf, text_file):
    Path("out").mkdir()
    gguf("split", tiny_gguf, "-o", "out/m.gguf", "--split-max-tensors", 12)
    gguf("imatrix", tiny_gguf, "-f", text_file, *SHORT, "-o", "out/a-imatrix.gguf")
    projector = GGUFWriter("out/mmproj-m.gguf", "clip")
    projector.write_header_to_file()
    projector.write_kv_data_to_file()
    projector.close()
    files, options = sorted(Path("out").glob("*.gguf")), ("--reference", tiny_gguf, "-f", text_file, *SHORT)
    outcome = gguf("eval", *files, *options)
    assert len(files) > 3
    assert re.findall(r"^out\S+", outcome.out, re.M) == [str(files[1])]
    assert "importance matrix, not a model, so it is left out" in outcome.err and "a projector" in outcome.err
    assert gguf("eval", files[0], *options, status=1).failed_with("is an importance matrix, not a model")
