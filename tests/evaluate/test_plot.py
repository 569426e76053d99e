import math
import sys
from itertools import combinations
from pathlib import Path

import matplotlib
import pytest

from ggufkit.evaluate.plot import Point, draw, write_plot
from ggufkit.evaluate.ranking import BANDS
from ggufkit.pipeline.score_plot import short_names
from ggufkit.storage.output import Output

MIB = 2**20
# The presets of a small model lie close together, and two files may coincide.
CROWD = [
    Point(f"Q{index}_K_M-calibrated", (88 + size) * MIB, divergence, divergence / 20)
    for index, (size, divergence) in enumerate(
        [(0, 0.2), (0, 0.2), (1, 0.19), (4, 0.12), (5, 0.11), (5, 0.1), (12, 0.05), (13, 0.05), (50, 0.001)]
    )
]


@pytest.mark.slow
def test_labels_cover_neither_points_nor_each_other():
    (axes,) = draw({"ours": CROWD[::2], "theirs": CROWD[1::2]}, joined=True).axes
    boxes = [text.get_window_extent() for text in axes.texts]
    spots = axes.transData.transform([(point.size / MIB, point.divergence) for point in CROWD])
    assert sorted(text.get_text() for text in axes.texts) == [point.label for point in CROWD]
    assert not any(a.overlaps(b) for a, b in combinations([*boxes, axes.get_legend().get_window_extent()], 2))
    assert not any(box.count_contains(spots) for box in boxes)
    assert all(axes.get_window_extent().count_contains(box.corners()) == 4 for box in boxes)
    assert [text.get_text() for text in axes.get_legend().texts] == ["ours", "theirs"]
    assert (axes.get_yscale(), len(axes.containers)) == ("log", len(CROWD))


@pytest.mark.slow
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("others", [[], CROWD[:1]])
def test_what_a_log_scale_cannot_show_is_named(others):
    figure = draw({"": [Point("same", MIB, 0.0, 0.0), Point("broken", MIB, math.nan), *others]})
    assert figure.get_supxlabel().splitlines() == [
        "Not drawn: same (the same as the reference)",
        "Not drawn: broken (its logits are not finite)",
    ]
    assert len(figure.axes[0].texts) == len(others)


@pytest.mark.slow
@pytest.mark.parametrize(("divergence", "names"), [(0.001, "excellent good"), (3, "fair poor")])
def test_the_nearest_other_band_comes_into_view(divergence, names):
    bands = BANDS["KL divergence"]
    (axes,) = draw({"": [Point("only", MIB, divergence, mark="recommended")]}, bands=bands).axes
    labels = axes.child_axes[0].get_yticklabels()
    assert [label.get_text() for label in labels] == names.split()
    below, above = (label.get_position()[1] for label in labels)
    assert below < bands[names.split()[0]] < above
    assert [line.get_marker() for line in axes.lines if line.get_markevery() != []] == ["*"]


@pytest.mark.filterwarnings("error")
def test_names_stay_plain_text(tmp_path, capfd):
    name = "$\\nothing^$ 한글 \x1b\udcff"
    series = {name: [Point(name, MIB, 0.1), Point(name, MIB, 0)], "_other": [Point("", 2 * MIB, 0.01, 0.5)]}
    write_plot(series, Output(tmp_path / "plot.svg"), title=name)
    picture = (tmp_path / "plot.svg").read_text(encoding="utf-8")
    assert picture.count("<!-- $\\nothing^$") == 3 and "\\x1b\\udcff" in picture and "_other" in picture
    assert capfd.readouterr() == ("", "")


@pytest.mark.slow
@pytest.mark.parametrize("suffix", ["png", "svg", "pdf"])
def test_the_callers_settings_neither_matter_nor_change(tmp_path, suffix):
    first, second = tmp_path / f"a.{suffix}", tmp_path / f"b.{suffix}"
    write_plot({"": CROWD[:1]}, Output(first))
    with matplotlib.rc_context({"text.usetex": True, "font.size": 30, "savefig.dpi": 20}):
        before = matplotlib.rcParams.copy()
        write_plot({"": CROWD[:1]}, Output(second))
        assert dict.items(matplotlib.rcParams) == dict.items(before)
    assert first.read_bytes() == second.read_bytes()
    assert sorted(tmp_path.iterdir()) == [first, second]


def test_without_matplotlib_the_error_names_the_extra(gguf, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    outcome = gguf("eval", "m.gguf", "--reference", "m.gguf", "--plot", "plot.png", status=1)
    assert outcome.failed_with('pip install ".[plot]"')


@pytest.mark.parametrize(
    ("paths", "labels"),
    [
        ("Tiny-1M-Q4_K_M.gguf Tiny-1M-Q4_K_S.gguf", "Q4_K_M Q4_K_S"),
        ("tiny.Q4_0.gguf tiny.Q8_0.gguf", "Q4_0 Q8_0"),
        ("tiny-4.25bpw.gguf tiny-4.5bpw.gguf", "4.25bpw 4.5bpw"),
        ("tiny-Q4_0.gguf tiny-Q4_0-best.gguf", "Q4_0 Q4_0-best"),
        ("out/fast/Q4_0.gguf out/best/Q4_0.gguf", "fast/Q4_0 best/Q4_0"),
        ("tiny-Q4_0.gguf tiny-Q8_0-00001-of-00002.gguf", "Q4_0 Q8_0"),
        ("out/tiny-Q4_0.gguf", "tiny-Q4_0"),
    ],
)
def test_labels_keep_what_tells_files_apart(paths, labels):
    assert short_names([Path(path) for path in paths.split()]) == labels.split()
