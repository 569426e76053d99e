"""Types chosen for a size."""

import itertools
import re
from pathlib import Path

import numpy as np
import pytest
from gguf import LlamaFileType

import ggufkit
from fixtures.checkpoints import mean_divergence
from fixtures.readers import metadata_of, types_of
from ggufkit.corpus.shipped import calibration_text
from ggufkit.quantize.plan.allocation import Option, cheapest
from ggufkit.runtime.units import parse_size

SHORT = ("-c", 128, "--chunks", 4)


@pytest.mark.parametrize("seed", range(5))
def test_the_choice_equals_an_exhaustive_search(seed):
    random = np.random.default_rng(seed)
    menus = [
        [
            Option(None, int(size), random.uniform(0.5, 2) / size**2)
            for size in np.sort(random.integers(50, 400, 4))
        ]
        for _ in range(6)
    ]
    budget = sum(menu[0].size for menu in menus) + 500
    fitting = [pick for pick in itertools.product(*menus) if sum(option.size for option in pick) <= budget]
    best = min(fitting, key=lambda pick: sum(option.divergence for option in pick))
    assert cheapest(menus, 500, enough=0) == list(best)


@pytest.mark.slow
@pytest.mark.parametrize("bits", [2.2, 3.1, 4.0, 5.3, 8.0, 12.0])
def test_the_file_fills_its_target_and_never_exceeds_it(gguf, tiny_llama, bits, small_samples):
    made = gguf("quantize", tiny_llama, "--target-bpw", bits, "--json", *SHORT).json
    # llama.cpp's -hf and the Hub take the last word for the type.
    size, tag = re.fullmatch(r"Tiny-1M-([\d.]+[kM]B)-(\w+)\.gguf", made["path"]).groups()
    assert tag == made["file_type"] == LlamaFileType(metadata_of(made["path"])["general.file_type"]).name[7:]
    assert parse_size(size) == pytest.approx(made["size"], rel=0.011)
    assert 0.99 * bits <= 8 * Path(made["path"]).stat().st_size / made["parameters"] <= bits


@pytest.mark.slow
@pytest.mark.usefixtures("small_samples")
def test_a_low_target_takes_codebook_types_and_runs(gguf, llama, tiny_gguf):
    gguf("quantize", tiny_gguf, "q.gguf", "--effort", "best", "--target-bpw", 2.8, *SHORT)
    assert len({kind for kind in types_of("q.gguf").values() if kind.startswith(("IQ2", "IQ3"))}) > 1
    assert ggufkit.verify_file("q.gguf", source=tiny_gguf, llama_cpp=llama.folder).passed


@pytest.mark.slow
@pytest.mark.usefixtures("small_samples")
def test_an_impossible_target_is_refused_with_a_size_that_works(gguf, tiny_gguf):
    done = gguf("quantize", tiny_gguf, "q.gguf", "--target-size", "10K", *SHORT, status=1)
    assert done.failed_with("does not fit", "smallest possible") and "estimated" not in done.err
    smallest = int(re.findall(r"([\d,]+) bytes", done.err)[1].replace(",", ""))
    assert gguf("quantize", tiny_gguf, "q.gguf", "--target-size", smallest - 1, *SHORT, status=1).failed_with(
        "not fit"
    )
    gguf("quantize", tiny_gguf, "q.gguf", "--target-size", smallest, *SHORT)
    assert Path("q.gguf").stat().st_size == smallest


def test_a_target_beyond_the_model_keeps_its_own_types(gguf, tiny_llama):
    size = gguf("convert", tiny_llama, "-o", "plain.gguf", "--json").json["size"]
    for options in (("--target-size", size), ("Q4_K_M,", "--effort", "best", "--target-size", "900T")):
        done = gguf("quantize", tiny_llama, *options, "--force", *SHORT)
        assert "as it is" in done.err and "estimated" not in done.err
        assert Path("Tiny-1M-BF16.gguf").read_bytes() == Path("plain.gguf").read_bytes()


