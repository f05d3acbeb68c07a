"""Decode image files to pixels, with Pillow. This runs in threads, on the driver and on executors."""

from __future__ import annotations

import io
import platform
import re
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa

from .._base.errors import ElementError
from .._base.extras import import_extra
from .._base.memory import empty

T = TypeVar("T")
Size = tuple[int, int]  # the height and the width

MAX_PIXELS = 1 << 28  # A phone's largest photos have 200 million.
CHANNELS = {"L": 1, "RGB": 3, "RGBA": 4}

# Regular expressions for the first bytes of an image file.
SIGNATURES = {
    "PNG": r"^\x89PNG\r\n\x1a\n",
    "JPEG": r"^\xff\xd8\xff[\xc0-\xfe]",
    "GIF": "^GIF8[79]a",
    "WebP": "(?s)^RIFF....WEBP",
    "TIFF": r"^(II\*\x00|MM\x00\*)",
    "BMP": r"(?s)^BM....\x00{4}..\x00\x00[\x0c\x28\x6c\x7c]\x00{3}",
}
SIGNATURE_BYTES = 32
PILLOW_NAMES = {"JPEG": "Jpeg", "PNG": "Png", "WebP": "WebP"}  # of the formats that are decoded

EXIF_ORIENTATION = 0x0112
TRANSPOSES = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_270",
    7: "TRANSVERSE",
    8: "ROTATE_90",
}
SIDEWAYS = (5, 6, 7, 8)
REPLACE = "Replace the file, or filter its row out."


class BadImage(Exception):
    """Its arguments are the problem and the fix, as for `ElementError`."""


class RawImage(NamedTuple):
    """Pixels as Spark's `image` source gives them: row by row, as grey, BGR or BGRA."""

    height: int
    width: int
    channels: int
    data: memoryview


Encoded = memoryview | RawImage


def pillow(module: str = "Image") -> Any:
    return import_extra(f"PIL.{module}", "images")


def for_each_image(function: Callable[[int], T], count: int) -> list[T]:
    """Call `function` on each index, in threads. Raises `ElementError` for the first image that is bad."""

    def call(index: int) -> T:
        try:
            return function(index)
        except BadImage as error:
            raise ElementError(index, *error.args) from None

    threads = min(pa.cpu_count(), count)  # This follows OMP_NUM_THREADS, which Spark sets to a task's cores.
    if threads <= 1:
        return list(map(call, range(count)))
    with ThreadPoolExecutor(threads, "tensorspan-decode") as pool:
        return list(pool.map(call, range(count)))


def decode_all(images: Sequence[Encoded], size: Size, channels: int, *, resizes: bool = True) -> np.ndarray:
    """Return uint8 `(n, height, width, channels)`. Unless it `resizes`, an image of another size is an error."""
    pixels = empty((len(images), *size, channels), np.uint8)

    def decode(index: int) -> None:
        image = load(images[index], channels, size if resizes else None)
        if not resizes:
            check_size(image, size)
        scaled = _scaled_and_cropped(image, size)
        pixels[index] = np.frombuffer(scaled.tobytes(), np.uint8).reshape(pixels.shape[1:])

    for_each_image(decode, len(images))
    return pixels


def load(encoded: Encoded, channels: int, min_size: Size | None = None) -> Any:
    """Decode one image to an upright Pillow image. A JPEG may come out smaller, but not smaller than `min_size`."""
    (mode,) = [mode for mode, count in CHANNELS.items() if count == channels]
    if isinstance(encoded, RawImage):
        return _in_mode(_from_raw(encoded), mode)
    format = _format_of(encoded)
    name = PILLOW_NAMES[format]
    image_file = getattr(pillow(f"{name}ImagePlugin"), f"{name}ImageFile")
    try:
        image = image_file(io.BytesIO(encoded))
        _check_header(image)
        orientation = image.getexif().get(EXIF_ORIENTATION)
        if min_size:
            image.draft(None, min_size if orientation in SIDEWAYS else min_size[::-1])
        image.decodermaxblock = len(encoded)  # One call decodes all of it, without the GIL.
        image.load()
    except (BadImage, MemoryError):
        raise
    except Exception as error:  # Pillow raises errors of many classes for a damaged file.
        raise BadImage(f"holds a {format} file that is cut or damaged ({error})", REPLACE) from None
    if orientation in TRANSPOSES:
        image = image.transpose(pillow().Transpose[TRANSPOSES[orientation]])
    return _in_mode(image, mode)


