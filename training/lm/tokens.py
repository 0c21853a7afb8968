"""A corpus as memory-mapped tokens, made once and kept for later runs."""

import functools
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray
from tqdm import tqdm

from heedful.model.checkpoint import replace_file
from heedful.model.errors import InputError
from heedful.model.text.textfile import BLOCK
from heedful.model.text.tokenizer import Tokenizer
from heedful.training.download import cache_folder
from heedful.training.lm.files import Files, reading
from heedful.training.lm.parallel import map_ahead
from heedful.training.lm.spool import Part, Piece, Spool
from heedful.training.recipe import digest

Tokens = NDArray[np.integer]

VERSION = 1  # of what the cache holds
SAMPLE = 20_000_000  # characters that a tokenizer is trained on
LINE = 2000  # characters; SentencePiece wants short lines
THREADS = min(os.cpu_count() or 1, 16)
PARTS: tuple[Part, Part] = ("train", "valid")


@dataclass(frozen=True)
class Corpus:
    tokenizer: Tokenizer
    train: Tokens  # all documents in a row, each followed by the `separator`
    valid: Tokens
    characters: dict[Part, int]
    digest: str  # of the tokenizer and `train`


def separator(tokenizer: Tokenizer) -> int:
    token = tokenizer.bos if tokenizer.eos is None else tokenizer.eos
    if token is None:
        raise InputError("the tokenizer has neither an EOS nor a BOS token, and one must end each document")
    return token


def prepare(
    data: Sequence[Path], valid: Sequence[Path] | None, tokenizer: Tokenizer | int, cache: Path | None = None
) -> Corpus:
    """Tokenise `data` and `valid`, unless `cache` has them. In place of a tokenizer, give the size of one to learn.

    The cache has a folder for each choice of paths, which is emptied when any of their files changes.
    """
    sources = Files(data), Files(valid) if valid else None
    names = [[str(path.resolve()) for path in paths or ()] for paths in (data, valid)]
    folder = (cache or cache_folder() / "corpora") / _key(names)
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")), tempfile.TemporaryFile(dir=folder.parent) as scratch:
            _renew(folder, [files for files in sources if files])
            spool = functools.cache(lambda: Spool(scratch, *sources, folder))
            if isinstance(tokenizer, int):
                learned = folder / f"{tokenizer}.model"
                if not learned.exists():
                    replace_file(learned, _learn(spool(), tokenizer).file)
                tokenizer = Tokenizer(learned.read_bytes())
            return _tokens(folder / _key(digest([tokenizer.file]), separator(tokenizer)), tokenizer, spool)
    except OSError as error:
        raise InputError(f"could not prepare the tokens in the cache, {folder.parent}: {error}") from None


def _renew(folder: Path, sources: list[Files]) -> None:
    stamp = folder / _key(VERSION, [[_stamp(file) for file in files.found] for files in sources])
    if not stamp.exists():
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        stamp.touch()


def _key(*facts: object) -> str:
    return digest([json.dumps(facts).encode()])[:20]


def _stamp(file: Path) -> tuple[str, int, int, int]:
    with reading(str(file)):
        status = file.stat()
    return str(file.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _learn(spool: Spool, vocab_size: int) -> Tokenizer:
    """Train on evenly spaced lines, so that the same corpus gives the same tokenizer."""
    size = sum(len(text) - text.count("\n") for text, _ in spool.pieces("train"))
    lines = (
        line[start : start + LINE]
        for text, _ in spool.pieces("train")
        for line in text.split("\n")
        for start in range(0, len(line), LINE)
    )
    return Tokenizer.train(list(islice(lines, 0, None, 1 + size // SAMPLE)), vocab_size)


def _tokens(stem: Path, tokenizer: Tokenizer, spool: Callable[[], Spool]) -> Corpus:
    """The record is written last, so without it the token files are unfinished."""
    record, paths = stem.with_suffix(".json"), [stem.with_suffix(f".{part}") for part in PARTS]
    if not _is_whole(record, paths):
        try:
            for part, path in zip(PARTS, paths, strict=True):
                _write(path, spool(), part, tokenizer)
        except BaseException:  # give the room back
            for path in paths:
                path.unlink(missing_ok=True)
            raise
        mark, sizes = digest([tokenizer.file, np.memmap(paths[0], mode="r").data]), [p.stat().st_size for p in paths]
        facts = {"characters": spool().characters, "digest": mark, "sizes": sizes}
        replace_file(record, json.dumps(facts).encode())
    saved = json.loads(record.read_bytes())
    train, valid = (np.asarray(np.memmap(path, np.min_scalar_type(len(tokenizer)), "r")) for path in paths)
    return Corpus(tokenizer, train, valid, saved["characters"], saved["digest"])


def _is_whole(record: Path, paths: list[Path]) -> bool:
    try:
        return bool(json.loads(record.read_bytes())["sizes"] == [path.stat().st_size for path in paths])
    except (FileNotFoundError, ValueError):
        return False


def _write(path: Path, spool: Spool, part: Part, tokenizer: Tokenizer) -> None:
    end, dtype = [separator(tokenizer)], np.min_scalar_type(len(tokenizer))

    def encode(group: list[Piece]) -> tuple[list[Piece], Tokens]:
        return group, np.concatenate([np.array(tokenizer.encode(text) + end * last, dtype) for text, last in group])

    path.unlink(missing_ok=True)  # a run that has it mapped keeps the old one
    bar = tqdm(None, "tokenising", spool.characters[part], False, unit=" characters", unit_scale=True, disable=None)
    with path.open("wb") as file, bar:
        for group, tokens in map_ahead(encode, _groups(spool.pieces(part)), THREADS):
            file.write(tokens.data)
            bar.update(sum(len(piece.text) for piece in group))
        file.flush()
        os.fsync(file.fileno())


def _groups(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    """Short documents go to a thread together."""
    group, size = [], 0
    for piece in pieces:
        group.append(piece)
        if (size := size + len(piece.text)) >= BLOCK // 4:
            yield group
            group, size = [], 0
    if group:
        yield group
