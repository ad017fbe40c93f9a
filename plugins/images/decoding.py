"""Decodes and validates an image, limits its size, and puts it in the store."""

import io
import math
import warnings

import numpy as np
from msgspec import Struct, field
from PIL import Image, ImageOps

from headrace.plugin import Invalid
from headrace.store import Store

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")


class StoredImage(Struct, frozen=True):
    """A valid image in the store."""

    digest: str = field(name="name")
    size: tuple[int, int]
    """(width, height) in pixels, after any rotation and shrinking."""
    is_shrunk: bool = field(name="shrunk")


def store_image(store: Store, data: bytes, max_bytes: int, max_pixels: int | None) -> StoredImage:
    """Store an image file, or raise `Invalid`. One with more than `max_pixels` is shrunk and stored as a PNG.

    The format is detected from the bytes. The whole image is decoded, so that training meets no corrupt one.
    """
    if len(data) > max_bytes:
        raise Invalid("image too large", f"it has more than `max_image_bytes: {max_bytes}`")
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            image = decode_image(data)
    except Invalid:
        raise
    except Image.DecompressionBombError as error:
        raise Invalid("image too large", str(error).partition(",")[0]) from None
    except MemoryError:  # not the image's fault, so its record must not be dropped
        raise
    except Exception:  # corrupt bytes surface as all sorts of errors
        raise Invalid("not an image", f"its bytes are not a whole image in {', '.join(_FORMATS)}") from None
    scale = math.sqrt(max_pixels / (image.width * image.height)) if max_pixels else 1
    if scale < 1:
        size = max(int(image.width * scale), 1), max(int(image.height * scale), 1)
        image = image.convert("RGBA").resize(size, Image.Resampling.LANCZOS)
        buffer = io.BytesIO()
        image.save(buffer, "PNG", compress_level=1)
        data = buffer.getvalue()
    return StoredImage(store.put(data), image.size, scale < 1)


def decode_image(data: bytes) -> Image.Image:
    """Decode an image, apply its EXIF orientation, and scale 16-bit pixels to 8 bits."""
    image = ImageOps.exif_transpose(Image.open(io.BytesIO(data), formats=_FORMATS))
    if image.mode.startswith("I;16"):  # `convert` would clip these values instead of scaling them
        return Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.mode in ("I", "F"):
        raise Invalid("not an image", "its pixels have 32 bits, so their range is unknown")
    return image
