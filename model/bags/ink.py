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
STRONG = 0.65  # the share above which it surely is
NEIGHBOURS = np.ones((3, 3), bool)


def find_ink(picture: Image.Image) -> Plane | None:
    """The digit's ink from 0 to 1, cropped to it, or None if the picture is blank."""
    values = _one_channel(picture)
    for _ in range(3):
        shrink = math.ceil(max(values.size) / SEARCH_SIDE)
        strokes = _strokes(np.asarray(values.reduce(shrink)))
        if strokes is None:
            return None
        ink = _keep_digit(strokes)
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
    small = picture.reduce(math.ceil(max(picture.size) / SEARCH_SIDE))
    if picture.mode == "RGBA" and picture.getchannel("A").getextrema() != (255, 255):
        card = _card_colour(np.asarray(small))
        if card is None:
            return picture.getchannel("A").convert("F")
        picture, small = (Image.alpha_composite(Image.new("RGBA", each.size, card), each) for each in (picture, small))
    if picture.mode == "L":
        return picture.convert("F")
    grey, *colours = (_edges(np.asarray(band, np.float32)) for band in (small.convert("L"), *small.split()[:3]))
    return (picture.getchannel(int(np.argmax(colours))) if max(colours) > 2.5 * grey else picture).convert("F")


def _card_colour(pixels: NDArray[np.uint8]) -> tuple[int, ...] | None:
    """The colour of the card that a partly transparent picture [H, W, 4] shows, or None if it shows bare strokes."""
    visible = pixels[..., 3] > pixels[..., 3].max() // 2
    colours = pixels[visible][:, :3]
    if len(colours) <= 0.7 * visible.any(0).sum() * visible.any(1).sum() or np.ptp(colours, axis=0).max() < 16:
        return None
    return tuple(np.median(colours, 0).astype(int).tolist())


def _edges(plane: Plane) -> float:
    return float(np.square(plane[1:] - plane[:-1]).sum() + np.square(plane[:, 1:] - plane[:, :-1]).sum())


def _paper(plane: Plane, width: int, cropped: bool = False) -> Plane:
    """The picture without its dark marks that are narrower than `width`. Shadows stay, with their edges.

    What lies along the border is taken to go on beyond it, like a table top, unless the digit is `cropped` tightly.
    """
    reach = width // 2 + 1
    padded = np.pad(plane, reach, "maximum" if cropped else "edge")
    closed: Plane = ndimage.grey_closing(padded, (width | 1, width | 1))[reach:-reach, reach:-reach]
    return closed


def _is_dark_on_light(plane: Plane) -> bool:
    """Strokes are thinner than the gaps between them, so wiping out marks of the ink's shade removes edges sooner."""
    widths = {max(3, round(max(plane.shape) * WIDEST_STROKE / 3**level)) for level in range(3)}
    dark, light = (sum(_edges(_paper(sign * plane, width)) / width for width in widths) for sign in (1, -1))
    return dark < light


def _strokes(plane: Plane) -> Plane | None:
    """How far each pixel stands out from the paper, from 0 to 1, or None if nothing stands out."""
    shades = plane if _is_dark_on_light(plane) else -plane
    widest = round(max(plane.shape) * WIDEST_STROKE)
    narrow = plane.shape[0] > 2.5 * plane.shape[1]  # a tightly cropped 1
    paper = _paper(shades, widest, cropped=narrow)
    ink = paper - shades
    if ink.max() < min(48, 2 + 3 * np.median(ink) + 0.08 * np.ptp(paper)):  # grain, and JPEG's ripples by a shadow
        return None

    # Now that the strokes are known, whatever is much wider, such as the shadow of a finger, is paper too.
    core = ink > STRONG * ink.max()
    thickness = 2 * int(ndimage.distance_transform_cdt(np.pad(core, 1)).max())
    paper = _paper(shades, min(widest, 2 * thickness + 4), cropped=narrow or bool(core.any(1).mean() > 0.7))
    ink = paper - shades
    if not ink.any():
        return None
    ink /= np.abs(paper) + 16  # a shadow dims paper and ink by the same factor
    ink /= ink.max()
    clutter = min(float(np.percentile(ink * ~ndimage.maximum_filter(core, 5), 96)), 0.4)  # grain and ruled lines
    return ((ink - clutter) / (1 - clutter)).clip(0).astype(np.float32)


def _keep_digit(ink: Plane) -> Plane:
    """Drop a frame around the digit, and specks: marks far weaker than the main one, or small and far from it."""
    marks, _ = ndimage.label(ink > FAINT, NEIGHBOURS)
    mass = np.bincount(marks.ravel(), np.square(ink).ravel())[1:]
    boxes = np.array([[[axis.start, axis.stop] for axis in box] for box in ndimage.find_objects(marks)])
    starts, stops = boxes[..., 0], boxes[..., 1]  # [marks, 2]
    sizes = (stops - starts).max(1)
    middle = marks[tuple(slice(length // 5, length - length // 5) for length in ink.shape)]
    central = np.isin(np.arange(len(mass)) + 1, middle)
    if (central & (sizes > max(ink.shape) / 8)).any():
        mass[~central & (sizes > 0.6 * max(ink.shape))] = 0
    main = mass.argmax()
    gaps = np.maximum(starts - stops[main], starts[main] - stops).max(1).clip(0) / sizes[main]
    kept = mass / mass[main] > np.minimum(0.02 + np.square(gaps), 0.9)
    digit: Plane = ink * ndimage.maximum_filter(np.append(False, kept)[marks], 3)  # with the strokes' soft edges
    digit /= digit.max()
    return digit
