import struct
import zlib

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from PIL import ExifTags, Image, ImageChops, ImageDraw, ImageOps
from scipy import ndimage

from heedful import InputError
from heedful.model.bags.digits import prepare_bag, prepare_digit
from heedful.model.bags.images import FORMATS
from tests.drawing import STROKES, draw, saved

CLEAR = (0, 0, 0, 0)


def turned(digit, kind):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    return saved(draw(digit, canvas=(100, 140)).transpose(Image.Transpose.ROTATE_90), kind, exif=exif)


def grey(digit):
    return np.asarray(draw(digit, mode="L"))


def shadowed(digit, columns):
    pixels = grey(digit) * 0.8 + 30
    pixels[:, columns] *= 0.55
    return saved(Image.fromarray(pixels.astype(np.uint8)), "JPEG")


def laid_on(ground, digit, mode="RGB"):
    image = Image.new(mode, (260, 200), ground)
    image.paste(draw(digit, canvas=(130, 130), at=(35, 35)), (90, 30))
    return image


def marked(digit, *lines, shade="black"):
    paper = Image.new("RGB", (100, 100), "white")
    for line in lines:
        ImageDraw.Draw(paper).line(line, shade)
    return ImageChops.darker(paper, draw(digit))


def cropped(digit):
    return draw(digit).crop(ImageOps.invert(draw(digit)).getbbox())


WAYS = {
    **{kind: lambda n, kind=kind: saved(draw(n), kind) for kind in FORMATS},
    **{f"turned {kind}": lambda n, kind=kind: turned(n, kind) for kind in ("JPEG", "PNG", "WEBP", "TIFF")},
    "one bit": lambda n: saved(draw(n, mode="1")),
    "palette": lambda n: saved(draw(n, ink="navy").quantize(4)),
    "palette with a clear entry": lambda n: saved(draw(n, mode="P", ink=1, paper=0), transparency=0, bits=2),
    "16 bits": lambda n: saved(Image.fromarray(grey(n).astype(np.uint16) * 200 + 5000)),
    "float TIFF": lambda n: saved(Image.fromarray(grey(n) / np.float32(255)), "TIFF"),
    "CMYK": lambda n: saved(draw(n).convert("CMYK"), "JPEG"),
    "black on clear": lambda n: saved(draw(n, mode="RGBA", paper=CLEAR)),
    "white on clear": lambda n: saved(draw(n, mode="LA", ink=(255, 255), paper=(255, 0))),
    "highlighter on clear": lambda n: saved(draw(n, mode="RGBA", ink=(255, 255, 0, 60), paper=CLEAR)),
    "opaque RGBA": lambda n: saved(draw(n, mode="RGBA")),
    "card with a clear margin": lambda n: saved(laid_on(CLEAR, n, "RGBA")),
    "chalk": lambda n: draw(n, ink="white", paper="darkgreen"),
    "equally bright colours": lambda n: draw(n, ink=(255, 0, 0), paper=(0, 130, 0)),
    "pencil": lambda n: draw(n, ink=(190, 190, 190), paper=(210, 210, 210)),
    "in a corner": lambda n: draw(n, canvas=(900, 500), at=(820, 10)),
    "cropped": cropped,
    "hairline": lambda n: draw(n, size=500, pen=1, canvas=(700, 700), mode="L"),
    "huge": lambda n: saved(draw(n, size=500, pen=12, canvas=(4000, 3000), at=(2500, 900), mode="L"), "JPEG"),
    "half in shadow": lambda n: shadowed(n, slice(50, None)),
    "under a finger's shadow": lambda n: shadowed(n, slice(60, 90)),
    "sheet on a table": lambda n: laid_on("saddlebrown", n),
    "framed": lambda n: marked(n, [3, 3, 96, 3, 96, 96, 3, 96, 3, 3]),
    "speck": lambda n: marked(n, [92, 92, 94, 94]),
    "ruled": lambda n: marked(n, *([0, y, 99, y] for y in range(5, 100, 12)), shade="lightsteelblue"),
    "array": grey,
    "booleans": lambda n: grey(n) < 128,
    "bytes of 0 and 1": lambda n: (grey(n) < 128).astype(np.uint8),
    "normalised tensor": lambda n: (torch.tensor(grey(n))[None] / 128 - 1).bfloat16().requires_grad_(),
}


