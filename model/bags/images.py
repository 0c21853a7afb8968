"""Opening a user's images, within limits, as upright pictures of a manageable size."""

import contextlib
import io
import math
import os
import struct
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError
from torch import Tensor

from heedful.model.errors import InputError

ImageSource: TypeAlias = str | os.PathLike[str] | bytes | Image.Image | NDArray[Any] | Tensor

FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")
MAX_IMAGES = 256  # in a bag
MAX_PIXELS = 80_000_000  # of an image
MAX_BAG_PIXELS = 500_000_000
KEPT_SIDE = 1024  # pixels; larger pictures shrink to this as they are read


def read_bag(sources: Iterable[ImageSource]) -> Iterator[Image.Image]:
    """Each image in mode L, RGB or RGBA. All sizes are checked before any pixel is decoded."""
    if isinstance(sources, str | os.PathLike | bytes | Image.Image):
        raise InputError("images: expected a list of images, and got one image")
    named = [(_name(source, number), source) for number, source in enumerate(sources)]
    if not 1 <= len(named) <= MAX_IMAGES:
        raise InputError(f"images: a bag holds 1 to {MAX_IMAGES} images, and this one has {len(named)}")
    pixels = 0
    for name, source in named:
        with _opened(source, name) as image:
            if not 0 < image.width * image.height <= MAX_PIXELS:
                raise InputError(f"it has {image.width} × {image.height} pixels, and may have 1 to {MAX_PIXELS:,}")
            pixels += image.width * image.height
    if pixels > MAX_BAG_PIXELS:
        raise InputError(f"images: together they have {pixels:,} pixels, and the limit is {MAX_BAG_PIXELS:,}")
    for name, source in named:
        with _opened(source, name) as image:
            if image is not source:  # a JPEG can be decoded straight to a smaller size, which would alter a caller's
                shrink = max(1, 2 * max(image.size) // KEPT_SIDE)
                image.draft(None, (max(1, image.width // shrink), max(1, image.height // shrink)))
            picture = _upright(image)
        yield picture


def _name(source: ImageSource, number: int) -> str:
    return os.fspath(source) if isinstance(source, str | os.PathLike) else f"images.{number}"


@contextlib.contextmanager
def _opened(source: ImageSource, name: str) -> Iterator[Image.Image]:
    """Pillow decodes lazily, so what goes wrong in the body is put down to this image too."""
    try:
        if isinstance(source, Image.Image):
            yield source
        elif isinstance(source, np.ndarray | Tensor):
            yield _from_array(source)
        elif isinstance(source, str | os.PathLike | bytes):
            with Image.open(
                io.BytesIO(source) if isinstance(source, bytes) else Path(source), formats=FORMATS
            ) as image:
                yield image
        else:
            raise InputError(f"expected a path, bytes, a Pillow image or an array, and got {type(source).__name__}")
    except InputError as error:
        raise InputError(f"{name}: {error}") from None
    except UnidentifiedImageError:
        raise InputError(f"{name}: not an image in one of the formats {', '.join(FORMATS)}") from None
    except Image.DecompressionBombError:
        raise InputError(f"{name}: it has more than {MAX_PIXELS:,} pixels, which is the limit") from None
    except (OSError, ValueError, SyntaxError, EOFError, TypeError, struct.error) as error:
        raise InputError(f"{name}: {getattr(error, 'strerror', None) or f'the image is damaged: {error}'}") from None


def _from_array(source: NDArray[Any] | Tensor) -> Image.Image:
    """[H, W], [H, W, channels] or [channels, H, W], of any real type and range."""
    if isinstance(source, Tensor):
        source = (source.float() if source.is_floating_point() else source).numpy(force=True)
    array = source
    if array.ndim == 3 and array.shape[0] <= 4 < array.shape[2]:
        array = array.transpose(1, 2, 0)
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[..., 0]
    if (
        array.dtype.kind not in "buif"
        or not array.size
        or array.shape[2:] not in ((), (2,), (3,), (4,))
        or array.ndim < 2
    ):
        raise InputError(f"an array of {source.dtype} {list(source.shape)} is not an image")
    return Image.fromarray(array if array.dtype == np.uint8 and array.max() > 1 else _stretch(array))


def _stretch(values: NDArray[Any]) -> NDArray[np.uint8]:
    """To 8 bits. 16-bit files and floats seldom use their whole range, so the largest value becomes white."""
    low, high = min(float(values.min()), 0), float(values.max())
    if not math.isfinite(high - low):
        raise InputError("it holds NaN or infinite values")
    scaled: NDArray[np.float32] = (values.astype(np.float32) - low) * (255 / ((high - low) or 1))
    return scaled.round().astype(np.uint8)


def _upright(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):  # Pillow's own conversion clips these at 255
        picture = Image.fromarray(_stretch(np.asarray(image)))
    else:
        mode = "RGBA" if image.has_transparency_data else "L" if image.mode in ("1", "L") else "RGB"
        picture = image if image.mode == mode else image.convert(mode)
    picture = picture.reduce(math.ceil(max(picture.size) / KEPT_SIDE))  # a copy, even by a factor of 1
    picture.info = {}  # of all the metadata, which is often damaged, only the orientation is wanted
    picture.getexif()[ExifTags.Base.Orientation] = image.getexif().get(ExifTags.Base.Orientation, 1)
    return ImageOps.exif_transpose(picture)
