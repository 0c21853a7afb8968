"""Language codes, their names, and telling which language a text is in."""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from heedful.model.errors import InputError

Pair = tuple[str, str]  # source and target

AUTO = "auto"
SAMPLE = 2000  # characters that detection reads
PRIOR = 10  # how much likelier an expected language is than another, before the text is read

_loading = threading.Lock()


class Detection(NamedTuple):
    language: str
    confidence: float  # 0 to 100


def detect(text: str, expected: Sequence[str]) -> Detection:
    """The likeliest of the `expected` languages, the first in a tie, unless another is likelier than not.

    A few words say little, so without that bias "Hello" would be Breton.
    """
    with _loading:
        identifier = _identifier()
    chances: dict[str, float] = dict(identifier.rank(text[:SAMPLE]))
    del chances["zxx"]  # "not a language"
    favoured = {code: PRIOR * chances.get(_base(code), 0) for code in expected}
    for code in expected:
        chances.pop(_base(code), None)
    total = sum(favoured.values()) + sum(chances.values()) or 1
    chances = favoured | {code: chance for code, chance in chances.items() if not expected or chance > total / 2}
    best = max(chances, key=chances.__getitem__)
    return Detection(best, round(100 * chances[best] / total, 1))


def choose_pair(
    pairs: Sequence[Pair], source: str | None, target: str | None, prose: Callable[[], str]
) -> tuple[Pair, Detection | None]:
    """One of `pairs`, or one language twice when there is nothing to translate.

    A missing code is filled in where only one fits. `prose` gives the text, in case its language has to be detected.
    """
    offered = ", ".join("-".join(pair) for pair in pairs[:20]) + ", …" * (len(pairs) > 20)
    known = list(dict.fromkeys(code for pair in pairs for code in pair))

    def resolve(field: str, code: str) -> str:
        spelled = code.strip().lower().replace("_", "-")
        for candidate in (spelled, _base(spelled)):  # en-GB is served by en
            for language in known:
                if language.lower() == candidate:
                    return language
        raise InputError(f"{field}: {code[:20]!r} is not supported; the pairs are {offered}")

    target = None if target is None else resolve("target", target)
    sources = list(dict.fromkeys(pair[0] for pair in pairs if target in (None, pair[1])))
    detection = None
    if source is None and len(sources) == 1 and all(pair[0] == sources[0] for pair in pairs):
        source = sources[0]
    elif source is None or source.strip().lower() == AUTO:
        detection = detect(prose(), list(dict.fromkeys([*sources, *known])))
        source = detection.language
        if source not in known:
            raise InputError(f"source: the text seems to be {name_of(source)}, and the pairs are {offered}")
    else:
        source = resolve("source", source)
    targets = [pair[1] for pair in pairs if pair[0] == source and target in (None, pair[1])]
    if source == target:
        return (source, source), detection
    if not targets:
        into = f" into {name_of(target)}" if target else ""
        raise InputError(f"{name_of(source)} cannot be translated{into}; the pairs are {offered}")
    if len(set(targets)) > 1:
        raise InputError(f"target: choose one of {', '.join(dict.fromkeys(targets))}")
    return (source, targets[0]), detection


def name_of(code: str) -> str:
    """The English name of a language, or else its code."""
    from iso639 import Lang, is_language

    if not is_language(_base(code)):
        return code
    name = Lang(_base(code)).name.partition(" (")[0]
    return f"{name} ({code.partition('-')[2]})" if "-" in code else name


def shortest_code(code: str) -> str:
    """fr for fra, and pt-BR for pt_BR."""
    from iso639 import Lang, is_language

    base, dash, region = code.replace("_", "-").partition("-")
    return ((is_language(base) and Lang(base).pt1) or base) + dash + region


def _base(code: str) -> str:
    return code.partition("-")[0]


@functools.cache
def _identifier() -> Any:
    from py3langid.langid import MODEL_FILE, LanguageIdentifier  # type: ignore[import-untyped]

    return LanguageIdentifier.from_model_file(MODEL_FILE, norm_probs=True)
