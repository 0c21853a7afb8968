"""From tokens' bytes to text, a token at a time."""

import codecs
from collections.abc import Sequence


class Detokenizer:
    """Holds back half a character, and ends the text at the first stop string to be completed.

    Unless `keep_stop`, that string is cut off, so text is also held back for as long as it may be the start of one.
    """

    def __init__(self, stops: Sequence[str] = (), keep_stop: bool = True) -> None:
        self.stopped = False
        self._stops, self._keep_stop = stops, keep_stop
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._tail = ""  # the end of the text so far, from where a stop string may have begun

    def add(self, piece: bytes, *, last: bool = False, may_stop: bool = True) -> str:
        """The text that `piece` adds."""
        text = self._decoder.decode(piece, last)
        if not self._stops:
            return text
        window = self._tail + text
        if may_stop and (found := [(at + len(stop), at) for stop in self._stops if (at := window.find(stop)) >= 0]):
            self.stopped, (end, start) = True, min(found)
            return window[len(self._tail) : end] if self._keep_stop else window[:start]
        safe = (
            len(window) if last else next((at for at in range(len(window)) if self._begins(window[at:])), len(window))
        )
        self._tail = window[safe:]
        return text if self._keep_stop else window[:safe]

    def _begins(self, text: str) -> bool:
        return any(stop.startswith(text) and stop != text for stop in self._stops)


def spell(pieces: Sequence[bytes]) -> list[str]:
    """What each piece adds to the text. A character that spans pieces comes with the last of them."""
    text = Detokenizer()
    return [text.add(piece, last=place == len(pieces)) for place, piece in enumerate(pieces, 1)]
