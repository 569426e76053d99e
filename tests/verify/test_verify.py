"""`gguf verify` on clean files and on a file made with each fault; `gguf edit` and `gguf tokenize`."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from tokenizers import Tokenizer

import ggufkit
from fixtures.checkpoints import save_checkpoint
from fixtures.readers import bytes_of
from fixtures.rewriting import altered
from fixtures.tokenizers import KOREAN, save_korean_extended
from ggufkit.format.metadata import Value, ValueType, f32, numbers, string, strings
from ggufkit.format.model import TensorType, array_tensor
from ggufkit.format.reader import read_model

KEY = "tokenizer.ggml."
Q = "blk.0.attn_q.weight"


@pytest.fixture(scope="module")
def korean(tmp_path_factory):
    return save_checkpoint(tmp_path_factory.mktemp("korean"), tokenizer=save_korean_extended)


@pytest.fixture(scope="module")
def korean_gguf(korean, tmp_path_factory):
    return ggufkit.convert_model(korean, tmp_path_factory.mktemp("converted")).path


def equal_scores(file):
    count = len(read_model(file).metadata[KEY + "tokens"].data)
    return altered(file, {KEY + "scores": numbers(ValueType.FLOAT32, [-1000] * count)})


def checklist(gguf, *arguments, status=0):
    document = gguf("verify", *arguments, "--json", status=status).json
    assert document["passed"] == (status == 0)
    return {check["name"]: (check["status"], check["detail"]) for check in document["checks"]}


def failures(gguf, *arguments, status=1):
    checks = checklist(gguf, *arguments, status=status)
    return {name: detail for name, (result, detail) in checks.items() if result == "failed"}


@pytest.mark.slow
def test_a_korean_model_goes_through_every_step(gguf, llama, korean, korean_gguf):
    Path("korean.txt").write_text(KOREAN * 8, encoding="utf-8")
    gguf("imatrix", korean_gguf, "-f", "korean.txt", "-c", 64, "-o", "m.gguf")
    gguf("quantize", korean_gguf, "q.gguf", "Q4_K_M", "--imatrix", "m.gguf")
    written = llama.complete("q.gguf", "안녕하세요").strip()
    assert written.startswith("안녕하세요") and written != "안녕하세요"
    checks = checklist(gguf, "q.gguf", "--source", korean)
    ran = (
        "token parity",
        "tensors against the source",
        "logits",
        "llama.cpp tokenizes",
        "llama.cpp loads and runs",
    )
    assert [checks[name][0] for name in ran] == ["passed"] * len(ran), checks


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["Q2_K", "IQ3_S", "Q4_K_M", "Q8_0", "BF16"])
def test_llama_quantizes_files_pass(gguf, llama, tiny_llama, tiny_gguf, preset):
    llama.run("llama-quantize", tiny_gguf, "q.gguf", preset)
    assert failures(gguf, "q.gguf", "--source", tiny_llama, status=0) == {}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keys", "check", "cause"),
    [
        ({"llama.block_count": Value(ValueType.UINT64, 2)}, "loader's rules", "llama.block_count is UINT64"),
        ({"llama.context_length": None}, "loader's rules", "llama.context_length is missing"),
        ({"llama.attention.layer_norm_rms_epsilon": None}, "family's keys and tensors", "epsilon"),
        ({"llama.attention.head_count": None}, "family's keys and tensors", "head_count"),
        ({KEY + "pre": None}, "pre-tokenizer", "pre is missing"),
        ({KEY + "tokens": strings(map(str, range(9)))}, "vocabulary size", "9 tokens"),
    ],
)
def test_faulty_keys_fail_by_name(gguf, tiny_gguf, keys, check, cause):
    assert cause in failures(gguf, altered(tiny_gguf, keys))[check]


@pytest.mark.slow
def test_faulty_tensors_fail_by_name(gguf, llama, tiny_gguf):
    family = "family's keys and tensors"
    found = failures(gguf, altered(tiny_gguf, tensors={Q: None}))
    assert Q in found[family] and Q in found["llama.cpp loads and runs"]
    assert (
        "spare"
        in failures(gguf, altered(tiny_gguf, tensors={"spare": array_tensor("spare", np.ones(4))}))[family]
    )
    assert (
        "[4, 256]"
        in failures(gguf, altered(tiny_gguf, tensors={Q: array_tensor(Q, np.ones((4, 256)))}))[family]
    )
    broken = array_tensor(Q, np.where(np.eye(256)[100, :, None] * np.eye(256), np.nan, 0))
    assert Q in failures(gguf, altered(tiny_gguf, tensors={Q: broken}))["finite values"]
    norm = replace(array_tensor("output_norm.weight", np.ones(128)), shape=(256,), type=TensorType.F16)
    assert "F32" in failures(gguf, altered(tiny_gguf, tensors={norm.name: norm}))["loader's rules"]


def test_llama_cpps_reason_is_given_even_if_its_log_is_lost(gguf, llama, tiny_gguf, tmp_path):
    """As on a busy machine, where the program exits before its log thread has run."""
    silent = tmp_path / "llama-completion"
    silent.write_text("#!/bin/sh\necho 'main: llama backend init' >&2\nexit 1\n")
    silent.chmod(0o755)
    (tmp_path / "llama-bench").symlink_to(Path(llama.folder, "llama-bench"))

    def reason(file):
        return failures(gguf, file, "--llama-cpp", tmp_path)["llama.cpp loads and runs"]

    assert f"missing tensor '{Q}'" in reason(altered(tiny_gguf, tensors={Q: None}))
    assert reason(tiny_gguf) == "llama-completion ended with status 1: main: llama backend init"


def test_a_cut_file_fails_and_a_missing_one_is_an_error(gguf, tiny_gguf):
    Path("cut.gguf").write_bytes(tiny_gguf.read_bytes()[:-1000])
    assert "cut short" in failures(gguf, "cut.gguf")["loader's rules"]
    assert gguf("verify", "absent.gguf", status=1).failed_with("does not exist")


def test_sentencepiece_labelled_gpt2_fails(gguf, korean_gguf):
    file = altered(korean_gguf, {KEY + "model": string("gpt2"), KEY + "merges": strings(["▁ t"])})
    assert "labelled gpt2" in failures(gguf, file)["vocabulary kind"]


@pytest.mark.slow
def test_chat_faults_fail(gguf, korean_gguf):
    def with_template(template, status=1):
        file = altered(korean_gguf, {"tokenizer.chat_template": string(template)})
        return failures(gguf, file, status=status)

    turns = "{% for m in messages %}{{ m.content }}END{% endfor %}"
    assert with_template("{{ bos_token }}" + turns.replace("END", "</s>"), status=0) == {}
    assert "doubled" in with_template("{{ bos_token }}" * 2 + turns.replace("END", "</s>"))["single BOS"]
    assert "does not stop" in with_template(turns.replace("END", "<|turn|>"))["end of turn stops"]


@pytest.mark.slow
def test_only_the_source_shows_wrong_weights_and_settings(gguf, tiny_llama, tiny_gguf):
    rows = read_model(tiny_gguf).tensors[Q].values()
    unpermuted = altered(
        tiny_gguf, tensors={Q: array_tensor(Q, rows.reshape(4, 32, 2, 256).swapaxes(1, 2).reshape(256, 256))}
    )
    assert failures(gguf, unpermuted, status=0) == {}
    found = failures(gguf, unpermuted, "--source", tiny_llama)
    assert (
        found.keys() == {"tensors against the source", "logits"} and Q in found["tensors against the source"]
    )
    assert failures(
        gguf, altered(tiny_gguf, {"llama.rope.freq_base": f32(5e5)}), "--source", tiny_llama
    ).keys() == {"logits"}


@pytest.mark.slow
def test_repair_makes_the_equal_scores_file_pass(gguf, korean, korean_gguf):
    gguf("quantize", korean_gguf, "q.gguf", "Q4_K_M")
    broken = equal_scores(Path("q.gguf"))
    assert "equal scores" in failures(gguf, broken)["SentencePiece scores"]
    assert "where the source has" in failures(gguf, broken, "--source", korean)["token parity"]
    for source in (korean, korean_gguf):
        gguf("edit", broken, "--vocab-from", source, "-o", "repaired.gguf", "--force")
        assert failures(gguf, "repaired.gguf", "--source", source, status=0) == {}
        assert bytes_of("repaired.gguf") == bytes_of("q.gguf")
    assert gguf("edit", broken, "--vocab-from", korean, "-o", broken, "--force", status=1).failed_with(
        "also an input"
    )


def test_what_could_not_run_is_not_shown_as_passed(gguf, tiny_gguf, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", "")
    checks = checklist(gguf, altered(tiny_gguf, {"general.architecture": string("unheard-of")}))
    for name in (
        "family's keys and tensors",
        "token parity",
        "logits",
        "llama.cpp tokenizes",
        "llama.cpp loads and runs",
    ):
        assert checks[name][0] == "not run"
    assert gguf("verify", tiny_gguf, "--llama-cpp", tmp_path, status=1).failed_with(
        "none of llama.cpp's programs"
    )


def test_llama_cpp_can_be_given_as_a_folder(gguf, llama, tiny_gguf, monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert "passed   llama.cpp loads and runs" in gguf("verify", tiny_gguf, "--llama-cpp", llama.folder).out


def test_tokenize_needs_only_the_file(gguf, korean, korean_gguf):
    text = "안녕하세요, world\x1b 😀"
    expected = Tokenizer.from_file(str(korean / "tokenizer.json")).encode(text)
    tokens = gguf("tokenize", korean_gguf, text, "--json").json
    assert (tokens["ids"], tokens["pieces"]) == (expected.ids, expected.tokens)
    table = gguf("tokenize", korean_gguf, text).out
    assert [int(line.split()[0]) for line in table.splitlines()[1:]] == expected.ids
    assert "\x1b" not in table
