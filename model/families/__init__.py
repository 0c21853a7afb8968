"""The checkpoint formats of language models. Each is only a mapping of config fields and weight names."""

from typing import Any

from heedful.model import checkpoint
from heedful.model.families.dilution import DilutionAttention
from heedful.model.families.family import Family
from heedful.model.families.gpt2 import GPT2
from heedful.model.families.llama import Llama
from heedful.model.families.native import Native
from heedful.model.lm import LanguageModel

MODEL_TYPES: dict[str, type[Family]] = {"gpt2": GPT2, "llama": Llama, "mistral": Llama, "qwen2": Llama, "qwen3": Llama}


def family_of(header: dict[str, Any]) -> Family | None:
    """What reads the folder with this config.json, if it is a language model's. Unsupported fields are refused here."""
    if header.get("format") == checkpoint.FORMAT:
        return Native(header) if header.get("kind") == LanguageModel.kind else None
    if header.get("format") == DilutionAttention.FORMAT:
        return DilutionAttention(header)
    family = MODEL_TYPES.get(str(header.get("model_type")))
    return family(header) if family else None
