"""Reading sentence pairs: one tab-separated file, or two files aligned by line."""

import re
import zipfile
import zlib
from pathlib import Path

from heedful.model.errors import InputError
from heedful.model.text.textfile import decode_text
from heedful.model.translation.languages import name_of
from heedful.training.download import read_unpacked

Pair = tuple[str, str]

_QUOTED = re.compile(r'"((?:[^"]|"")*)"')  # a cell as a spreadsheet writes it


def read_table(path: Path, languages: tuple[str, str]) -> list[Pair]:
    """Lines of a sentence, a tab and its translation. A third column, such as Tatoeba's attribution, is ignored.

    A first line of headings says which column is the source: source and target, or the `languages` by code or name.
    """
    pairs: list[Pair] = []
    columns = 0
    for number, line in enumerate(_read_text(path).split("\n"), 1):
        cells = [_unquote(cell.strip()) for cell in line.rstrip().split("\t")]
        if not any(cells):
            continue
        columns = columns or len(cells)
        stray_tab = len(cells) == 3 and columns == 2 and not cells[2].startswith("CC")
        if len(cells) not in (2, 3) or stray_tab or not all(cells[:2]):
            raise InputError(f"{path}, line {number}: expected a sentence, a tab and its translation: {line[:80]!r}")
        pairs.append((cells[0], cells[1]))
    sides = [_side(cell, languages) for cell in pairs[0]] if pairs else [None]
    if None not in sides:
        del pairs[0]
    if not pairs:
        raise InputError(f"{path} holds no sentence pairs")
    if all(source.isdigit() for source, _ in pairs[-20:]) and columns == 3:
        raise InputError(f"{path}: the first column holds numbers; remove it, so that the sentences come first")
    return [(second, first) for first, second in pairs] if sides == [1, 0] else pairs


def read_aligned(first: Path, second: Path) -> list[Pair]:
    """Line n of `second` translates line n of `first`."""
    left, right = (_read_text(path).rstrip().split("\n") for path in (first, second))
    for path, lines in (first, left), (second, right):
        if lines == [""]:
            raise InputError(f"{path} holds no sentences")
    if len(left) != len(right):
        raise InputError(f"{first} has {len(left)} lines and {second} has {len(right)}, so they are not aligned")
    pairs = []
    for number, pair in enumerate(zip(map(str.strip, left), map(str.strip, right), strict=True), 1):
        if all(pair):
            pairs.append(pair)
        elif any(pair):
            blank, other = (second, first) if pair[0] else (first, second)
            raise InputError(f"{blank}, line {number}: it is blank, but that line of {other} is not")
    return pairs


def _read_text(path: Path) -> str:
    return decode_text(_unzip(path) if path.suffix == ".zip" else read_unpacked(path), str(path))


def _unzip(path: Path) -> bytes:
    """As ManyThings packs Tatoeba: fra.txt in fra-eng.zip, beside a licence."""
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.read(path.name.partition("-")[0] + ".txt")
    except (zipfile.BadZipFile, KeyError, zlib.error) as error:
        raise InputError(f"{path} is not a whole archive of Tatoeba's pairs: {error}") from None


def _side(cell: str, languages: tuple[str, str]) -> int | None:
    """0 for a heading of the source, 1 for one of the target, and None for a sentence."""
    for side, (words, language) in enumerate(zip([("source", "src"), ("target", "tgt")], languages, strict=True)):
        if cell.lower() in (*words, language.lower(), name_of(language).lower()):
            return side
    return None


def _unquote(cell: str) -> str:
    quoted = _QUOTED.fullmatch(cell)
    return quoted[1].replace('""', '"').strip() if quoted else cell
