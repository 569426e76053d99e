"""Pasted command lines, bad input, and what reaches the terminal."""

import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from fixtures.readers import metadata_of
from ggufkit.cli.pasted import FLAGS


@pytest.fixture
def files(gguf, tiny_llama, tiny_gguf, text_file):
    shutil.copy(tiny_gguf, "m.gguf")
    shutil.copy(text_file, "text.txt")
    shutil.copytree(tiny_llama, "hf")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("line", "output", "key", "value"),
    [
        (
            "convert hf --outfile out.gguf --outtype=q8_0 --verbose --use-temp-file",
            "out.gguf",
            "general.file_type",
            7,
        ),
        ("convert --model-name Mine --vocab-only hf --outfile v.gguf", "v.gguf", "GGUF.tensor_count", 0),
        (
            "imatrix -m m.gguf -f text.txt -ngl 99 --output-frequency 10 -o imatrix.dat",
            "imatrix.dat",
            "imatrix.chunk_size",
            512,
        ),
        (
            "imatrix -m m.gguf -f text.txt -ofreq 10 -fa -c 64 --chunks 3 -b 64 -ub 64 --no-ppl",
            "imatrix.gguf",
            "imatrix.chunk_count",
            3,
        ),
        (
            "imatrix -fa on --model m.gguf --file text.txt --ctx_size 64 --chunk 1 --output-file i -t 1",
            "i",
            "imatrix.chunk_size",
            64,
        ),
        ("convert m.gguf --no-nextn --no_mmproj --outfile out.gguf", "out.gguf", "general.file_type", 1),
        ("quantize m.gguf out.gguf q4_k 2", "out.gguf", "general.file_type", 15),
        ("quantize --pure m.gguf out.gguf 17", "out.gguf", "general.file_type", 17),
        ("quantize --max-buffer-size 512 --no-mtp m*.gguf out.gguf Q8_0", "out.gguf", "general.file_type", 7),
        ("imatrix m.gguf -c 1k --chunks 1 -o i.gguf", "i.gguf", "imatrix.chunk_size", 1024),
        ("quantize m.gguf 15 2", "Tiny-1M-Q4_K_M.gguf", "general.file_type", 15),
        ("quantize m.gguf iq4_xs", "Tiny-1M-IQ4_XS.gguf", "general.file_type", 30),
    ],
)
def test_llama_cpps_command_lines_keep_their_meaning(gguf, files, line, output, key, value):
    outcome = gguf(*line.split())
    assert metadata_of(output)[key] == value
    assert ("Ignoring -ngl" in outcome.err) == ("-ngl" in line)


