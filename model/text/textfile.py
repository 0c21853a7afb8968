"""Turning a user's file into text."""

import io
from collections.abc import Iterator
from typing import IO

from heedful.model.errors import InputError

BLOCK = 2**20  # characters


def decode_text(content: bytes, name: str) -> str:
    """UTF-8, with or without a byte order mark, and with any line ending read as "\\n"."""
    return "".join(decode_blocks(io.BytesIO(content), name))


def decode_blocks(file: IO[bytes], name: str, *, whole_lines: bool = False) -> Iterator[str]:
    """`decode_text` for a file of any size. Blocks end where lines do, but for lines longer than a block."""
    line = 1
    with io.TextIOWrapper(file, encoding="utf-8-sig", errors="surrogateescape") as text:
        while block := text.read(BLOCK) + text.readline(-1 if whole_lines else BLOCK):
            try:
                block.encode()
            except UnicodeEncodeError as error:
                line += block.count("\n", 0, error.start)
                raise InputError(f"{name}, line {line}: not UTF-8 text; save the file as UTF-8") from None
            if "\0" in block:
                raise InputError(f"{name} holds NUL bytes, so it is binary or UTF-16; save the file as UTF-8")
            line += block.count("\n")
            yield block
