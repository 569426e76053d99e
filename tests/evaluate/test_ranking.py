"""The rules by which a file is beaten or recommended, and the words that say so."""

from pathlib import Path

import numpy as np
import pytest

from ggufkit.pipeline.advice import ranked, recommendation
from ggufkit.pipeline.results import Evaluation, FileScore

HARDNESS = np.array([0.3, 2.0, 0.7, 1.0, 0.4, 1.6])  # of each chunk, for every file alike
FIELDS = {
    "KL divergence": lambda error: {"divergence": error},
    "cosine": lambda error: {"cosine": 1 - error},
    "rank agreement": lambda error: {"score_error": error},
}


def evaluation(metric="KL divergence", **files):
    """Each file is its size in MB, and its mean error, or its error on each chunk, or None."""

    def score(name, size, error):
        facts = Path(name), int(size * 10**6), 4.0
        if error is None:
            return FileScore(*facts, False)
        each = error * HARDNESS if np.isscalar(error) else np.array(error)
        return FileScore(*facts, True, chunk_errors=tuple(each), **FIELDS[metric](each.mean()))

    scores = tuple(score(name, *file) for name, file in files.items())
    return ranked(Evaluation("source", None, scores, 1000, 6, 512, ("text",), metric=metric))


def beaten(result):
    return {file.path.name: file.beaten_by.name for file in result.files if file.beaten_by}


def advice(result):
    return " ".join(recommendation(result, lambda file: file.path.name))


def test_llama_3s_published_scores_give_the_usual_advice():
    result = evaluation(
        Q8_0=(7960, 0.0014),
        Q6_K=(6140, 0.0055),
        Q5_1=(5650, 0.018),
        Q5_K_M=(5330, 0.0108),
        Q4_K_M=(4580, 0.028),
        Q4_0=(4340, 0.072),
        IQ4_XS=(4140, 0.036),
        Q3_K_M=(3740, 0.084),
        IQ2_M=(2740, 0.326),
    )
    assert beaten(result) == {"Q5_1": "Q5_K_M", "Q4_0": "IQ4_XS"} and result.recommended.name == "IQ4_XS"
    qualities = " ".join(file.quality for file in result.files)
    assert qualities == "excellent excellent good good good fair good fair poor"
    take, more, less = recommendation(result, lambda file: file.path.name)
    assert (
        "Take IQ4_XS " in take and "more memory, take Q6_K " in more and "less memory, take Q3_K_M " in less
    )


@pytest.mark.parametrize(
    ("small", "large", "is_beaten"),
    [
        (0.030, 0.031, True),  # far less than the chunks differ, but on each of them
        ([0.03, 0.05, 0.02, 0.04], [0.04, 0.04, 0.03, 0.045], False),
        ([0.03, 0.05, 0.02, 0.04], [0.03, 0.05, 0.02, 0.4], False),  # one chunk carries it all
        ([0.03, 0.05], [0.034, 0.056], False),  # five standard errors are too few from two chunks
        ([0.03, 0.05], [0.05, 0.2], True),
        ([0.03], [0.04], False),
        ([0.03], [0.06], True),
        (0.03, 0.03, False),
        (0.0, 0.0, True),  # F32 beside the source's own BF16
        (4e-7, 0.0, True),
    ],
)
def test_only_a_gap_beyond_the_noise_is_marked(small, large, is_beaten):
    assert beaten(evaluation(small=(100, small), large=(110, large))) == (
        {"large": "small"} if is_beaten else {}
    )


def test_a_longer_header_makes_no_larger_file():
    result = evaluation(plain=(100, 0.04), best=(100.001, 0.02), twin=(100.001, 0.02), larger=(101, 0.01))
    assert beaten(result) == {"plain": "best"} and result.recommended.name == "best"


def test_chance_seldom_marks_one_of_two_equal_files():
    noise = np.random.default_rng(0).lognormal(0, 0.1, (400, 2, 6)) * 0.03 * HARDNESS
    marks = sum(bool(beaten(evaluation(a=(100, a), b=(110, b)))) for a, b in noise)
    assert 0 < marks < 20


@pytest.mark.parametrize(
    ("files", "recommended", "words"),
    [
        ({"a": (1, 0.15), "b": (2, 0.08)}, "b", "Take b (1.9 MiB). Its quality is only fair"),
        ({"a": (1, 0.04), "b": (2, 0.02)}, "a", "take b (1.9 MiB), which scores best"),
        ({"a": (1, 0.9), "b": (2, 0.3)}, None, "all is poor. The closest to the source is b"),
        ({"a": (1, 0.03)}, "a", "one file, of 976.6 KiB. Its quality is good."),
        ({"a": (1, 0.3)}, None, "poor, so it is not recommended"),
        ({"a": (1, None), "b": (2, 0.001)}, "b", "Take b"),
        ({"a": (1, None)}, None, "NaN"),
    ],
)
def test_the_advice_is_honest_where_there_is_little_choice(files, recommended, words):
    result = evaluation(**files)
    assert result.recommended == (recommended and Path(recommended)) and words in advice(result)


@pytest.mark.parametrize(("metric", "errors"), [("cosine", (0.02, 0.004)), ("rank agreement", (0.3, 0.07))])
def test_other_metrics_have_bands_of_their_own(metric, errors):
    result = evaluation(metric, a=(1, errors[0]), b=(2, errors[1]), c=(3, errors[0]))
    assert [file.quality for file in result.files] == ["fair", "good", "fair"]
    assert beaten(result) == {"c": "b"} and result.recommended.name == "b"