def test_every_flag_of_llama_quantize_and_llama_imatrix_is_accounted_for(gguf, llama):
    """Sampling flags are left aside: llama-imatrix lists them, and never samples."""
    for command in ("quantize", "imatrix"):
        usage = llama.run(f"llama-{command}", "--help", check=False).stdout
        usage = re.sub(r"----- sampling params.*----- example-specific", "", usage, flags=re.S)
        columns = re.findall(r"^ {0,2}((?:-[\w-]+,? *)+)", usage, re.M)
        theirs = {flag for column in columns for flag in re.findall(r"--?[a-zA-Z][\w-]*", column)}
        ours = {name for flag in FLAGS[command] for name in flag.names.split()} | {"-m", "--model"}
        ours |= set(re.findall(r"--?[a-z][\w-]*", gguf(command, "--help").out))
        assert len(theirs) > 10
        assert theirs - ours == set()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("line", "status", "cause"),
    [
        ("quantize absent.gguf Q4_K_M", 1, "absent.gguf does not exist"),
        ("quantize text.txt Q4_K_M", 1, "not a GGUF file"),
        ("quantize m.gguf Q9_K", 2, "Unknown type 'Q9_K'"),
        ("quantize m.gguf Q9_K 2", 2, "Unknown type 'Q9_K'"),
        ("quantize m.gguf out.gguf fast", 2, "Unknown type 'fast'"),
        ("quantize m.gguf out.gguf", 2, "type to quantize to is missing"),
        ("quantize m.gguf TQ2_0", 2, "llama-quantize --imatrix"),
        ("quantize absent.gguf IQ2_XS", 1, "IQ2_XS needs an importance matrix"),
        ("quantize m.gguf IQ3_XS", 1, "--calibrate"),
        ("quantize m.gguf Q4_0 --tensor-type ffn_up=iq1_m", 1, "blk.0.ffn_up.weight as IQ1_M needs"),
        ("quantize m.gguf Q2_K_S", 1, "--calibrate"),
        ("quantize m.gguf Q4_0 --calibrate --imatrix m.gguf", 2, "cannot be used together"),
        ("quantize m.gguf Q4_0 --chunks 3", 2, "--calibrate"),
        ("quantize m.gguf Q4_0 --tensor-type (=q8_0", 2, "regular expression"),
        ("quantize m.gguf Q4_0 --prune-layers 1", 2, "--prune-layers is not supported"),
        ("quantize m.gguf text.txt Q4_0", 1, "--force"),
        ("quantize m.gguf ./m.gguf Q4_0 --force", 1, "also an input"),
        ("quantize m.gguf absent/out.gguf Q4_0", 1, "no folder"),
        ("quantize m.gguf Q4_K_L", 2, "Q4_K_M --token-embedding-type q8_0 --output-tensor-type q8_0"),
        ("quantize m.gguf out.gguf UD-Q4_K_XL", 2, "--target-size SIZE"),
        ("quantize --imatrix i m.gguf --target-size 1M", 2, "`gguf quantize m.gguf --target-size 1000000`"),
        ("convert hf --mistral-format", 2, "Hugging Face's format"),
        ("convert *", 2, "matches several files"),
        ("convert hf -o hf/model.safetensors --force", 1, "also an input"),
        ("convert hf --outtype q4_k", 2, "gguf quantize"),
        ("convert hf/config.json", 1, "Pass its folder"),
        ("convert .", 1, "no config.json"),
        ("imatrix m.gguf -f text.txt -o text.txt --force", 1, "also an input"),
        ("imatrix m.gguf -f absent.txt", 1, "absent.txt"),
        ("imatrix m.gguf -f m.gguf", 1, "does not look like text"),
        ("imatrix m.gguf -f text.txt --from-chunk 99", 1, "no chunk 99"),
        ("imatrix m.gguf -ozzz", 2, "No such option"),
        ("imatrix", 2, "no model"),
        ("inspect hf", 1, "not a GGUF file"),
        ("inspect text.txt", 1, "not GGUF"),
    ],
)
def test_bad_input_gets_one_error_and_changes_nothing(gguf, files, line, status, cause):
    def snapshot():
        return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}

    before = snapshot()
    assert gguf(*line.split(), status=status).failed_with(cause)
    assert snapshot() == before


@pytest.mark.slow
@pytest.mark.parametrize(
    "line", ["quantize m.gguf Q8_0", "convert hf", "imatrix hf --chunks 1", "split m.gguf"]
)
def test_an_output_folder_is_created_but_not_by_a_dry_run_or_a_failure(gguf, files, line):
    command, model, *rest = [*line.split(), "-o", "new/deeper/"]
    gguf(command, model, *rest, "--dry-run")
    assert gguf(command, "absent.gguf", *rest, status=1).failed_with("absent.gguf")
    assert not Path("new").exists()
    gguf(command, model, *rest)
    assert len(list(Path("new/deeper").glob("*.gguf"))) == 1


def test_eval_expands_the_wildcards_that_a_windows_shell_leaves(gguf, files):
    shutil.copy("m.gguf", "n[1].gguf")
    scores = gguf("eval", "*.gguf", "--reference", "hf", "-c", 32, "--chunks", 1, "--json").json["files"]
    assert [score["path"] for score in scores] == ["m.gguf", "n[1].gguf"]


