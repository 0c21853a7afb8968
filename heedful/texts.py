"""The text that a command is given: as an argument, in a file, or on standard input."""

import os
import sys
from pathlib import Path

from heedful.model.errors import InputError
from heedful.model.text.textfile import decode_text


def given_text(argument: str | None, file: Path | None, *, advice: str, example: str) -> str:
    """Without the break that editors and `echo` put after the last line, where a model would start a new one."""
    if file:
        return decode_text(file.read_bytes(), str(file)).removesuffix("\n")
    if argument is not None and argument != "-":
        refuse_file_name(argument, advice)
        return argument
    if sys.stdin.isatty():
        raise InputError(f"give a text, as in: {example}")
    return decode_text(sys.stdin.buffer.read(), "standard input").removesuffix("\n")


def refuse_file_name(argument: str, advice: str) -> None:
    """`advice` leads up to the name, as in "write --file"."""
    if "." in argument and os.path.isfile(argument):  # noqa: PTH113, since Path raises on a long text
        raise InputError(f"{argument} is a file; {advice} {argument}")
