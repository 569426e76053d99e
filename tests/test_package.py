import subprocess
import sys
import zipfile
from pathlib import Path

import ggufkit

ROOT = Path(__file__).parents[1]


def test_the_wheel_holds_every_source_file(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True
    )
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        packed = {name for name in wheel.namelist() if ".dist-info/" not in name}
    homes = {ROOT / "src": ROOT / "src/ggufkit"} | {
        ROOT / stage: ROOT / stage for stage in ("convert", "imatrix", "quantize", "vocab")
    }
    expected = {
        f"ggufkit/{path.relative_to(ROOT / 'src/ggufkit' if home.name == 'src' else ROOT).as_posix()}"
        for home, folder in homes.items()
        for path in folder.rglob("*")
        if path.is_file() and "__pycache__" not in path.parts
    }
    assert packed == expected


def test_every_public_name_is_there_and_in_the_manual():
    manual = (ROOT / "docs/python-api.md").read_text(encoding="utf-8")
    for name in ggufkit.__all__:
        assert getattr(ggufkit, name).__name__ == name
        assert f"`{name}" in manual


def test_the_api_prints_nothing(tiny_llama, tmp_path, capfd):
    events = []
    calibration = ggufkit.Calibration(chunks=1)
    made = ggufkit.quantize_model(
        tiny_llama, "Q4_K_M", tmp_path, calibrate=calibration, on_event=events.append
    )
    assert ggufkit.verify_file(made.path, source=tiny_llama).passed
    assert capfd.readouterr() == ("", "")
    finished = [
        event.task for event in events if isinstance(event, ggufkit.Progress) and event.done == event.total
    ]
    assert finished == ["Calibrating", "Quantizing to Q4_K_M"]
