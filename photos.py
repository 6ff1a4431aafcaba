"""From a photo's file to its pixels, as a picture viewer shows them."""

import io
from contextlib import nullcontext, suppress

import numpy as np
from PIL import Image as PIL
from PIL import ImageCms, ImageOps

MAX_PIXELS = 300_000_000  # a 200-megapixel phone photo passes
PIL.MAX_IMAGE_PIXELS = None  # `open_photo` checks ours instead
UNREADABLE = (Exception,)  # on a damaged file, Pillow's and PyAV's decoders raise errors of every kind


def open_photo(path: str) -> PIL.Image:
    """Reads the header only."""
    photo = PIL.open(path)
    if photo.width * photo.height > MAX_PIXELS:
        photo.close()
        raise ValueError(f"{photo.width}×{photo.height} pixels are over the limit of {MAX_PIXELS:,}")
    return photo


def read_photo(path: str | PIL.Image) -> PIL.Image:
    """As a picture viewer shows it: upright, in sRGB, and on white where it is transparent."""
    with nullcontext(path) if isinstance(path, PIL.Image) else open_photo(path) as stored:
        if stored.mode == "F" or (stored.mode == "I" and stored.format != "PPM"):  # a 16-bit PGM opens as I
            raise ValueError("32-bit pixels have no fixed black and white; save the photo with 8 or 16 bits")
        photo = ImageOps.exif_transpose(stored)
    profile = photo.info.get("icc_profile")
    if photo.mode.startswith("I"):  # 16-bit grey, which `convert` would clip to white
        photo = PIL.fromarray((np.asarray(photo) >> 8).astype(np.uint8))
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
