"""Finding the paragraphs of plain text and Markdown."""

from collections.abc import Iterator
from itertools import pairwise
from statistics import median
from typing import NamedTuple

import regex

from heedful.model.translation.masked import BREAK, Masked
from heedful.model.translation.placeholders import KEPT_WORDS, compile_pattern

_VERBATIM = compile_pattern(
    r"""(?m)(
        \A\ufeff?---\r?\n(?=[\w\-]+:)(?s:.*?)\n---\r?$                           # front matter
      | ^[\ \t>]*+(?:```[^`\n]*+|~~~[^\n]*+)$(?s:.*?)(?:\n[\ \t>]*+(?:```|~~~)|\Z)   # fenced code
      | ^\ {0,3}<!--(?s:.*?)(?:-->|\Z)
      | ^\ {0,3}\[[^\]\n^]{1,200}\]:\ +\S+(?:\ +".*")?\r?$                       # a link's definition
    )"""
)
_LINE = compile_pattern(
    r"""(?P<indent>[\h\ufeff>]*+)
    (?P<marker>(?:(?:[\-*+•–—]|\#{1,6}|\d{1,3}[.)]|\(?[a-z]\)|\[[\ xX]\]|\[\^\w+\]:)\h++)*+)
    (?P<body>[^\n\r\v\f\x85\u2028\u2029]*+)(?:\r\n|.|\n|\Z)"""
)
_DEFINED = regex.compile(r"(?m)^ {0,3}\[([^\]\n]{1,200})\]: ")
_BRACKETED = regex.compile(r"(?P<word>\[[^\[\]]{1,200}+\])")
_COLUMNS = regex.compile(r"(\t\h*+|(?<!\h)\h{3,}+|\h?(?<!\\)\|\h*+)")
_ENDED = regex.compile(r"""(?r)[\p{Sentence_Terminal}…:][\W_]{0,6}$""")
_INLINE = compile_pattern(
    r"""(?P<word>``[^\n]{1,500}?``|`[^`]{1,500}`|<(?:[a-z]{2,15}:|[\w.+\-]{1,64}@)[^\s<>]++>
        | \[[^\[\]]{1,200}+\]\[\] | (?<=\s)<\w{1,40}>(?=[\s.,!?]) | &\#?\w{1,30};
        | (?<![\w$])\$(?=[^\s\d])[^$\n]{1,200}(?<=\S)\$(?!\w))
    | (?P<close></[A-Za-z][^<>]*+> | \](?:\((?:[^()]|\([^()]*+\)){0,2000}+\)|\[[^\[\]]{0,100}\]))
    | (?P<loose>\[\^?\d{1,4}\] | \[\^\w{1,40}\] | <(?:br|img|hr)\b[^<>]*+> | <!--[^<>]*+> | \\[*_`\[\]\#|])
    | (?P<open><[A-Za-z][\w\-]*+(?:\s[^<>]*+)?/?> | !?\[(?=(?:[^\[\]]|\[[^\[\]]{0,200}+\]){0,500}+\][(\[]))
    | (?P<open>(?<![\w*~.,!?])(?:[*_]++|~~)(?=[^\s.,;:!?)]))
    | (?P<close>(?<=[^\s*_~])(?:[*_]++|~~)(?![^\W_]))
    | """
    + KEPT_WORDS.pattern  # in the same search, so that a * or _ in an address is no emphasis
)
WRAP_WIDTHS = range(30, 121)  # characters; nobody wraps lines at other widths


class _Line(NamedTuple):
    start: int  # of the body: what lies between the indent or list marker and any trailing space
    body: str
    marker: str
    width: int

    @property
    def stop(self) -> int:
        return self.start + len(self.body)


def read_text(text: str) -> Iterator[str | Masked]:
    """Paragraphs to translate, and between them the layout to copy."""
    links = {label.casefold() for label in _DEFINED.findall(text)}
    for index, stretch in enumerate(_VERBATIM.split(text)):
        for part in [stretch] if index % 2 else _paragraphs(stretch, may_wrap=True):
            yield part if isinstance(part, str) else part.hide(_BRACKETED, lambda found: _is_link(found, links))


def read_lines(text: str) -> Iterator[str | Masked]:
    """The same, with each line a paragraph."""
    return _paragraphs(text, may_wrap=False)


def _is_link(bracketed: regex.Match[str], links: set[str]) -> bool:
    """[guide] is a link where the document defines that label, and would stop being one in translation."""
    return bracketed[0][1:-1].casefold() in links


def _paragraphs(text: str, *, may_wrap: bool) -> Iterator[str | Masked]:
    lines = []
    for match in _LINE.finditer(text):
        start, body = match.start("body"), match["body"].rstrip()
        lines.append(_Line(start, body, match["marker"], start + len(body) - match.start()))
    pieces: list[str | tuple[str, str]] = []
    done = 0
    for line, wrapped in zip(lines, [False, *_wraps(lines)], strict=True):
        if wrapped and may_wrap:
            pieces += [(BREAK, text[done : line.start]), line.body]
            done = line.stop
        elif line.body:
            yield from _cells(pieces)
            yield text[done : line.start]
            pieces, done = [line.body], line.stop
    yield from _cells(pieces)
    yield text[done:]


def _cells(pieces: list[str | tuple[str, str]]) -> Iterator[str | Masked]:
    """Tabs, bars and wide gaps divide a line into cells."""
    paragraph = Masked.join(pieces).hide(_INLINE)
    parts = paragraph.cut(offset for gap in _COLUMNS.finditer(paragraph.text) for offset in gap.span())
    for index, part in enumerate(parts):
        yield part if index % 2 == 0 and part.text else part.reveal()


def _wraps(lines: list[_Line]) -> list[bool]:
    """For each line break, whether a sentence runs on across it.

    A small letter after the break is the sign. Before a capital, the sign is a line as full as those that have it.
    """
    prose = [False] * (len(lines) + 1)  # whether a sentence ends in this line or in a later one of its paragraph
    for index, line in reversed(list(enumerate(lines))):
        prose[index] = bool(line.body) and (prose[index + 1] or bool(_ENDED.search(line.body[-7:])))
    possible, sure = [], []
    for (line, after), in_prose in zip(pairwise(lines), prose[1:], strict=False):
        apart = not line.body or after.marker or "#" in line.marker or "|" in (line.body[0], after.body[:1])
        possible.append(in_prose and not apart and line.width < WRAP_WIDTHS.stop and "\t" not in line.body)
        greeting = line.width < WRAP_WIDTHS.start and line.body.endswith(",")
        runs_on = not greeting and not _ENDED.search(line.body[-7:]) and after.body[:1].islower()
        sure.append(possible[-1] and runs_on)
    widths = [line.width for line, wrap in zip(lines, sure, strict=False) if wrap and line.width in WRAP_WIDTHS]
    full = 0.9 * median(widths) if widths else WRAP_WIDTHS.stop
    return [
        wrap or (maybe and line.width + len(after.body.partition(" ")[0]) >= full)
        for (line, after), wrap, maybe in zip(pairwise(lines), sure, possible, strict=True)
    ]
