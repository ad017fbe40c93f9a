"""Checks an image's bytes, bounds its size, and stores it by its content."""

import io
import math
import warnings

import numpy as np
from msgspec import Struct
from PIL import Image, ImageOps

from headrace.plugin import Invalid
from headrace.store import Store

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")


class Picture(Struct, frozen=True):
    name: str
    """Its file in the store."""
    size: tuple[int, int]
    shrunk: bool


def store_picture(store: Store, data: bytes, max_bytes: int, max_pixels: int | None) -> Picture:
    """The type comes from the bytes. All of it is decoded now, so that training meets no broken image."""
    if len(data) > max_bytes:
        raise Invalid("image too large", f"it has more than `max_image_bytes: {max_bytes}`")
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            image = open_picture(data)
    except Invalid:
        raise
    except Image.DecompressionBombError as error:
        raise Invalid("image too large", str(error).partition(",")[0]) from None
    except MemoryError:  # it says nothing of the image
        raise
    except Exception:  # damaged bytes surface as all sorts of errors
        raise Invalid("not an image", f"its bytes are not a whole image in {', '.join(_FORMATS)}") from None
    scale = math.sqrt(max_pixels / (image.width * image.height)) if max_pixels else 1
    if scale < 1:
        size = max(int(image.width * scale), 1), max(int(image.height * scale), 1)
        image, sink = image.convert("RGBA").resize(size, Image.Resampling.LANCZOS), io.BytesIO()
        image.save(sink, "PNG", compress_level=1)
        data = sink.getvalue()
    return Picture(store.put(data), image.size, scale < 1)


def open_picture(data: bytes) -> Image.Image:
    """Upright, as a viewer shows it."""
    image = ImageOps.exif_transpose(Image.open(io.BytesIO(data), formats=_FORMATS))
    if image.mode.startswith("I;16"):  # a conversion would clip these, and not scale them
        return Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.mode in ("I", "F"):
        raise Invalid("not an image", "its pixels have 32 bits, so their range is unknown")
    return image
