"""Finding a corpus's files, in folders and archives, and opening them as streams."""

import bz2
import contextlib
import gzip
import io
import lzma
import os
import shutil
import sys
import tarfile
import tempfile
import zipfile
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path, PurePath
from typing import IO, Any

from heedful.model.errors import InputError
from heedful.training.lm.parallel import map_ahead
from heedful.training.state import SETTINGS

JSON_LINES = (".jsonl", ".ndjson")
TEXT = (".txt", ".text", ".md", ".rst", *JSON_LINES)
TAR = (".tar", ".tgz")
ARCHIVES = (*TAR, ".zip")
UNPACK: dict[str, Callable[[IO[bytes]], Any]] = {".gz": gzip.open, ".xz": lzma.open, ".bz2": bz2.open}
DAMAGE = (tarfile.TarError, zipfile.BadZipFile, lzma.LZMAError, zlib.error, EOFError, RuntimeError, OSError, ValueError)
ARCHIVES_AHEAD = 8


class Files:
    """A file that is named is read whatever its suffix. In folders and archives, only TEXT files are."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self.paths, self._left_out = paths, Counter[str]()
        self.found = [file for path in paths for file in self._beneath(path)]

    def open(self, scratch: Path | None = None) -> Iterator[tuple[str, IO[bytes]]]:
        """Each file's name and content, with an archive's members in the order of their names.

        That order needs seeking, so a compressed archive is first unpacked into a nameless file in `scratch`.
        """
        archives = (path for path in self.found if kind(path) in ARCHIVES)
        unpacked = map_ahead(lambda path: _seekable(path, scratch), archives, ARCHIVES_AHEAD)
        for path in self.found:
            with reading(str(path)), next(unpacked) if kind(path) in ARCHIVES else path.open("rb") as file:
                for name, member in self._members(path, file):
                    yield name, _unpacking(name, member)
        if self._left_out:
            counts = ", ".join(f"{count} × {suffix!r}" for suffix, count in self._left_out.most_common(8))
            print(f"left out files that are not {', '.join(TEXT)}: {counts}", file=sys.stderr)

    def _beneath(self, path: Path) -> list[Path]:
        if not path.exists():
            raise InputError(f"{path} does not exist")
        if not path.is_dir():
            return [path]
        unique: dict[str, Path] = {}  # links can lead to a file twice
        for file in sorted(_walk(path)):
            if self._wanted(file.relative_to(path), (*TEXT, *ARCHIVES)):
                unique.setdefault(os.path.realpath(file), file)
        return list(unique.values())

    def _members(self, path: Path, file: IO[bytes]) -> Iterator[tuple[str, IO[bytes]]]:
        if kind(path) in TAR:
            with tarfile.open(fileobj=file) as tar:
                for member in sorted(filter(tarfile.TarInfo.isfile, tar), key=lambda member: member.name):
                    if self._wanted(PurePath(member.name), TEXT) and (content := tar.extractfile(member)):
                        yield f"{path}/{member.name}", content
        elif kind(path) == ".zip":
            with zipfile.ZipFile(file) as archive:
                for entry in sorted(archive.infolist(), key=lambda entry: entry.filename):
                    if not entry.is_dir() and self._wanted(PurePath(entry.filename), TEXT):
                        yield f"{path}/{entry.filename}", archive.open(entry)
        else:
            yield str(path), file

    def _wanted(self, name: PurePath, kinds: tuple[str, ...]) -> bool:
        if any(part.startswith((".", "__MACOSX")) and part != ".." for part in name.parts):
            return False
        if kind(name) not in kinds:
            self._left_out[name.suffix or "no suffix"] += 1
        return kind(name) in kinds


def kind(path: PurePath) -> str:
    """The suffix beneath any compression."""
    return (path.with_suffix("") if path.suffix.lower() in UNPACK else path).suffix.lower()


@contextlib.contextmanager
def reading(name: str) -> Iterator[None]:
    """Names the file in whatever goes wrong."""
    try:
        yield
    except InputError:
        raise
    except DAMAGE as error:
        raise InputError(f"{name} can't be read: {str(error).partition(chr(10))[0].rstrip(':')}") from None


def _walk(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """The files beneath a folder, but for a training run's. Links are followed, unless they lead back up."""
    if (real := folder.resolve()) in above:
        return
    if not os.access(folder, os.R_OK | os.X_OK):  # such as a disk's lost+found
        print(f"left out {folder}, which you may not read", file=sys.stderr)
        return
    is_run = (folder / SETTINGS).exists()
    for path in folder.glob("[!.]*"):
        if path.is_dir():
            yield from _walk(path, (*above, real))
        elif not is_run:
            yield path


def _unpacking(name: str, file: IO[bytes]) -> IO[bytes]:
    unpack = UNPACK.get(PurePath(name).suffix.lower())
    return unpack(file) if unpack else file


def _seekable(archive: Path, scratch: Path | None) -> IO[bytes]:
    with archive.open("rb") as file:
        content: Any = tarfile.TarFile.open(fileobj=file).fileobj if kind(archive) in TAR else None
        content = content or _unpacking(archive.name, file)
        if isinstance(content, io.BufferedReader):
            return archive.open("rb")
        copy = tempfile.TemporaryFile(dir=scratch)  # noqa: SIM115 (the caller closes it)
        content.seek(0)
        shutil.copyfileobj(content, copy, 2**20)
        copy.seek(0)
        return copy
