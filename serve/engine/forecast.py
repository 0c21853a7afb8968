"""How many pages a prompt will hold once it is read. That depends on how many of its keys die."""


class Forecast:
    """Goes by the latest prompts of about the same length, since longer ones keep a smaller share."""

    def __init__(self) -> None:
        self._rates: dict[int, float] = {}  # pages a token, by the length's octave

    def learn(self, length: int, pages: int) -> None:
        octave, rate = length.bit_length(), pages / length
        self._rates[octave] = (self._rates.get(octave, rate) + rate) / 2

    def pages(self, length: int) -> int:
        """0 for a length like none before."""
        return int(self._rates.get(length.bit_length(), 0) * length)
