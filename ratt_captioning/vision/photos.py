"""From a photo's file to its pixels, as a picture viewer shows them."""

import io
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import numpy as np
from PIL import ExifTags, ImageCms
from PIL import Image as PIL

MAX_PIXELS = 300_000_000  # a 200-megapixel phone photo passes
UNREADABLE = (Exception,)  # on a damaged file, Pillow's and PyAV's decoders raise errors of every kind
_UPRIGHT = {  # by EXIF's orientation
    2: PIL.Transpose.FLIP_LEFT_RIGHT,
    3: PIL.Transpose.ROTATE_180,
    4: PIL.Transpose.FLIP_TOP_BOTTOM,
    5: PIL.Transpose.TRANSPOSE,
    6: PIL.Transpose.ROTATE_270,
    7: PIL.Transpose.TRANSVERSE,
    8: PIL.Transpose.ROTATE_90,
}
_lock = threading.Lock()
_limits: list[int | None] = []  # an entry for each photo being read; the first is the limit that the caller had


@contextmanager
def _without_pillows_limit() -> Iterator[None]:
    """`open_photo` checks ours instead. Pillow's holds for the whole process, so it comes back after the last read."""
    with _lock:
        _limits.append(PIL.MAX_IMAGE_PIXELS)
        PIL.MAX_IMAGE_PIXELS = None
    try:
        yield
    finally:
        with _lock:
            PIL.MAX_IMAGE_PIXELS = _limits.pop()


@_without_pillows_limit()
def open_photo(path: str) -> PIL.Image:
    """Reads the header only."""
    try:
        photo = PIL.open(path)
    except PIL.UnidentifiedImageError:
        with open(path, "rb") as file:
            if not re.fullmatch(rb"(?s)....ftyp(hei[cxms]|hevc|mif1|msf1)", file.read(12)):
                raise
        if not find_spec("pillow_heif"):
            raise ValueError("reading a HEIC photo needs pillow-heif: pip install pillow-heif") from None
        import_module("pillow_heif").register_heif_opener()
        photo = PIL.open(path)
    if photo.width * photo.height > MAX_PIXELS:
        photo.close()
        raise ValueError(f"{photo.width}×{photo.height} pixels are over the limit of {MAX_PIXELS:,}")
    return photo


def _in_8_bits(pixels: np.ndarray) -> np.ndarray:
    """Cameras and scanners put 10, 12 or 14 bits into a 16-bit file, and only the brightest pixel tells how many."""
    bits = int(pixels.max()).bit_length()
    return (pixels >> (8 if bits > 14 else max(0, bits - 8))).astype(np.uint8)


def _deep_colour(path: str) -> PIL.Image:
    """Of 16 bits in several channels, Pillow keeps the high bytes alone."""
    import cv2

    pixels: Any = cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_UNCHANGED)  # blue, green, red and any alpha
    return PIL.fromarray(np.dstack([_in_8_bits(pixels[..., 2::-1]), (pixels[..., 3:] >> 8).astype(np.uint8)]))


@_without_pillows_limit()
def read_photo(path: str | PIL.Image, at_least: int = 0) -> PIL.Image:
    """As a picture viewer shows it: upright, in sRGB, and on white where it is transparent.

    Given the pixels that its sides need `at_least`, a JPEG is decoded smaller and faster.
    """
    with nullcontext(path) if isinstance(path, PIL.Image) else open_photo(path) as stored:
        if stored.mode == "F" or (stored.mode == "I" and stored.format != "PPM"):  # a 16-bit PGM opens as I
            raise ValueError("32-bit pixels have no fixed black and white; save the photo with 8 or 16 bits")
        if at_least:
            stored.draft(None, (at_least, at_least))
        layouts = str([tile.args for tile in getattr(stored, "tile", [])])
        is_deep = isinstance(path, str) and re.search(r"(RGB|A)(;16[BLN]'|', 65535)", layouts)
        stored.load()  # which turns a TIFF, as OpenCV does, and drops its tag
        photo = _deep_colour(str(path)) if is_deep else stored.copy()
        profile = stored.info.get("icc_profile")
        # Pillow's `exif_transpose` also writes all the other tags anew, and fails where one has the wrong type.
        turn = _UPRIGHT.get(stored.getexif().get(ExifTags.Base.Orientation, 1))
    photo = photo if turn is None else photo.transpose(turn)
    if photo.mode.startswith("I"):  # 16-bit grey, which `convert` would clip to white
        photo = PIL.fromarray(_in_8_bits(np.asarray(photo)))
    if photo.has_transparency_data:
        photo = PIL.alpha_composite(PIL.new("RGBA", photo.size, "white"), photo.convert("RGBA"))
    if photo.mode not in ("L", "CMYK", "RGB"):
        photo = photo.convert("RGB")
    if profile:
        with suppress(ImageCms.PyCMSError):  # viewers, too, pass over a profile that does not fit the pixels
            srgb = ImageCms.createProfile("sRGB")
            photo = ImageCms.profileToProfile(photo, io.BytesIO(profile), srgb, outputMode="RGB") or photo
    return photo if photo.mode == "RGB" else photo.convert("RGB")


def centre(photo: PIL.Image, short: int, crop: int) -> np.ndarray:
    """Scale the short side and crop the centre, as torchvision does: (crop, crop, 3) bytes."""
    width, height = (int(short * side / min(photo.size)) for side in photo.size)
    left, top = round((width - crop) / 2), round((height - crop) / 2)
    x, y = photo.width / width, photo.height / height
    box = (left * x, top * y, (left + crop) * x, (top + crop) * y)
    return np.asarray(photo.resize((crop, crop), PIL.Resampling.BILINEAR, box))