def test_a_target_does_not_quantize_twice_unasked(gguf, tiny_gguf):
    gguf("quantize", tiny_gguf, "q8.gguf", "Q8_0")
    assert gguf("quantize", "q8.gguf", "--target-bpw", 5, *SHORT, status=1).failed_with("--allow-requantize")


@pytest.mark.slow
@pytest.mark.usefixtures("small_samples")
def test_a_dry_run_saves_the_plan_that_both_programs_follow(gguf, llama, tiny_gguf):
    options = ("--target-bpw", 5, *SHORT)
    shown = gguf("quantize", tiny_gguf, *options, "--dry-run", "--save-plan", "plan.txt")
    assert "would add" in shown.out and [path.name for path in Path().iterdir()] == ["plan.txt"]
    gguf("quantize", tiny_gguf, "measured.gguf", *options)
    gguf("quantize", tiny_gguf, "ours.gguf", "Q4_K_M", "--tensor-type-file", "plan.txt")
    llama.run("llama-quantize", "--tensor-type-file", "plan.txt", tiny_gguf, "theirs.gguf", "Q4_K_M")
    assert types_of("measured.gguf") == types_of("ours.gguf") == types_of("theirs.gguf")
    assert len(set(types_of("measured.gguf").values())) > 3
    assert gguf("quantize", tiny_gguf, *options, "--save-plan", "plan.txt", status=1).failed_with(
        "already exists"
    )


@pytest.mark.slow
def test_the_users_types_stay_and_type_only_labels(gguf, tiny_gguf):
    options = ("--target-bpw", 5, "--tensor-type", "attn_q=q2_k", "--token-embedding-type", "f16", *SHORT)
    made = gguf("quantize", tiny_gguf, "Q2_K", *options, "--json").json
    types = types_of(made["path"])
    assert (made["file_type"], types["blk.0.attn_q.weight"], types["token_embd.weight"]) == (
        "Q2_K",
        "Q2_K",
        "F16",
    )
    assert made["bits_per_weight"] > 4.5


@pytest.mark.slow
def test_the_predicted_divergence_is_what_llama_cpp_shows(llama, tiny_gguf, tmp_path):
    (text := tmp_path / "text.txt").write_text(calibration_text()[:9000], encoding="utf-8")
    calibration = ggufkit.Calibration(files=[text], chunk_size=128, chunks=16, only_my_text=True)
    made = ggufkit.quantize_model(tiny_gguf, output=tmp_path, target_bpw=5, calibrate=calibration)
    predicted = sum(float(t.reason.split()[1]) for t in made.tensors if t.reason.startswith("adds"))
    with llama.load(tiny_gguf) as exact, llama.load(made.path) as quantized:
        chunks = np.reshape(exact.tokenize(text.read_text("utf-8"))[:1024], (8, 128)).tolist()
        measured = np.mean([mean_divergence(exact.logits(ids), quantized.logits(ids)) for ids in chunks])
    assert measured == pytest.approx(predicted, rel=0.3)


@pytest.mark.parametrize(
    ("text", "size"),
    [("500M", 500_000_000), ("4g", 4 * 10**9), ("4GiB", 4 * 2**30), ("1.1 GB", 1_100_000_000), ("123", 123)],
)
def test_sizes(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize(
    ("options", "phrase"),
    [
        (("--target-size", "big"), "is not a size"),
        (("--target-size", "0"), "above zero"),
        (("--target-bpw", "nan"), "above zero"),
        (("--target-size", "1M", "--target-bpw", 4), "cannot be used together"),
        (("--target-size", "1M", "--pure"), "--pure"),
        (("--target-size", "1M", "--imatrix", "m.gguf"), "has to run the model"),
        (("-o", "x", "--target-size", "1M", "--save-plan", "x"), "are both"),
    ],
)
def test_wrong_usage(gguf, tiny_gguf, options, phrase):
    assert gguf("quantize", tiny_gguf, *options, status=2).failed_with(phrase)
