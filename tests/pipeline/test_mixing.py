"""The shipped text is mixed into a user's that is short or narrow."""

from pathlib import Path

import pytest
from gguf import GGUFReader

import ggufkit
from fixtures.families import all_cases
from fixtures.retrieval import RERANKERS
from ggufkit import Calibration
from ggufkit.corpus.shipped import NAME, calibration_text, evaluation_text
from ggufkit.corpus.width import width_of
from ggufkit.format.reader import read_model
from ggufkit.pipeline.calibration import open_corpus, tokenize_corpus
from ggufkit.pipeline.mixing import NARROW, Amounts, choose_mix, in_turns, interleaved
from ggufkit.pipeline.quantize.quality_check import hold_out
from ggufkit.runtime.progress import Reporter
from ggufkit.vocab.llama_cpp.tokenizer import Tokenizer

COUNTING = " ".join(f"{number * 7919:,};" for number in range(3000))


@pytest.fixture(scope="module")
def model(tiny_gguf):
    return read_model(tiny_gguf)


def prepared(model, text, measures=True, best_effort=False, **options):
    events = []
    corpus = open_corpus(Calibration(strings=[text], **options), Reporter())
    data = tokenize_corpus(corpus, model, Reporter(events.append), measures=measures, best_effort=best_effort)
    return data, [event.text for event in events]


@pytest.mark.parametrize(
    ("own", "width", "limit", "expected"),
    [
        (64, 0.75, None, None),
        (10, 0.9, None, (10, 54)),
        (10, 0.5, None, (10, 54)),
        (40, 0.5, None, (40, 40)),
        (900, 0.5, None, (900, 256)),
        (16, 0.9, 16, None),
        (100, 0.9, 128, None),
        (15, 0.5, 15, (8, 7)),
        (12, 0.9, 16, (12, 4)),
        (12, 0.5, 16, (8, 8)),
        (3, 0.5, 16, (3, 13)),
        (900, 0.5, 900, (644, 256)),
        (1, 0.5, 1, None),
    ],
)
def test_the_amounts(own, width, limit, expected):
    mix = choose_mix([[0] * 8] * own, 1, Amounts(64 * 8, 8, 256, limit), lambda: width)
    assert (mix and (mix.own, mix.shipped)) == expected


def test_each_of_several_texts_keeps_a_chunk():
    mix = choose_mix([[0]] * 4, 3, Amounts(64, 1, 256, 4), lambda: 0.5)
    assert (mix.own, mix.shipped) == (3, 1)


@pytest.mark.parametrize(("own", "held"), [(32, 2), (4, 1), (3, 0)])
def test_the_check_takes_both_texts_but_little_of_a_short_one(own, held):
    chunks, mixed_in = interleaved([[0]] * own, [[1]] * 60)
    assert [[int(place in mixed_in)] for place in range(len(chunks))] == chunks
    assert [chunks[place] for place in in_turns([*range(len(chunks))][::-1], mixed_in)[:4]].count([0]) == held


@pytest.mark.slow
def test_width_tells_varied_text_from_text_of_one_kind(model):
    tokenizer = Tokenizer(model.metadata)
    code = Path(ggufkit.__file__).parent.joinpath("cli", "quantize.py").read_text("utf-8")
    texts = calibration_text()[-30_000:], evaluation_text(), code, COUNTING
    shipped, varied, one_file, numbers = (width_of([tokenizer.encode(text)], tokenizer) for text in texts)
    assert shipped == pytest.approx(1, abs=0.05)
    assert numbers < NARROW < varied and numbers < one_file < varied


@pytest.mark.slow
@pytest.mark.parametrize(("best_effort", "total"), [(False, 32), (True, 64)])
def test_a_short_text_is_topped_up_with_one_note(model, best_effort, total):
    data, [note] = prepared(model, "A few words.", best_effort=best_effort)
    [own] = prepared(model, "A few words.", measures=False)[0].chunks
    assert len(data.chunks) == total + 1 and own in data.chunks and data.datasets == ("strings", NAME)
    assert f"short ({len(own)} tokens)" in note and "--only-my-text" in note


@pytest.mark.slow
def test_only_a_narrow_text_gives_up_chunks_of_a_limit(model):
    data, [note] = prepared(model, COUNTING, chunks=8)
    exact, said = prepared(model, COUNTING, chunks=8, only_my_text=True)
    assert data.chunks[::2] == exact.chunks[:4] and len(data.chunks) == 8 and "narrow" in note
    assert (exact.datasets, said) == (("strings",), [])
    wide, said = prepared(model, evaluation_text(), chunks=8)
    assert (wide.datasets, said) == (("strings",), [])


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["bert", "t5", "reranker"])
def test_the_shipped_chunks_have_the_form_that_the_model_reads(kind, tmp_path):
    cases = all_cases() | {"reranker": RERANKERS["qwen3"]}
    save = next(make for name, make in cases.items() if name.startswith(kind))
    model = read_model(ggufkit.convert_model(save(tmp_path / "hf"), tmp_path / "m.gguf").path)
    data, _ = prepared(model, "0 0 1 0. " * 900, chunks=6, chunk_size=64)
    alone = tokenize_corpus(open_corpus(Calibration(chunks=3, chunk_size=64), Reporter()), model, Reporter())
    assert len(data.chunks) == 6 and [data.chunks[place] for place in sorted(data.mixed_in)] == alone.chunks


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "named"),
    [
        (("Q4_0", "--effort", "best"), f"mine.txt, {NAME}"),
        (("--target-bpw", 5), f"mine.txt, {NAME}"),
        (("Q4_0", "--calibrate"), "mine.txt"),
    ],
    ids=["best", "target", "plain"],
)
def test_the_file_names_the_texts_that_were_read(gguf, tiny_gguf, small_samples, options, named):
    Path("mine.txt").write_text("A few words.")
    done = gguf("quantize", tiny_gguf, *options, "-o", "q.gguf", "-f", "mine.txt", "-c", 64, "--chunks", 3)
    fields, is_mixed = GGUFReader("q.gguf").fields, NAME in named
    assert fields["quantize.imatrix.dataset"].contents() == named
    assert fields["quantize.imatrix.chunks_count"].contents() == (3 if is_mixed else 1)
    assert done.err.count("--only-my-text") == is_mixed


@pytest.mark.slow
@pytest.mark.parametrize(("characters", "held"), [(20, 0), (2600, 1)])
def test_the_check_scores_the_users_text_if_it_can_spare_a_chunk(model, characters, held):
    data, _ = prepared(model, COUNTING[:characters])
    own = [chunk for place, chunk in enumerate(data.chunks) if place not in data.mixed_in]
    assert sum(chunk in own for chunk in hold_out(data)[0].chunks) == held


def test_only_my_text_needs_a_text(gguf, tiny_gguf):
    assert gguf("quantize", tiny_gguf, "--target-bpw", 5, "--only-my-text", status=2).failed_with("with -f")
