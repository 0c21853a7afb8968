"""Finding the paragraphs of an HTML page or fragment. No tree is built, so every tag comes back as it was written."""

# ruff: noqa: SIM905

import html
from collections.abc import Iterator

import regex

from heedful.model.translation.masked import BREAK, CLOSE, LOOSE, OPEN, WORD, Masked
from heedful.model.translation.placeholders import compile_pattern

INLINE = frozenset(
    """a abbr b bdi bdo big cite data del dfn em font i ins mark nobr q s small span strike strong sub sup time u
    wbr""".split()
)
CODE = frozenset("code kbd math samp tt var".split())  # left as they are, as a word of their sentence
RAW = frozenset("script style textarea".split())  # left as they are, and what looks like a tag in them is none
LEFT_ALONE = CODE | RAW | {"pre", "svg"}
VOID = frozenset("area base br col embed hr img input link meta source track wbr".split())
FLOATING = frozenset("img svg".split())
LISTS = frozenset("dl ol select table ul".split())
ENDED_BY = {  # elements whose end tag may be left out, and the tags that end them then
    name: frozenset(tags.split())
    for names, tags in {
        "p": """p address article aside blockquote body dd details div dl dt fieldset figure footer form h1 h2 h3 h4 h5
            h6 header hr li main nav ol pre section table td th tr ul""",
        "li": "li",
        "dt dd": "dt dd",
        "td th": "td th tr",
        "tr": "tr",
        "option": "option optgroup",
    }.items()
    for name in names.split()
}

_TAG = compile_pattern(
    r"""(?s)<!--.*?(?:-->|\Z) | <!\[CDATA\[.*?(?:\]\]>|\Z) | <\?.*?(?:\?>|\Z) | <![^>]*+>?
    | <(?P<closing>/)?(?P<name>[A-Za-z][^\s/>]*+)(?:[^>=]++|=\s*+(?:"[^"]*+"?|'[^']*+'?)?)*+>?"""
)
_NO_TRANSLATE = regex.compile(r"""(?i)\stranslate\s*+=\s*+["']?no\b|["'\s=]notranslate["'\s>]""")
_ENTITY = regex.compile(r"&#?\w{1,32};?")
_NEWLINE = regex.compile(r"((?<![ \t])[ \t]*+[\r\n][ \t\r\n]*+)")
_NEW_ITEM = regex.compile(rf"{CLOSE}[\s|·•/{CLOSE}{LOOSE}]{{0,40}}+(?={OPEN}[\s{OPEN}{LOOSE}]{{0,40}}+\p{{Lu}})")
_RUNS_ON = regex.compile(r"(?:\s|<[^<>]{0,200}>){0,200}+\p{Ll}")


def escape(text: str) -> str:
    return html.escape(text, quote=False).replace("\u00a0", "&nbsp;")


def read_html(page: str) -> Iterator[str | Masked]:
    """Paragraphs to translate, and between them the markup to copy."""
    pieces: list[str | tuple[str, str]] = []
    start = done = 0  # of the paragraph, and of what has been read
    while tag := _TAG.search(page, done):
        pieces += _words(page[done : tag.start()])
        mask, done = _classify(page, tag)
        if mask:
            pieces.append((mask, page[tag.start() : done]))
        else:
            yield from _paragraph(pieces, page[start : tag.start()])
            yield page[tag.start() : done]
            pieces, start = [], done
    yield from _paragraph([*pieces, *_words(page[done:])], page[start:])


def _classify(page: str, tag: regex.Match[str]) -> tuple[str | None, int]:
    """The mask for `tag`, or None if it ends a paragraph, and where the markup that it starts ends."""
    name, stop = (tag["name"] or "").lower(), tag.end()
    has_content = name and not tag["closing"] and name not in VOID and not tag[0].endswith("/>")
    if has_content and (name in LEFT_ALONE or _NO_TRANSLATE.search(tag[0])):
        mask = WORD if name in INLINE | CODE else LOOSE if name in FLOATING else None
        return mask, _element_end(page, name, stop)
    if name in INLINE:
        return CLOSE if tag["closing"] else OPEN, stop
    if name == "br":
        after_greeting = page[max(0, tag.start() - 9) : tag.start()].rstrip().endswith(",")
        return LOOSE if _RUNS_ON.match(page, stop) and not after_greeting else None, stop
    return LOOSE if name in FLOATING or tag[0].startswith(("<!--", "<?")) else None, stop


def _element_end(page: str, name: str, start: int) -> int:
    if name in RAW:
        end = regex.compile(rf"(?i)</{name}\s*+>").search(page, start)
        return end.end() if end else len(page)
    if name in ENDED_BY:
        return _implied_end(page, name, start)
    depth = 1
    for tag in _TAG.finditer(page, start):
        if (tag["name"] or "").lower() == name and not (depth := depth + (-1 if tag["closing"] else 1)):
            return tag.end()
    return len(page)


def _implied_end(page: str, name: str, start: int) -> int:
    """An item ends at its end tag, at the next item or with its list. The items of a list inside it don't count."""
    depth = 0
    for tag in _TAG.finditer(page, start):
        found = (tag["name"] or "").lower()
        if not depth and found in ENDED_BY[name]:
            return tag.end() if tag["closing"] and found == name else tag.start()
        if found in LISTS and (depth := depth + (-1 if tag["closing"] else 1)) < 0:
            return tag.start()
    return len(page)


def _words(source: str) -> Iterator[str | tuple[str, str]]:
    for index, part in enumerate(_NEWLINE.split(source)):
        yield (BREAK, part) if index % 2 else _ENTITY.sub(lambda entity: html.unescape(entity[0]), part)


def _paragraph(pieces: list[str | tuple[str, str]], source: str) -> Iterator[str | Masked]:
    """Links in a row, as in a menu, are a paragraph each."""
    paragraph = Masked.join(pieces, escape)
    if any(map(str.isalpha, paragraph.text)):
        yield from paragraph.cut(item.end() for item in _NEW_ITEM.finditer(paragraph.text))
    else:
        yield source
