"""Telling a digit's ink from whatever it is written on."""

import math
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from scipy import ndimage

Plane: TypeAlias = NDArray[np.float32]  # [height, width]

SEARCH_SIDE = 112  # pixels; the ink is looked for at this size or below
WIDEST_STROKE = 0.35  # as a share of the picture's longer side
FAINT = 0.2  # the share of the strongest ink below which a pixel is no part of a stroke
NEIGHBOURS = np.ones((3, 3), bool)


def find_ink(picture: Image.Image) -> Plane | None:
    """The digit's ink from 0 to 1, cropped to it, or None if the picture is blank."""
    values = _one_channel(picture)
    for _ in range(3):
        shrink = math.ceil(max(values.size) / SEARCH_SIDE)
        ink = _keep_digit(_strokes(np.asarray(values.reduce(shrink))))
        if ink is None:
            return None
        rows, columns = ndimage.find_objects((ink > FAINT).astype(np.uint8))[0]
        size = max(ink[rows, columns].shape)
        if shrink == 1 or size > SEARCH_SIDE // 3:
            break
        # A small digit in a large picture: look again, closer.
        margin = size // 3 + 2
        box = np.array([columns.start - margin, rows.start - margin, columns.stop + margin, rows.stop + margin])
        left, top, right, bottom = np.clip(box * shrink, 0, values.size * 2).tolist()
        values = values.crop((left, top, right, bottom))
    return ink[rows, columns]


def _one_channel(picture: Image.Image) -> Image.Image:
    """In floats: the brightness, or a colour or the opacity if that shows the digit far better."""
    if picture.mode == "RGBA":
        pixels = np.asarray(picture)
        visible = pixels[..., 3] > pixels[..., 3].max() // 2
        if not visible.all():
            colours = pixels[visible][:, :3]
            if len(colours) <= 0.7 * visible.any(0).sum() * visible.any(1).sum() or np.ptp(colours, axis=0).max() < 48:
                return picture.getchannel("A").convert("F")  # strokes on nothing, and not a card with a clear margin
            card = Image.new("RGBA", picture.size, tuple(np.median(colours, 0).astype(int).tolist()))
            picture = Image.alpha_composite(card, picture)
    if picture.mode == "L":
        return picture.convert("F")
    small = picture.reduce(math.ceil(max(picture.size) / SEARCH_SIDE))
    grey, *colours = (_edges(np.asarray(band, np.float32)) for band in (small.convert("L"), *small.split()[:3]))
    return (picture.getchannel(int(np.argmax(colours))) if max(colours) > 2.5 * grey else picture).convert("F")


def _edges(plane: Plane) -> float:
    return float(np.square(plane[1:] - plane[:-1]).sum() + np.square(plane[:, 1:] - plane[:, :-1]).sum())


def _paper(plane: Plane, width: int, mode: str = "edge") -> Plane:
    """The picture without its dark marks that are narrower than `width`. Shadows stay, with their edges."""
    reach = width // 2 + 1
    padded = np.pad(plane, reach, mode)
    closed: Plane = ndimage.grey_closing(padded, width | 1)[reach:-reach, reach:-reach]
    return closed


def _is_dark_on_light(plane: Plane) -> bool:
    """Strokes are thinner than the gaps between them, so wiping out thin marks of the ink's shade removes more edges."""
    widest = max(plane.shape) * WIDEST_STROKE
    widths = [max(3, round(widest / 3**level)) for level in range(3)]
    dark, light = (sum(_edges(_paper(sign * plane, width)) for width in widths) for sign in (1, -1))
    return dark < light


def _strokes(plane: Plane) -> Plane:
    """How far each pixel stands out from the paper and its grain, with 255 for black on white."""
    dark = _is_dark_on_light(plane)
    shades = plane if dark else -plane
    paper = _paper(shades, round(max(plane.shape) * WIDEST_STROKE))
    ink = paper - shades
    grain = float(np.median(ink))
    if ink.max() < min(48, 0.5 + 4 * grain):
        return np.zeros_like(plane)
    ink = np.maximum(ink - 1.5 * grain, 0)
    return ink / (paper + 16) if dark else ink  # a shadow dims paper and ink by the same factor


def _keep_digit(ink: Plane) -> Plane | None:
    """Scale to 1, and drop specks and smudges: marks far weaker than the main one, or small and far from it."""
    if not ink.any():
        return None
    ink = ink / ink.max()
    marks, count = ndimage.label(ink > FAINT, NEIGHBOURS)
    if count > 1:
        mass = np.bincount(marks.ravel(), np.square(ink).ravel())[1:]
        boxes = np.array(
            [[rows.start, columns.start, rows.stop, columns.stop] for rows, columns in ndimage.find_objects(marks)]
        )
        main = boxes[mass.argmax()]
        gaps = np.maximum(boxes[:, :2] - main[2:], main[:2] - boxes[:, 2:]).max(1) / (main[2:] - main[:2]).max()
        kept = mass / mass.max() > 0.02 + np.square(gaps.clip(0))
    else:
        kept = np.array([True])
    ink *= ndimage.maximum_filter(np.append(False, kept)[marks], 3)  # with the strokes' soft edges
    return ink / ink.max()
