"""Text in which everything that must not change is set aside, each thing behind a one-character mask."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import regex

# Unicode reserves these code points for a program's own use.
WORD = "\ufdd0"  # takes the place of a word in its sentence: a placeholder, a URL, a piece of code
OPEN = "\ufdd1"  # clings to what follows: <b>, an opening quote
CLOSE = "\ufdd2"  # clings to what precedes: </b>, a closing quote
LOOSE = "\ufdd3"  # stands between words: an emoji, <img>
BREAK = "\n"  # a line break inside a paragraph, with its indent
MARKS = OPEN + CLOSE + LOOSE + BREAK  # what the network never sees
MASKS = WORD + MARKS
INVISIBLE = "\u00ad\u200b\ufeff"  # hints for wrapping, which mean nothing in a translation

_MASK = regex.compile(f"[{MASKS}]")
_GROUPS = {"word": WORD, "open": OPEN, "close": CLOSE, "loose": LOOSE}


@dataclass(frozen=True)
class Masked:
    text: str
    kept: tuple[str, ...] = ()  # what each mask in `text` stands for, as it will be written out
    escape: Callable[[str], str] = str  # how the rest of `text` is written out

    @classmethod
    def join(cls, pieces: Iterable[str | tuple[str, str]], escape: Callable[[str], str] = str) -> "Masked":
        """From stretches of text and (mask, kept) pairs. A mask character in the text is itself kept."""
        text, kept = [], []
        for piece in pieces:
            if isinstance(piece, str):
                text.append(_MASK.sub(LOOSE, piece))
                kept += _MASK.findall(piece)
            else:
                text.append(piece[0])
                kept.append(piece[1])
        return cls("".join(text), tuple(kept), escape)

    @property
    def masks(self) -> list[str]:
        return _MASK.findall(self.text)

    def hide(self, pattern: regex.Pattern[str], only: Callable[[regex.Match[str]], bool] | None = None) -> "Masked":
        """Mask each match as its group says: word, open, close or loose. A match may swallow older masks."""
        matches = list(filter(only, pattern.finditer(self.text)))
        if not matches:
            return self
        parts = self.cut(offset for match in matches for offset in match.span())
        text, kept = [], []
        for match in matches:
            before, found = next(parts), next(parts)
            text += [before.text, _GROUPS[str(match.lastgroup)]]
            kept += [*before.kept, found.reveal()]
        rest = next(parts)
        return Masked("".join(text) + rest.text, (*kept, *rest.kept), self.escape)

    def cut(self, offsets: Iterable[int]) -> Iterator["Masked"]:
        """The parts between rising `offsets`, from the start of the text to its end."""
        start = used = 0
        for stop in (*offsets, len(self.text)):
            text = self.text[start:stop]
            masks = sum(map(text.count, MASKS))
            yield Masked(text, self.kept[used : used + masks], self.escape)
            start, used = stop, used + masks

    def reveal(self) -> str:
        """The text as it is written out."""
        kept = iter(self.kept)
        return _MASK.sub(lambda _: next(kept), self.escape(self.text))
