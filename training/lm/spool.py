"""A corpus's text on disk, split into what is trained on and what is held out."""

import hashlib
import pickle
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Literal, NamedTuple

from tqdm import tqdm

from heedful.model.errors import InputError
from heedful.training.lm.corpus import no_text, stream
from heedful.training.lm.files import Files

HELD_OUT = 0.02  # of the characters, when no validation text is given

Part = Literal["train", "valid"]


class Piece(NamedTuple):
    text: str
    last: bool  # of its document


class Spool:
    """The training text and then the held-out text, in one file that can be read again and again.

    Neither the tokenizer's sample nor the held-out share can be chosen before the size of the whole is known.
    """

    def __init__(self, file: IO[bytes], data: Files, valid: Files | None, scratch: Path) -> None:
        self._file, self._scratch = file, scratch
        self._held: set[bytes] = set()
        given = self._add(valid, hold=True) if valid else 0
        self._data_at = file.tell()
        total = self._add(data, hold=False)
        self._end, self._given = file.tell(), valid is not None
        held = 0 if valid else max(1, int(total * HELD_OUT))
        self.characters: dict[Part, int] = {"train": total - held, "valid": given + held}
        if self.characters["train"] < 1:
            raise InputError("no text is left to train on once the validation text is set aside")

    def pieces(self, part: Part) -> Iterator[Piece]:
        if self._given and part == "valid":
            yield from self._read(0, self._data_at)
            return
        ahead = self.characters["train"]  # from here to the split
        for text, last in self._read(self._data_at, self._end):
            if part == "train" and ahead <= len(text):
                yield Piece(text[:ahead], True)
                return
            if part == "train" or ahead < len(text):
                yield Piece(text if part == "train" else text[max(ahead, 0) :], last)
            ahead -= len(text)

    def _read(self, start: int, stop: int) -> Iterator[Piece]:
        self._file.seek(start)
        while self._file.tell() < stop:
            yield Piece(*pickle.load(self._file))

    def _add(self, files: Files, hold: bool) -> int:
        """Append the documents that are neither blank nor held out already. Returns their characters."""
        total, found = 0, False
        with tqdm(desc="reading", unit=" characters", unit_scale=True, disable=None, leave=False) as bar:
            for _, blocks in stream(files, self._scratch):
                start, size, blank, mark, waiting = self._file.tell(), 0, True, hashlib.sha256(), ""
                for block in blocks:
                    if waiting:
                        pickle.dump((waiting, False), self._file)
                    mark.update(block.encode())
                    waiting, size, blank = block, size + len(block), blank and not block.strip()
                    bar.update(len(block))
                found = found or not blank
                if blank or (not hold and mark.digest() in self._held):  # the data may be a folder that holds them
                    self._file.seek(start)
                    continue
                pickle.dump((waiting, True), self._file)
                total += size
                if hold:
                    self._held.add(mark.digest())
        if not found:
            raise no_text(files.paths)
        return total
