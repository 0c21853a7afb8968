"""Digits drawn with a pen, so that tests need no data set."""

import base64
import gzip
import io
import struct

import numpy as np
from PIL import Image, ImageDraw

STROKES = {  # on a grid of 10 × 10
    0: [(5, 0), (2.5, 1.5), (1.5, 5), (2.5, 8.5), (5, 10), (7.5, 8.5), (8.5, 5), (7.5, 1.5), (5, 0)],
    1: [(6, 0), (4, 10)],
    2: [(2, 2), (4, 0), (6.5, 0.3), (7.5, 2.5), (6, 5.5), (1.5, 10), (9, 9.5)],
    3: [(2, 0.7), (5.5, 0), (7.5, 2), (4, 4.7), (7, 5.5), (8, 7.7), (5.5, 10), (1.5, 9.3)],
    4: [(3, 0), (1.5, 5.5), (7, 5.3), (7.5, 0), (6.5, 10)],
    7: [(1, 0.3), (8.5, 0), (4, 10)],
}


def draw(digit, *, size=60, pen=7, canvas=(100, 100), at=(20, 20), ink="black", paper="white", mode="RGB"):
    image = Image.new(mode, canvas, paper)
    points = [(at[0] + x * size / 10, at[1] + y * size / 10) for x, y in STROKES[digit]]
    ImageDraw.Draw(image).line(points, ink, pen, joint="curve")
    return image


def saved(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def encoded(image):
    return base64.b64encode(saved(image)).decode()


def idx(array):
    return bytes([0, 0, 8, array.ndim]) + struct.pack(f">{array.ndim}I", *array.shape) + array.tobytes()


def write_mnist(folder, copies=8):
    """The four files of a tiny MNIST."""
    labels = np.array([*STROKES] * copies, np.uint8)
    images = np.stack([draw(n, canvas=(84, 84), at=(12, 12), ink=255, paper=0, mode="L").reduce(3) for n in labels])
    folder.mkdir(parents=True, exist_ok=True)
    for split in ("train", "t10k"):
        (folder / f"{split}-images-idx3-ubyte.gz").write_bytes(gzip.compress(idx(images)))
        (folder / f"{split}-labels-idx1-ubyte.gz").write_bytes(gzip.compress(idx(labels)))
    return images, labels