def check_size(image: Any, size: Size) -> None:
    if (image.height, image.width) != size:
        raise BadImage(*other_size_message((image.height, image.width), size))


def other_size_message(size: Size, earlier_size: Size) -> tuple[str, str]:
    problem = "has images of {} x {} pixels, and then one of {} x {}".format(*earlier_size, *size)
    return problem, "Scale and crop all to one size, as with Image(size=(224, 224))."


def as_png(image: Any) -> memoryview:
    file = io.BytesIO()
    image.save(file, "PNG", compress_level=1)
    return file.getbuffer()


def _format_of(file: memoryview) -> str:
    start = bytes(file[:SIGNATURE_BYTES])
    for format, signature in SIGNATURES.items():
        if re.match(signature.encode(), start):
            if format not in PILLOW_NAMES:
                raise BadImage(f"holds a {format} file", "Convert it to JPEG, PNG or WebP, or filter its row out.")
            return format
    raise BadImage(
        f"holds no JPEG, PNG or WebP file, but {len(file):,} bytes that begin with {start[:12]!r},",
        f"{REPLACE} For raw pixels, use Tensor(shape=...).",
    )


def _check_header(image: Any) -> None:
    if image.width * image.height > MAX_PIXELS:
        raise BadImage(
            f"has an image of {image.height:,} x {image.width:,} pixels, and the limit is {MAX_PIXELS:,},",
            "Scale it down or cut it into tiles first, or filter its row out.",
        )
    if getattr(image, "is_animated", False):
        raise BadImage("holds an animation", "Store each frame in a row of its own, or filter its row out.")


def _from_raw(raw: RawImage) -> Any:
    modes = {1: ("L", "L"), 3: ("RGB", "BGR"), 4: ("RGBA", "BGRA")}
    if raw.channels not in modes or min(raw[:2]) < 1 or len(raw.data) != raw.height * raw.width * raw.channels:
        raise BadImage(
            "has an image that Spark could not decode",
            "Read the files with the source binaryFile, or leave such files out with the option dropInvalid.",
        )
    mode, raw_mode = modes[raw.channels]
    return pillow().frombytes(mode, (raw.width, raw.height), bytes(raw.data), "raw", raw_mode)


def _in_mode(image: Any, mode: str) -> Any:
    if image.mode.startswith("I"):  # Pillow would clip 16-bit grey. For colours it takes the high byte, too.
        image = pillow().fromarray((np.asarray(image) >> 8).astype(np.uint8))
    elif image.mode == "P":  # A palette's colours may be partly transparent.
        image = image.convert("RGBA")
    return image if image.mode == mode else image.convert(mode)


def _scaled_and_cropped(image: Any, size: Size) -> Any:
    """Scale the largest centred part of the image that has the proportions of `size`."""
    height, width = size
    if (image.height, image.width) == size:
        return image
    if platform.machine() == "aarch64":  # The library below has no wheel for Linux on ARM.
        return pillow("ImageOps").fit(image, (width, height), pillow().Resampling.BILINEAR)
    # This gives Pillow's values to within rounding, several times as fast, and the same on every x86-64 processor.
    resizer = import_extra("cykooz_resizer", "images")
    bilinear = resizer.ResizeAlg.convolution(resizer.FilterType.bilinear)
    scaled = pillow().new(image.mode, (width, height), None)
    resizer.Resizer().resize_pil(image, scaled, resizer.ResizeOptions(bilinear, fit_into_destination=True))
    return scaled
