"""Reading MNIST, or any set of digits in its IDX files."""

import math
import struct
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from heedful.model.bags.digits import SIDE
from heedful.model.errors import InputError
from heedful.training.download import download, read_unpacked

URL = "https://ossci-datasets.s3.amazonaws.com/mnist/"


class Digits(NamedTuple):
    images: NDArray[np.uint8]  # [N, 28, 28], light on dark
    labels: NDArray[np.uint8]  # [N]


def load_mnist(folder: Path | None, split: Literal["train", "t10k"]) -> Digits:
    """One split from `folder`, or without a folder from the download cache."""
    image_file, label_file = _find(folder, f"{split}-images", "idx3"), _find(folder, f"{split}-labels", "idx1")
    images, labels = _read_idx(image_file, (SIDE, SIDE)), _read_idx(label_file, ())
    if len(images) != len(labels):
        raise InputError(f"{image_file} has {len(images)} images, but {label_file} has {len(labels)} labels")
    if labels.max() > 9:
        raise InputError(f"{label_file}: image {labels.argmax()} has the label {labels.max()}, which is not a digit")
    return Digits(images, labels)


def _find(folder: Path | None, stem: str, kind: str) -> Path:
    name = f"{stem}-{kind}-ubyte"
    if folder is None:
        return download(f"{URL}{name}.gz", f"mnist/{name}.gz")
    for below in ("", "raw/", "MNIST/raw/"):  # torchvision's layout
        for path in sorted(folder.expanduser().glob(f"{below}{stem}[-.]{kind}-ubyte*")):
            if path.is_file() and path.name.endswith(("ubyte", "ubyte.gz")):
                return path
    raise InputError(f"{folder} is not a folder that holds {name} or {name}.gz")


def _read_idx(path: Path, item_shape: tuple[int, ...]) -> NDArray[np.uint8]:
    """An IDX file is two zeros, a type code, a count of axes, each axis's length, and the values."""
    content = read_unpacked(path)
    axes = 1 + len(item_shape)
    start = 4 + 4 * axes
    if len(content) < start or content[:4] != bytes([0, 0, 8, axes]):
        raise InputError(f"{path} is not an IDX file of {'images' if item_shape else 'labels'}")
    count, *shape = struct.unpack_from(f">{axes}I", content, 4)
    if tuple(shape) != item_shape:
        raise InputError(f"{path} holds images of {shape[1]} × {shape[0]} pixels, and they must be {SIDE} × {SIDE}")
    if count == 0:
        raise InputError(f"{path} holds no images")
    size = math.prod(item_shape)
    if (whole := (len(content) - start) // size) < count:
        raise InputError(f"{path} is cut off at image {whole} of {count}")
    return np.frombuffer(content, np.uint8, count * size, start).reshape(count, *item_shape).copy()