def likeness(one, other):
    """Their correlation, allowing for the pixel by which centring may round differently."""
    one, other = (ndimage.gaussian_filter(digit.astype(float), 1) for digit in (one, other))
    shifted = (np.roll(other, (down, right), (0, 1)) for down in (-1, 0, 1) for right in (-1, 0, 1))
    return max(np.corrcoef(one.ravel(), candidate.ravel())[0, 1] for candidate in shifted)


@pytest.mark.parametrize("way", WAYS)
def test_a_digit_comes_out_alike_however_it_was_saved(way):
    for digit in (1, 3, 7):
        clean, other = prepare_bag([draw(digit), WAYS[way](digit)])
        assert likeness(clean, other) > 0.9, digit
        assert other.max() == 255


@pytest.mark.parametrize("digit", STROKES)
def test_digits_are_boxed_and_centred_like_mnist(digit):
    (prepared,) = prepare_bag([draw(digit, canvas=(300, 120), at=(200, 10))])
    assert max(prepared.any(0).sum(), prepared.any(1).sum()) == 20
    assert ndimage.center_of_mass(prepared) == pytest.approx((14, 14), abs=0.6)


def test_a_stroke_that_does_not_touch_the_rest_is_kept():
    broken = draw(7)
    ImageDraw.Draw(broken).rectangle([0, 32, 99, 35], "white")
    assert likeness(*prepare_bag([draw(7), broken])) > 0.85


def test_blank_pictures_give_zeros_and_a_bag_of_them_is_refused():
    grain = np.random.default_rng(0).normal(200, 4, (300, 400)) * np.linspace(0.5, 1, 400)
    blanks = [Image.new("L", (1, 1)), Image.new("RGB", (50, 40), "red"), Image.new("RGBA", (9, 9), CLEAR)]
    blanks.append(saved(Image.fromarray(grain.astype(np.uint8)), "JPEG"))
    assert prepare_bag([*blanks, draw(2)]).any((1, 2)).tolist() == [False] * 4 + [True]
    with pytest.raises(InputError, match="all are blank"):
        prepare_bag(blanks)


def test_a_callers_image_is_left_alone(tmp_path):
    draw(3, size=900, pen=40, canvas=(2400, 1200)).save(tmp_path / "big.jpg")
    with Image.open(tmp_path / "big.jpg") as image:
        prepare_bag([image])
        assert image.size == (2400, 1200)
        assert image.getpixel((0, 0)) == (255, 255, 255)


def claiming(width, height):
    """A PNG file whose header gives this size. Decoding it would fail."""
    file, header = saved(draw(1)), b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    return file[:12] + header + struct.pack(">I", zlib.crc32(header)) + file[33:]


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ([b""], "images.1: not an image"),
        ([b"<svg/>"], "images.1: not an image"),
        ([saved(draw(2))[:200]], "images.1: the image is damaged"),
        ([saved(draw(2), "JPEG")[:900]], "images.1: the image is damaged"),
        (["missing.png"], "missing.png: No such file"),
        ([7], "images.1: expected a path"),
        ([np.zeros(784)], r"images.1: an array of float64 \[784\]"),
        ([np.full((9, 9), np.nan)], "images.1: it holds NaN"),
        ([claiming(9000, 9000)], "images.1: it has 9000 × 9000 pixels"),
        ([claiming(90_000, 90_000)], "images.1: it has more than 80,000,000 pixels"),
        ([claiming(8000, 8000)] * 8, "the limit is 500,000,000"),
        ([b""] * 256, "1 to 256 images, and this one has 257"),
    ],
)
def test_a_bad_image_is_named(bad, message):
    with pytest.raises(InputError, match=message):
        prepare_bag([draw(1), *bad])


@pytest.mark.parametrize("bag", [[], "three.png", draw(3)])
def test_a_bag_is_a_list_with_something_in_it(bag):
    with pytest.raises(InputError, match="images: "):
        prepare_bag(bag)


@pytest.mark.filterwarnings("error::RuntimeWarning")
@given(
    arrays(np.uint8, st.tuples(st.integers(1, 12), st.integers(1, 12), st.sampled_from([3, 4]))),
    st.tuples(st.sampled_from([1, 2, 5, 28, 200, 1000]), st.sampled_from([1, 2, 5, 28, 200])),
)
def test_any_picture_gives_a_digit_or_a_blank(pixels, size):
    digit = prepare_digit(Image.fromarray(pixels).resize(size, Image.Resampling.NEAREST))
    assert digit.shape == (28, 28)
    assert digit.max() in (0, 255)
