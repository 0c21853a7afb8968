"""Cutting a paragraph into sentences, and an overlong sentence into clauses."""

# ruff: noqa: SIM905

from collections.abc import Iterator

import regex

from heedful.model.translation.masked import CLOSE, LOOSE, MARKS, OPEN, WORD, Masked
from heedful.model.translation.placeholders import compile_pattern

# English, French and German. A title never ends a sentence, and the other abbreviations do so before a capital.
TITLES = frozenset(
    """Mr Mrs Ms Messrs Dr Prof Rev Hon Capt Col Gen Lt Sgt Maj Gov Sen St Ste Mt MM Mme Mmes Mlle Mgr Pr Hr Fr
    vs cf Cf viz e.g E.g i.e I.e P.S z.B d.h bzw ca vgl""".split()
)
ABBREVIATIONS = frozenset(
    """etc inc ltd co corp jr sr esq no nos nr vol fig ch chap sec art pp ed al approx dept est min max ft lb lbs
    oz ave rd tel jan feb mar apr jun jul aug sep sept oct nov dec janv févr avr juil déc av apr bd env ex
    tél usw""".split()
)
ORDINAL_DOT = frozenset("cs da de et fi hr hu nb no pl sk sl tr".split())  # languages that write "3. Mai"

_END = compile_pattern(
    rf"""(?<![.!?…])[.!?…]++(?:[)\]'’{CLOSE}{LOOSE}])*+(?:\h{CLOSE}++)?+(?=\s)
    | [;:][{CLOSE}]*+(?=\s) | —++ | (?<!-)--++ | (?<=\s)[–\-](?=\s)
    | [\p{{Sentence_Terminal}}--[.!?]]++[\p{{Pe}}{CLOSE}]*+"""
)
_LAST_WORD = regex.compile(r"(?r)[\w.'’]*")
_NEXT = regex.compile(rf"[^\w{WORD}]{{0,20}}+(.?)")
_DOTTED = regex.compile(r"(?:\p{L}{1,2}\.)+\p{L}")  # p.m, U.S.A

# Where to cut an overlong sentence, the best kind of place first.
_JOINTS = [
    compile_pattern(source)
    for source in (
        r"[；：]",
        rf",[{CLOSE}]*+(?=\s(?:and|but|or|so|yet|because|while|which|et|mais|ou|car|donc|puis|und|aber|oder|denn)\s)",
        rf",[{CLOSE}]*+(?=\s) | [，、] | (?=\s\() | \)(?=\s)",
        r"(?=\s(?:and|but|or|because|when|while|that|which|who|if|et|mais|ou|parce|quand|qui|que|si|und|aber)\s)",
        r"(?=\s(?:in|on|at|with|for|from|to|dans|sur|avec|pour|par|mit|für)\s)",
        r"(?=\s)",
        r"\X",
    )
]
_CORE = compile_pattern(rf"[\w{WORD}$£€¿¡(\[]")
_TAIL = compile_pattern(rf"(?r)[\s{MARKS}\-—–*_=\#~/|·•\\]*")
STAND_IN_LENGTH = 4  # characters that the network reads for a WORD


def split_sentences(paragraph: Masked, language: str, longest: int) -> Iterator[Masked]:
    """Parts of at most `longest` characters. A colon, a semicolon or a dash ends one too."""
    for sentence in paragraph.cut(_ends(paragraph.text, language)):
        yield from sentence.cut(_joints(sentence.text, 0, len(sentence.text), longest))


def peel(sentence: Masked) -> list[str | Masked]:
    """What is left to translate, between the text to copy at its edges."""
    if not any(map(str.isalpha, sentence.text)):
        return [sentence.reveal()]
    before, core, after = sentence.cut(_core(sentence.text))
    return [before.reveal(), core, after.reveal()]


def _ends(text: str, language: str) -> Iterator[int]:
    for end in _END.finditer(text):
        word = _matched(_LAST_WORD, text[max(0, end.start() - 20) : end.start()]).lstrip("'’")
        following = _matched(_NEXT, text[end.end() : end.end() + 21])[-1:]
        if end[0] == ".":
            initial = len(word) == 1 and word.isupper() and (word, language) != ("I", "en")
            ordinal = len(word) <= 2 and word.isdigit() and language in ORDINAL_DOT
            short = word.lower() in ABBREVIATIONS or _DOTTED.fullmatch(word) or (len(word) == 1 and word.islower())
            if word in TITLES or initial or ordinal or (short and not following.isupper()):
                continue
        yield end.end()


def _joints(text: str, start: int, stop: int, longest: int) -> Iterator[int]:
    """Cut at the best kind of joint that lies well inside, nearest to the middle, until every part is short enough."""
    if stop - start + (STAND_IN_LENGTH - 1) * text.count(WORD, start, stop) <= longest:
        return
    middle = (start + stop) // 2
    reach = min(longest, int(0.35 * (stop - start)))
    found = ([joint.end() for joint in kind.finditer(text, middle - reach, middle + reach)] for kind in _JOINTS)
    cut = min(next(filter(None, found), [middle]), key=lambda offset: abs(offset - middle))
    yield from _joints(text, start, cut, longest)
    yield cut
    yield from _joints(text, cut, stop, longest)


def _core(text: str) -> tuple[int, int]:
    """The span without the marks and dashes at its edges, except a tag whose partner is inside and may move."""
    first = _CORE.search(text)
    start, stop = first.start() if first else 0, len(text) - len(_matched(_TAIL, text))
    inside = text[start:stop]
    if inside.count(CLOSE) > inside.count(OPEN) or 0 <= inside.find(CLOSE) < inside.find(OPEN):
        start = len(text[:start].rstrip(OPEN))
    if inside.rfind(OPEN) > inside.rfind(CLOSE):
        stop = len(text) - len(text[stop:].lstrip(CLOSE))
    return start, stop


def _matched(pattern: regex.Pattern[str], text: str) -> str:
    match = pattern.match(text)
    return match[0] if match else ""