def test_a_file_of_rules_may_have_comments(gguf, files):
    Path("rules.txt").write_text(
        "# larger=q8_0 values\r\nattn_v=q8_0  # and keys\r\nattn_k=q6_k\r\n", "utf-8-sig"
    )
    made = gguf("quantize", "m.gguf", "Q4_0", "--tensor-type-file", "rules.txt", "--dry-run", "--json")
    types = {tensor["name"]: tensor["type"] for tensor in made.json["tensors"]}
    assert (types["blk.0.attn_v.weight"], types["blk.0.attn_k.weight"], made.err) == ("Q8_0", "Q6_K", "")


def test_an_input_is_known_under_any_name(gguf, files):
    Path("soft.gguf").symlink_to("m.gguf")
    Path("hard.gguf").hardlink_to("m.gguf")
    for name in ("soft.gguf", "hard.gguf"):
        assert gguf("quantize", "m.gguf", name, "Q4_0", "--force", status=1).failed_with("also an input")


def test_the_closing_message_gives_a_command_that_runs(gguf, llama, tiny_llama):
    outcome = gguf(
        "quantize", tiny_llama, "Q4_K_M", "-o", "my $(model)'s.gguf", "--override-kv", "general.name=str:x"
    )
    size = Path("my $(model)'s.gguf").stat().st_size
    assert (
        f"({size:,} bytes)" in outcome.out
        and "bits per weight" in outcome.out
        and "ollama create" in outcome.out
    )
    words = shlex.split(next(line for line in outcome.out.splitlines() if line.startswith("  llama-")))
    assert (llama.folder / words[0]).exists() and f"  llama-server -m {shlex.quote(words[2])}" in outcome.out
    assert llama.complete(words[2], "Hello").startswith("Hello")


def test_a_models_name_cannot_choose_the_folder(gguf, tiny_llama):
    gguf("convert", tiny_llama, "--model-name", "../-x/\x1b[2J 한글")
    assert [path.name for path in Path().iterdir()] == ["x-2J-한글-1M-BF16.gguf"]


def in_new_process(code, *arguments):
    command = [sys.executable, "-c", f"import sys, ggufkit.cli\n{code}", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | {"FORCE_COLOR": ""})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("line", "absent"),
    [
        ("--help", "torch numba numpy"),
        ("inspect m.gguf", "torch numba tokenizers"),
        ("inspect m.gguf --ctx 512 --vram 1GiB", "torch numba tokenizers"),
        ("edit m.gguf --vocab-from hf -o e.gguf", "torch numba"),
        ("convert hf", "torch numba huggingface_hub"),
        ("quantize hf Q4_0", "torch"),
    ],
)
def test_heavy_imports_are_late(files, line, absent):
    done = in_new_process("assert ggufkit.cli.run(sys.argv[1:]) == 0\nprint(*sys.modules)", *line.split())
    assert done.returncode == 0, done.stderr
    assert not set(absent.split()) & set(done.stdout.splitlines()[-1].split())
    assert "\x1b" not in done.stdout + done.stderr


@pytest.mark.slow
@pytest.mark.skipif(os.name == "nt", reason="needs POSIX signals and limits")
@pytest.mark.parametrize(
    ("mishap", "status"),
    [
        (f"os.kill(os.getpid(), {signal.SIGINT:d})", 130),
        (f"os.kill(os.getpid(), {signal.SIGTERM:d})", 143),
        ("resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))", 1),
    ],
)
def test_a_mishap_in_mid_write_leaves_the_earlier_file(files, mishap, status):
    Path("out").mkdir()
    Path("out/m.gguf").write_bytes(b"earlier")
    code = f"""
import os, resource, signal
from ggufkit.format.writer import Writer
signal.signal(signal.SIGINT, signal.default_int_handler)
put = Writer.put
def put_then_fail(self, name, *rest):
    put(self, name, *rest)
    if name == "blk.0.attn_q.weight":
        {mishap}
Writer.put = put_then_fail
ggufkit.cli.main()
"""
    done = in_new_process(code, "quantize", "m.gguf", "out/m.gguf", "F16", "--force")
    assert (done.returncode, "Traceback" in done.stderr) == (status, False), done.stderr
    assert [(path.name, path.read_bytes()) for path in Path("out").iterdir()] == [("m.gguf", b"earlier")]
