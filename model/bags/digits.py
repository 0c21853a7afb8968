"""Redrawing a user's digits the way MNIST draws its own."""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from scipy import ndimage

from heedful.model.bags.images import ImageSource, read_bag
from heedful.model.bags.ink import Plane, find_ink
from heedful.model.errors import InputError

SIDE, BOX = 28, 20  # MNIST fits a digit into 20 × 20 pixels, and centres its mass in 28 × 28
THINNEST = 0.09  # a stroke's width, as a share of the digit's size


def prepare_bag(images: Iterable[ImageSource]) -> NDArray[np.uint8]:
    """[T, 28, 28], light on dark. A blank image is all zeros, and a bag of nothing else is refused."""
    return stack_bag([prepare_digit(picture) for picture in read_bag(images)])


def stack_bag(digits: Sequence[NDArray[np.uint8]]) -> NDArray[np.uint8]:
    if not any(digit.any() for digit in digits):
        raise InputError("images: all are blank, so there is no digit to read")
    return np.stack(digits)


def prepare_digit(picture: Image.Image) -> NDArray[np.uint8]:
    ink = find_ink(picture)
    if ink is None:
        return np.zeros((SIDE, SIDE), np.uint8)
    ink = _thicken(ink)
    height, width = (max(1, round(length * BOX / max(ink.shape))) for length in ink.shape)
    boxed = np.asarray(Image.fromarray(ink).resize((width, height), Image.Resampling.BICUBIC)).clip(0)
    boxed = (boxed / np.median(boxed[boxed > 0.7 * boxed.max()])).clip(max=1)
    top, left = (
        min(max(round(SIDE / 2 - centre), 0), SIDE - length)
        for centre, length in zip(ndimage.center_of_mass(boxed), boxed.shape, strict=True)
    )
    digit = np.zeros((SIDE, SIDE), np.uint8)
    digit[top : top + height, left : left + width] = (255 * boxed).round()
    return digit


def _thicken(ink: Plane) -> Plane:
    """Widen the strokes of a fine pen, which would fade away in 20 pixels."""
    outline = np.hypot(*np.gradient(np.pad(ink, 1))).sum()
    width = 2 * ink.sum() / outline  # a stroke's area is its width times half its outline
    reach = round(float(THINNEST * max(ink.shape) - width) / 2)
    if reach < 1:
        return ink
    offsets = np.arange(-reach, reach + 1)
    pen = np.hypot(offsets, offsets[:, None]) < reach + 0.5
    thick: Plane = ndimage.grey_dilation(np.pad(ink, reach), footprint=pen)
    return thick
