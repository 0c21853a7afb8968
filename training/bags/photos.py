"""Making MNIST's digits look like users' photographs, to measure image preparation."""

import io

import numpy as np
from numpy.typing import NDArray
from PIL import Image


def photograph(digit: NDArray[np.uint8], rng: np.random.Generator) -> bytes:
    """A JPEG file of `digit` [28, 28]: rescaled, off-centre, in colour, either way round, shadowed and noisy."""
    side = round(len(digit) * 2 ** rng.uniform(0, 2.5))
    width, height = (side * rng.uniform(1, 2.5, 2)).astype(int).tolist()
    canvas = Image.new("L", (width, height))
    corner = int(rng.integers(width - side + 1)), int(rng.integers(height - side + 1))
    canvas.paste(Image.fromarray(digit).resize((side, side), Image.Resampling.BICUBIC), corner)

    light, dark = rng.uniform(170, 255, 3), rng.uniform(0, 90, 3)
    paper, pen = (light, dark) if rng.random() < 0.7 else (dark, light)
    pixels = paper + (pen - paper) * (np.asarray(canvas)[..., None] / 255)
    pixels *= _shadow(width, height, rng)[..., None]
    pixels += rng.uniform(0, 5) * rng.standard_normal((height, width, 1))

    file = io.BytesIO()
    Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(file, "JPEG", quality=int(rng.integers(40, 96)))
    return file.getvalue()


def _shadow(width: int, height: int, rng: np.random.Generator) -> NDArray[np.float64]:
    """The light on each pixel. Up to 60% is lost beyond a line, whose edge is anything from sharp to a slow fade."""
    angle = rng.uniform(0, 2 * np.pi)
    across = np.cos(angle) * np.linspace(-1, 1, width) + np.sin(angle) * np.linspace(-1, 1, height)[:, None]
    shade: NDArray[np.float64] = (1 + np.tanh((across - rng.uniform(-0.7, 0.7)) / 10 ** rng.uniform(-1.5, 0))) / 2
    return 1 - rng.uniform(0.2, 0.6) * shade
