"""Tokens as tick labels."""

import functools

from matplotlib.font_manager import FontProperties, findfont, get_font

FONT = "DejaVu Sans"  # it comes with matplotlib, so a picture looks the same everywhere
LONGEST = 16  # characters
SIGNS = {"\n": "↵", "\t": "→", " ": "␣"}


def label(token: str) -> str:
    """Short, on one line, and never blank. A character that the font lacks is written as its code."""
    shown = "".join(map(_shown, token.strip(" ") or token))
    return shown if len(shown) <= LONGEST else shown[: LONGEST - 1] + "…"


@functools.lru_cache(4096)
def _shown(character: str) -> str:
    if character in SIGNS:
        return SIGNS[character]
    drawn = character.isprintable() and get_font(findfont(FontProperties(family=FONT))).get_char_index(ord(character))
    return character if drawn else f"U+{ord(character):04X}"
