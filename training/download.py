"""A data set's files: fetching them when the user asks for that, and unpacking them."""

import gzip
import os
import zlib
from pathlib import Path

import httpx
from tqdm import tqdm

from heedful import __version__
from heedful.model.checkpoint import replace_file
from heedful.model.errors import InputError


def cache_folder() -> Path:
    if chosen := os.environ.get("HEEDFUL_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "heedful"


def download(url: str, name: str) -> Path:
    """The file `name`, such as "mnist/labels.gz", in the cache folder: fetched whole from `url` unless it is there."""
    path = cache_folder() / name
    if not path.exists():
        try:
            content = _fetch(url, name)
        except httpx.HTTPError as error:
            raise InputError(f"could not download {url}: {error}; you can put the file at {path} yourself") from None
        path.parent.mkdir(parents=True, exist_ok=True)
        replace_file(path, content)
    return path


def read_unpacked(path: Path) -> bytes:
    """A data file's content, decompressed if its name ends in .gz."""
    content = path.read_bytes()
    try:
        return gzip.decompress(content) if path.suffix == ".gz" else content
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{path} is not a whole gzip file: {error}") from None


def _fetch(url: str, name: str) -> bytes:
    headers = {"User-Agent": f"heedful/{__version__}"}
    with httpx.stream("GET", url, headers=headers, follow_redirects=True, timeout=30) as response:
        if not response.is_success:
            raise httpx.HTTPError(f"the server answered {response.status_code} {response.reason_phrase}")
        if response.headers.get("Content-Type", "").startswith("text/html"):  # would stay in the cache for good
            raise httpx.HTTPError("the server sent a web page in its place")
        size, chunks = int(response.headers.get("Content-Length", 0)), []
        with tqdm(desc=name, total=size or None, unit="B", unit_scale=True, disable=None) as bar:
            for chunk in response.iter_bytes():
                chunks.append(chunk)
                bar.update(len(chunk))
        return b"".join(chunks)
