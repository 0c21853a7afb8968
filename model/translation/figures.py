"""Numbers and brackets. A network may restyle them, as 1,500 to 1 500, but it must not lose them."""

import regex

from heedful.model.translation.masked import Masked
from heedful.model.translation.placeholders import compile_pattern, hide_runs

BRACKETS = "()[]"
FEWEST_DIGITS = 2  # a single digit may well be spelled out

_NUMBER = r"[0-9]++(?:[.,:/\-\u00a0\u202f][0-9]++|\ [0-9]{3}(?![0-9]))*+"
_FIGURES = compile_pattern(rf"(?P<word>\p{{Sc}}?{_NUMBER}) | (?P<open>[(\[]) | (?P<close>[)\]])")


def loses_figures(source: str, target: str) -> bool:
    if any(source.count(bracket) != target.count(bracket) for bracket in BRACKETS):
        return True
    written = _numbers(target.replace("h", ":"))  # 10h30
    return any(len(digits) >= FEWEST_DIGITS and digits not in written for digits in _numbers(source))


def hide_figures(sentence: Masked) -> Masked:
    return hide_runs(sentence.hide(_FIGURES))


def _numbers(text: str) -> list[str]:
    return [regex.sub("[^0-9]", "", number) for number in regex.findall(_NUMBER, text)]
