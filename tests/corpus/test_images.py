"""Image files as people have them, and folders of them."""

import json
import os
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

from ggufkit.corpus.image_samples import MAX_SAMPLES, read_image_samples
from ggufkit.corpus.images import read_picture
from ggufkit.runtime.errors import GgufkitError
from ggufkit.runtime.progress import Reporter

NOISE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (24, 40, 3), np.uint8))


def saved(path, image=NOISE, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, **options)
    return path


def read(*folders, events=None):
    return read_image_samples(folders, [], Reporter(([] if events is None else events).append))


def replies(folder):
    return {
        s.pictures[0].path.name: [m["content"] for m in s.conversation.messages[1:]] for s in read(folder)
    }


def png_header(width, height):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(bytes(99))) + chunk(b"IEND", b"")


@pytest.mark.parametrize(
    ("name", "image", "options", "colour"),
    [
        ("grey.JPG", Image.new("L", (5, 3), 90), {}, (90, 90, 90)),
        ("one bit.bmp", Image.new("1", (5, 3), 1), {}, (255, 255, 255)),
        ("palette.gif", Image.new("RGB", (5, 3), (9, 80, 200)), {}, (9, 80, 200)),
        ("clear.png", Image.new("P", (5, 3)), {"transparency": 0}, (255, 255, 255)),
        ("alpha.PNG", Image.new("RGBA", (5, 3), (255, 0, 0, 128)), {}, (255, 127, 127)),
        ("grey alpha.png", Image.new("LA", (5, 3), (0, 128)), {}, (127, 127, 127)),
        ("print.jpeg", Image.new("CMYK", (5, 3), (255, 0, 0, 0)), {}, (0, 255, 255)),
        ("deep.png", Image.fromarray(np.full((3, 5), 100 * 257, np.uint16)), {}, (100, 100, 100)),
        ("deep.tif", Image.fromarray(np.full((3, 5), 100 * 257, ">u2")), {}, (100, 100, 100)),
        ("float.tiff", Image.new("F", (5, 3), 0.2), {}, (51, 51, 51)),
        ("misnamed.jpg", Image.new("RGB", (5, 3), "red"), {"format": "PNG"}, (255, 0, 0)),
        (
            "moving.webp",
            Image.new("RGB", (5, 3), "red"),
            {"save_all": True, "append_images": [Image.new("RGB", (5, 3), "blue")], "lossless": True},
            (255, 0, 0),
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_any_mode_opens_as_it_looks(tmp_path, name, image, options, colour):
    path = saved(tmp_path / name, image, **options)
    [picture] = read(tmp_path)[0].pictures
    opened = picture.open()
    assert (picture.path, picture.size, opened.size, opened.mode) == (path, (5, 3), (5, 3), "RGB")
    assert opened.getpixel((1, 1)) == pytest.approx(colour, abs=2)


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tiff"])
def test_exif_rotation_is_undone(tmp_path, suffix):
    for orientation in range(1, 9):
        exif = Image.Exif()
        exif[0x0112] = orientation
        path = saved(tmp_path / f"turned.{suffix}", exif=exif)
        picture = read_picture(path, "turned")
        with path.open("rb") as file:
            upright = ImageOps.exif_transpose(Image.open(file))
        assert picture.size == upright.size == ((24, 40) if orientation > 4 else (40, 24))
        assert picture.open().tobytes() == upright.tobytes()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b"<html>Not found</html>", "is not an image"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 5 5\n", "is not an image"),
        (b"version https://git-lfs.github.com/spec/v1\n", "is a Git LFS pointer"),
        (png_header(50, 50), "is damaged or cut short"),
        (png_header(9000, 9000), "is too large: it has 9,000 by 9,000 pixels"),
        (png_header(100_000, 100_000), "is too large"),
        (png_header(5000, 2), "has 5,000 by 2 pixels, .* aspect ratio"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_image_is_named(tmp_path, content, cause):
    saved(tmp_path / "good.png")
    (tmp_path / "bad.png").write_bytes(content)
    with pytest.raises(GgufkitError, match=rf"bad\.png {cause}"):
        read(tmp_path)


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "gif", "bmp", "tif"])
def test_a_truncated_image_is_named(tmp_path, suffix):
    path = saved(tmp_path / f"half.{suffix}")
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 3 // 4])
    with pytest.raises(GgufkitError, match=rf"half\.{suffix} is (damaged|not an image)"):
        read(path)


def test_a_pipe_is_not_waited_for(tmp_path):
    os.mkfifo(tmp_path / "pipe.png")
    with pytest.raises(GgufkitError, match=r"pipe\.png is not an image file"):
        read(tmp_path)


def test_hidden_files_are_skipped_and_links_are_followed_once(tmp_path):
    for name in ("in/.hidden.png", "in/._a.png", "in/.cache/b.png", "in/__MACOSX/c.png", "in/phone.HEIC"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(b"junk")
    with pytest.raises(GgufkitError, match="in holds no images"):
        read(tmp_path / "in")
    with pytest.raises(GgufkitError, match=r"Cannot read .*absent"):
        read(tmp_path / "absent")
    saved(tmp_path / "elsewhere/a.png")
    (tmp_path / "in/link").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "in/loop").symlink_to(tmp_path / "in")
    events = []
    assert [s.pictures[0].path for s in read(tmp_path / "in", events=events)] == [tmp_path / "in/link/a.png"]
    assert "left out: phone.HEIC" in events[0].text


def test_the_first_few_are_spread_wherever_the_folder_is(tmp_path):
    for kind, count in (("cats", MAX_SAMPLES), ("dogs", 3)):
        for number in range(count):
            saved(tmp_path / f"a/{kind}/{number:03}.bmp", Image.new("L", (2, 2), number))
    samples = read(tmp_path / "a")
    names = [sample.pictures[0].path.relative_to(tmp_path / "a") for sample in samples]
    assert len(names) == MAX_SAMPLES
    assert sorted(name.parent.name for name in names[:4]) == ["cats", "cats", "dogs", "dogs"]
    assert max(int(name.stem) for name in names[:12]) > 100
    assert len({sample.conversation.messages[0]["content"] for sample in samples[:4]}) == 4
    moved = read((tmp_path / "a").rename(tmp_path / "b"))
    assert [s.pictures[0].digest for s in moved] == [s.pictures[0].digest for s in samples]
    assert len({s.pictures[0].digest for s in samples}) > 200


def test_captions_are_the_replies(tmp_path):
    for name in ("a.png", "b.JPG", "c.png", "lines/d.png", "table/e.png", "other/f.png"):
        saved(tmp_path / name)
    (tmp_path / "a.txt").write_text("A café.\r\n", "utf-16")
    (tmp_path / "b.JPG.TXT").write_text("A bee.")
    (tmp_path / "lines/metadata.jsonl").write_text(json.dumps({"file_name": "./d.png", "text": "A dog."}))
    (tmp_path / "table/metadata.csv").write_text('File_Name,Caption\r\ne.png,"An eel, wet."\r\n', "utf-8-sig")
    (tmp_path / "other/metadata.csv").write_text("camera,lens\nA,B\n")
    assert replies(tmp_path) == {
        "a.png": ["A café."],
        "b.JPG": ["A bee."],
        "c.png": [],
        "d.png": ["A dog."],
        "e.png": ["An eel, wet."],
        "f.png": [],
    }
    assert replies(tmp_path / "a.png") == {"a.png": ["A café."]}
