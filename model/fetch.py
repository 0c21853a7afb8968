"""Fetching a model from the Hugging Face hub into its usual cache."""

import re
from fnmatch import fnmatch
from pathlib import Path

from heedful.model.errors import InputError

PATIENCE = 5  # seconds for the hub's first answer; its client would otherwise retry for minutes
TOKENIZER_FILES = ["*.json", "*.model", "*.spm", "merges.txt", "chat_template.jinja"]
MODEL_FILES = [*TOKENIZER_FILES, "model*.safetensors"]  # no pickle and no code

_HUB_ID = re.compile(r"(\w[\w.-]*)/\w[\w.-]*(@[\w./-]+)?", re.ASCII)


def is_hub_id(source: str) -> bool:
    """Whether `source` reads as OWNER/NAME[@REVISION], and not as a path into a folder that exists."""
    match = _HUB_ID.fullmatch(source)
    return match is not None and not Path(match[1]).exists()


def fetch(hub_id: str, files: list[str], landmark: str = "config.json") -> Path:
    """The folder that holds the model's `files`, which are patterns. When the hub is out of reach, the cache serves.

    `landmark` is a file that must be there.
    """
    import huggingface_hub as hub

    name, _, revision = hub_id.partition("@")
    revision = revision or "main"
    try:
        hub.get_hf_file_metadata(hub.hf_hub_url(name, landmark, revision=revision), timeout=PATIENCE)
    except Exception as error:  # whatever its HTTP library raises
        cached = hub.try_to_load_from_cache(name, landmark, revision=revision)
        if isinstance(cached, str):
            return Path(cached).parent
        refused = getattr(getattr(error, "response", None), "status_code", None) in (401, 403, 404)
        reason = "has no such model, or it is private" if refused else f"did not answer ({type(error).__name__})"
        raise InputError(f"{hub_id} is not a folder, and the Hugging Face hub {reason}") from None
    for file in hub.list_repo_files(name, revision=revision):
        if "/" not in file and any(fnmatch(file, pattern) for pattern in files):
            hub.hf_hub_download(name, file, revision=revision)
    return Path(hub.hf_hub_download(name, landmark, revision=revision)).parent
