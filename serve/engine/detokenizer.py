"""From tokens' bytes to text, a token at a time."""

import codecs
from collections.abc import Sequence


class Detokenizer:
    """Holds back half a character, and ends the text just after the first stop string to be completed."""

    def __init__(self, stops: Sequence[str] = ()) -> None:
        self.stopped = False
        self._stops = stops
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._reach = max(map(len, stops), default=0)
        self._tail = ""  # the end of the text so far, where a stop string may have begun

    def add(self, piece: bytes, *, last: bool = False) -> str:
        """The text that `piece` adds."""
        text = self._decoder.decode(piece, last)
        if self._stops:
            window = self._tail + text
            if ends := [window.index(stop) + len(stop) for stop in self._stops if stop in window]:
                self.stopped = True
                return window[len(self._tail) : min(ends)]
            self._tail = window[-self._reach :]
        return text
