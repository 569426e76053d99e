"""Users' images. Each is checked when found, and decoded again when used, so that few are in memory."""

import hashlib
import io
import stat
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from ggufkit.runtime.errors import GgufkitError, file_errors
from ggufkit.runtime.limits import IMAGE_ASPECT_RATIO, IMAGE_BYTES, IMAGE_PIXELS
from ggufkit.runtime.text import refuse_lfs_pointer

if TYPE_CHECKING:
    from PIL.Image import Image

Source: TypeAlias = "Path | bytes | Image"

# Pillow knows many more, and hands some of them to other programs, such as EPS to Ghostscript.
_FORMATS = {
    "JPEG": (".jpg", ".jpeg", ".jpe", ".jfif"),
    "PNG": (".png", ".apng"),
    "WEBP": (".webp",),
    "GIF": (".gif",),
    "BMP": (".bmp",),
    "TIFF": (".tif", ".tiff"),
    "PPM": (".ppm", ".pgm", ".pbm", ".pnm"),
    "AVIF": (".avif",),
}
SUFFIXES = tuple(suffix for suffixes in _FORMATS.values() for suffix in suffixes)
_ORIENTATION = 0x0112
# Pillow's name of what undoes each EXIF orientation. From 5 on, width and height change places.
_TURNS = {2: "FLIP_LEFT_RIGHT", 3: "ROTATE_180", 4: "FLIP_TOP_BOTTOM"}
_TURNS |= {5: "TRANSPOSE", 6: "ROTATE_270", 7: "TRANSVERSE", 8: "ROTATE_90"}
_FIRST_SIDEWAYS = 5
# By digest. A run reads a folder before the model is opened, and again after.
_checked_sizes: dict[str, tuple[int, int]] = {}


@dataclass(frozen=True)
class Picture:
    name: str  # for messages
    size: tuple[int, int]  # width and height, after EXIF rotation
    digest: str
    source: Source = field(repr=False, compare=False)

    @property
    def path(self) -> Path | None:
        """None if a record holds the image itself."""
        return self.source if isinstance(self.source, Path) else None

    @property
    def held_bytes(self) -> int:
        if isinstance(self.source, bytes):
            return len(self.source)
        return 0 if self.path else 4 * self.size[0] * self.size[1]

    def open(self) -> "Image":
        """In RGB and upright. Of an animation, the first frame."""
        from PIL.Image import Transpose

        with _opened(self.source, self.name) as image:
            image.load()
            turn, rgb = _TURNS.get(_orientation(image)), _rgb(image)
        return rgb.transpose(Transpose[turn]) if turn else rgb


def read_picture(source: Source, name: str) -> Picture:
    """Decodes it once, because only that shows whether it is whole."""
    with _opened(source, name) as image:
        if isinstance(source, Path):
            with source.open("rb") as file:
                digest = hashlib.file_digest(file, "sha256").hexdigest()
        elif isinstance(source, bytes):
            digest = hashlib.sha256(source).hexdigest()
        else:
            pixels = _rgb(image).tobytes()
            digest = hashlib.sha256(f"{image.size} {_orientation(image)}".encode() + pixels).hexdigest()
        if digest not in _checked_sizes:
            size = image.size
            # A JPEG can be checked at an eighth of its size. The caller's own image must stay as it is.
            reduced = image is not source and image.draft(None, (1, 1))
            image.load()
            width, height = size if reduced else image.size  # Pillow turns a TIFF as it loads it
            _checked_sizes[digest] = (
                (height, width) if _orientation(image) >= _FIRST_SIDEWAYS else (width, height)
            )
    return Picture(name, _checked_sizes[digest], digest, source)


@contextmanager
def _opened(source: Source, name: str) -> Iterator["Image"]:
    """With only its header read. What goes wrong in decoding it becomes an error that names it."""
    from PIL import Image, UnidentifiedImageError

    Image.init()
    formats = [kind for kind in _FORMATS if kind in Image.OPEN]
    try:
        with ExitStack() as stack:
            stack.enter_context(warnings.catch_warnings(action="ignore"))  # of sizes and of odd EXIF data
            if isinstance(source, Path | bytes):
                _check_file(source, name)
                file = io.BytesIO(source) if isinstance(source, bytes) else source
                source = stack.enter_context(Image.open(file, formats=formats))
            _check_size(*source.size, name)
            yield source
    except GgufkitError:
        raise
    except Image.DecompressionBombError as error:
        raise _too_large(name, "has too many pixels") from error
    except UnidentifiedImageError as error:
        raise GgufkitError(
            f"{name} is not an image, or its start is damaged.",
            f"These formats are read: {', '.join(formats)}.",
        ) from error
    except Exception as error:  # Pillow's decoders raise many kinds
        cause = str(error).rstrip(".") or type(error).__name__
        raise GgufkitError(f"{name} is damaged or cut short: {cause}.") from error


def _check_file(source: Path | bytes, name: str) -> None:
    if isinstance(source, bytes):
        length = len(source)
    else:
        with file_errors("read", source):
            status = source.stat()
            if not stat.S_ISREG(status.st_mode):  # a pipe or a device may never end
                raise GgufkitError(f"{name} is not an image file.")
            if length := status.st_size:
                with source.open("rb") as file:
                    refuse_lfs_pointer(source, file.read(100))
    if not length:
        raise GgufkitError(f"{name} is empty, so it is not an image.")
    if length > IMAGE_BYTES:
        raise GgufkitError(f"{name} has {length:,} bytes, which passes an image's limit of {IMAGE_BYTES:,}.")


def _check_size(width: int, height: int, name: str) -> None:
    if width * height > IMAGE_PIXELS:
        raise _too_large(name, f"has {width:,} by {height:,} pixels")
    if not 0 < max(width, height) <= IMAGE_ASPECT_RATIO * min(width, height):
        raise GgufkitError(
            f"{name} has {width:,} by {height:,} pixels, which passes the limit of "
            f"{IMAGE_ASPECT_RATIO} on an image's aspect ratio.",
            "Crop it, or leave it out.",
        )


def _too_large(name: str, fault: str) -> GgufkitError:
    return GgufkitError(
        f"{name} is too large: it {fault}, and the limit is {IMAGE_PIXELS:,} in all.",
        "Scale it down, or leave it out.",
    )


def _orientation(image: "Image") -> int:
    try:
        value = image.getexif().get(_ORIENTATION)
    except Exception:  # viewers show an image whose EXIF data is damaged
        return 1
    return value if isinstance(value, int) and value in _TURNS else 1


def _rgb(image: "Image") -> "Image":
    """Always a new image. Pillow's own conversion would clip 16 bits to 8, and show what alpha hides."""
    from PIL import Image

    if image.mode.startswith(("I", "F")):
        image = _eight_bits(image)
    if not image.has_transparency_data:
        return image.convert("RGB")
    colours = image if image.mode == "RGBA" else image.convert("RGBA")
    rgb = Image.new("RGB", image.size, "white")
    rgb.paste(colours, mask=colours)
    return rgb


def _eight_bits(image: "Image") -> "Image":
    """Modes I and F declare no range, so they get the smallest usual one that holds their values."""
    import numpy as np
    from PIL import Image

    values = np.nan_to_num(np.array(image, np.float32), copy=False, posinf=0, neginf=0)
    top = float(values.max())
    usual = {"F": (1, 255, 65535), "I": (255, 65535)}.get(image.mode, (65535,))
    values *= 255 / next((white for white in usual if top <= white), top)
    return Image.fromarray(values.clip(0, 255, out=values).round(out=values).astype(np.uint8))
