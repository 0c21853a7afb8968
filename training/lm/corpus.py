"""Reading a corpus: text files, folders and archives. Each file is one document."""

import bz2
import gzip
import io
import lzma
import os
import sys
import tarfile
import zipfile
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PurePath

from heedful.model.errors import InputError
from heedful.model.textfile import decode_text

TEXT = (".txt", ".text", ".md", ".rst")
TAR = (".tar", ".tgz")
UNPACK: dict[str, Callable[[bytes], bytes]] = {".gz": gzip.decompress, ".xz": lzma.decompress, ".bz2": bz2.decompress}
DAMAGE = (tarfile.TarError, zipfile.BadZipFile, gzip.BadGzipFile, lzma.LZMAError, zlib.error, EOFError, RuntimeError)


def read_documents(paths: Sequence[Path]) -> list[str]:
    """A file that is named is read whatever its suffix. In folders and archives, only TEXT files are."""
    left_out: list[PurePath] = []
    files = [file for path in paths for file in _files(path, left_out)]
    with ThreadPoolExecutor() as pool:  # decompression runs without the GIL
        documents = [text for texts in pool.map(lambda file: _read(file, left_out), files) for text in texts]
    others = Counter(path.suffix or "no suffix" for path in sorted(left_out))
    if others:
        counts = ", ".join(f"{count} × {suffix!r}" for suffix, count in others.most_common(8))
        print(f"left out files that are not {', '.join(TEXT)}: {counts}", file=sys.stderr)
    if not documents:
        raise InputError(f"found no text in {', '.join(map(str, paths))}")
    return documents


def hold_out(documents: Sequence[str], share: float) -> tuple[list[str], list[str]]:
    """Split off the last `share` of the characters."""
    train, valid, wanted = list(documents), [], max(1, int(sum(map(len, documents)) * share))
    while wanted:
        last = train.pop()
        valid.append(last[-wanted:])
        if len(last) > wanted:
            train.append(last[:-wanted])
        wanted -= len(valid[-1])
    return train, valid[::-1]


def _kind(path: PurePath) -> str:
    """The suffix beneath any compression."""
    return (path.with_suffix("") if path.suffix.lower() in UNPACK else path).suffix.lower()


def _unpacked(name: str, content: bytes) -> bytes:
    return UNPACK.get(PurePath(name).suffix.lower(), bytes)(content)


def _wanted(name: PurePath, kinds: tuple[str, ...], left_out: list[PurePath]) -> bool:
    if any(part.startswith((".", "__MACOSX")) and part != ".." for part in name.parts):
        return False
    if _kind(name) not in kinds:
        left_out.append(name)
    return _kind(name) in kinds


def _files(path: Path, left_out: list[PurePath]) -> list[Path]:
    if not path.exists():
        raise InputError(f"{path} does not exist")
    if not path.is_dir():
        return [path]
    found = sorted(Path(folder, name) for folder, _, names in os.walk(path, followlinks=True) for name in names)
    unique = {file.resolve(): file for file in reversed(found)}  # links can lead to a file twice
    return [
        file for file in sorted(unique.values()) if _wanted(file.relative_to(path), (*TEXT, *TAR, ".zip"), left_out)
    ]


def _read(path: Path, left_out: list[PurePath]) -> list[str]:
    try:
        contents = [(name, _unpacked(name, content)) for name, content in sorted(_members(path, left_out))]
    except (*DAMAGE, OSError, ValueError) as error:
        raise InputError(f"{path} can't be read: {str(error).splitlines()[0].rstrip(':')}") from None
    return [text for name, content in contents if (text := decode_text(content, name)).strip()]


def _members(path: Path, left_out: list[PurePath]) -> Iterator[tuple[str, bytes]]:
    """Archives are read in memory, never extracted."""
    if _kind(path) in TAR:
        with tarfile.open(path) as tar:
            for member in tar:
                if member.isfile() and _wanted(PurePath(member.name), TEXT, left_out):
                    file = tar.extractfile(member)
                    yield f"{path}/{member.name}", file.read() if file else b""
    elif _kind(path) == ".zip":
        with zipfile.ZipFile(io.BytesIO(_unpacked(path.name, path.read_bytes()))) as archive:
            for entry in archive.infolist():
                if not entry.is_dir() and _wanted(PurePath(entry.filename), TEXT, left_out):
                    yield f"{path}/{entry.filename}", archive.read(entry)
    else:
        yield str(path), path.read_bytes()
