"""Reading a corpus. A text file is a document, and so is each line of a JSON Lines file."""

import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path, PurePath
from typing import IO

from heedful.model.errors import InputError
from heedful.model.text.textfile import decode_blocks
from heedful.training.lm.files import JSON_LINES, Files, kind, reading

FIELD = "text"

Document = tuple[str, Iterable[str]]  # its name, and its text in blocks, to be read before the next document


def read_documents(paths: Sequence[Path]) -> list[str]:
    return [text for _, text in read_named(paths)]


def read_named(paths: Sequence[Path]) -> Iterator[tuple[str, str]]:
    """The name and the text of each document that is not blank."""
    found = False
    for name, blocks in stream(Files(paths)):
        if (text := "".join(blocks)).strip():
            found = True
            yield name, text
    if not found:
        raise no_text(paths)


def stream(files: Files, scratch: Path | None = None) -> Iterator[Document]:
    """Every document, without ever holding a whole file."""
    for name, file in files.open(scratch):
        if kind(PurePath(name)) in (*JSON_LINES, ".json"):
            yield from _records(name, file)
        else:
            yield name, _blocks(name, file, whole_lines=False)


def no_text(paths: Sequence[Path]) -> InputError:
    return InputError(f"found no text in {', '.join(map(str, paths))}")


def _blocks(name: str, file: IO[bytes], whole_lines: bool) -> Iterator[str]:
    with reading(name):
        yield from decode_blocks(file, name, whole_lines=whole_lines)


def _records(name: str, file: IO[bytes]) -> Iterator[Document]:
    lines = (line for block in _blocks(name, file, whole_lines=True) for line in block.removesuffix("\n").split("\n"))
    for number, line in enumerate(lines, 1):
        if line.strip():
            place = f"{name}, line {number}"
            yield place, [_text_of(line, place)]


def _text_of(line: str, place: str) -> str:
    try:
        record = json.loads(line.removeprefix("\ufeff"), strict=False)  # joined files keep their byte order marks
    except (ValueError, RecursionError) as error:
        raise InputError(f"{place}: not one JSON object a line ({getattr(error, 'msg', error)})") from None
    if not isinstance(record, dict):
        raise InputError(f'{place}: expected one object a line, such as {{"{FIELD}": "…"}}')
    if FIELD not in record:
        raise InputError(f'{place}: there is no "{FIELD}" field, only {str(list(record))[:200]}')
    text = "" if record[FIELD] is None else record[FIELD]
    if not isinstance(text, str):
        raise InputError(f'{place}: "{FIELD}" must be a string')
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f'{place}: "{FIELD}" has a lone surrogate at character {error.start}') from None
    return text
