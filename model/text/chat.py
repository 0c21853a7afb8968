"""Chat templates. A template comes with a downloaded model, so it runs in Jinja's sandbox."""

import functools
import json
import re
import uuid
from collections.abc import Callable, Collection, Mapping, Sequence
from datetime import datetime
from typing import TYPE_CHECKING, Any, NoReturn

from heedful.model.errors import InputError

if TYPE_CHECKING:
    from jinja2 import Template

_GENERATION = re.compile(r"(\{%-?\s*(?:end)?)generation(\s*-?%\})")  # transformers' mark for a training mask


def template_in(settings: Mapping[str, Any]) -> str | None:
    """The template in a tokenizer_config.json, or the default of several."""
    found = settings.get("chat_template")
    if isinstance(found, list):
        named = (entry for entry in found if isinstance(entry, dict) and entry.get("name") == "default")
        found = next(named, {}).get("template")
    return found if isinstance(found, str) and found else None


def named_tokens(settings: Mapping[str, Any]) -> dict[str, str]:
    """`bos_token`, `eos_token` and their like, from a tokenizer_config.json."""
    tokens = {name: value.get("content") if isinstance(value, dict) else value for name, value in settings.items()}
    return {name: text for name, text in tokens.items() if name.endswith("_token") and isinstance(text, str)}


def render(
    template: str, given: Mapping[str, Any], named: Mapping[str, str], specials: Collection[str]
) -> list[tuple[str, bool]]:
    """The prompt in parts, each with whether to read special tokens in it. Usually it is one part.

    `given` holds the messages and the caller's other variables, and `named` the tokenizer's `named_tokens`.
    A message that spells a special token must not end its own turn. So such spellings pass through the template
    as marks, and the stretch of text around each, up to the template's own special tokens, is read as plain text.
    """
    names, mark = sorted(specials, key=len, reverse=True), uuid.uuid4().hex
    special = re.compile(f"({'|'.join(map(re.escape, names)) or '(?!)'})")
    marked = _map_strings(given, lambda text: special.sub(lambda found: f"{mark}{names.index(found[0])};", text))
    try:
        prompt = _compile(template).render(
            {"add_generation_prompt": True, "tools": None, "documents": None, **named, **marked}
        )
    except Exception as error:  # a template is a program, and can fail in any way
        raise InputError(f"the model's chat template refused these messages: {error}") from None
    if mark not in prompt:
        return [(prompt, True)]
    unmark = functools.partial(re.sub, rf"{mark}(\d+);", lambda found: names[int(found[1])])
    return [(unmark(part), mark not in part) for part in special.split(prompt) if part]


def _map_strings(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return change(value)
    if isinstance(value, Mapping):
        return {name: _map_strings(item, change) for name, item in value.items()}
    return [_map_strings(item, change) for item in value] if isinstance(value, Sequence) else value


@functools.lru_cache(16)
def _compile(template: str) -> "Template":
    """With the settings and helpers that transformers gives a template."""
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    def refuse(message: str) -> NoReturn:
        raise InputError(message)

    jinja = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
    jinja.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    jinja.globals.update(raise_exception=refuse, strftime_now=lambda form: datetime.now().strftime(form))
    return jinja.from_string(_GENERATION.sub(r"\1with\2", template))
