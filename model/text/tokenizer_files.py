"""Finding a tokenizer: in a file, in a model's folder, or on the Hugging Face hub."""

import os
import re
from pathlib import Path
from typing import Any

from heedful.model import checkpoint
from heedful.model.checkpoint import CONFIG, TOKENIZER, TOKENIZER_JSON, TOKENIZER_SETTINGS, read_json
from heedful.model.errors import InputError
from heedful.model.fetch import TOKENIZER_FILES, fetch, is_hub_id
from heedful.model.text.textfile import decode_text
from heedful.model.text.tokenizer import Tokenizer

TEMPLATE, SPECIAL_TOKENS = "chat_template.jinja", "special_tokens_map.json"
_OLD_FORM = re.compile(rb'"type":\s*"Prepend"')  # as Llama 2's, whose spaces transformers may mark in another way


def open_tokenizer(source: str | os.PathLike[str]) -> Tokenizer:
    """From a tokenizer.json or SentencePiece file, a folder that holds one, or a hub id."""
    path = Path(source).expanduser()
    if path.is_file():
        file, settings = path.read_bytes(), None
        if path.name == TOKENIZER_JSON:
            settings = _settings(path.parent)
            file = _as_meant(path.parent, file, settings)
        try:
            return Tokenizer(file, settings)
        except InputError:
            raise InputError(f"{source} is neither a whole {TOKENIZER_JSON} nor a SentencePiece model") from None
    if not path.is_dir():
        if not isinstance(source, str) or not is_hub_id(source):
            raise InputError(f"the tokenizer {source} is neither a file nor a folder; a hub id reads OWNER/NAME")
        path = fetch(source, TOKENIZER_FILES, TOKENIZER_SETTINGS)
    if (tokenizer := tokenizer_in(path)) is None:
        raise InputError(f"{source} holds no {TOKENIZER_JSON} or {TOKENIZER}")
    return tokenizer


def tokenizer_in(folder: Path) -> Tokenizer | None:
    settings, file = _settings(folder), checkpoint.read_tokenizer(folder)
    is_older = (file or (folder / "merges.txt").is_file()) and not (folder / TOKENIZER_JSON).is_file()
    if is_older and ("tokenizer_class" in settings or "model_type" in read_json(folder / CONFIG, {})):
        file = _converted(folder)
    elif file:
        file = _as_meant(folder, file, settings)
    return Tokenizer(file, settings) if file is not None else None


def _settings(folder: Path) -> dict[str, Any]:
    settings = read_json(folder / SPECIAL_TOKENS, {}) | read_json(folder / TOKENIZER_SETTINGS, {})
    if (folder / TEMPLATE).is_file():
        settings["chat_template"] = decode_text((folder / TEMPLATE).read_bytes(), str(folder / TEMPLATE))
    return settings


def _as_meant(folder: Path, file: bytes, settings: dict[str, Any]) -> bytes:
    """A tokenizer.json as transformers runs it. One in a checkpoint of ours has been through here already."""
    if "tokenizer_class" in settings and _OLD_FORM.search(file) and "format" not in read_json(folder / CONFIG, {}):
        return _converted(folder)
    return file


def _converted(folder: Path) -> bytes:
    """Hugging Face's older files as a tokenizer.json. Part of their meaning is in transformers' code."""
    from transformers import AutoTokenizer

    try:
        tokenizer: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False, local_files_only=True)
        return str(tokenizer.backend_tokenizer.to_str()).encode()
    except Exception as error:  # whatever a damaged file leads to
        raise InputError(f"the tokenizer files in {folder} are of an older form and fail to convert: {error}") from None
