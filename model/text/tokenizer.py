"""A language model's tokenizer: one interface to SentencePiece, to a tokenizer.json, and to having none."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol

from heedful.model.checkpoint import TOKENIZER, TOKENIZER_JSON, tokenizer_name
from heedful.model.errors import InputError
from heedful.model.text import chat, sentence_pieces
from heedful.model.text.json_pieces import JsonPieces

SEAM = 64  # tokens after a cut in a text that may differ from those of the whole text
GLANCE = 6  # characters that hold more than a token of usual text


class Pieces(Protocol):
    """One kind of tokenizer file."""

    spellings: list[bytes]  # by token, what it adds to a text
    ordinary: list[int]  # the tokens that are neither special nor a fallback for a byte
    specials: dict[str, int]  # the tokens that a text can call by name
    prompts_name_specials: bool  # whether a plain prompt can
    bos: int | None
    eos: int | None
    adds_bos: bool  # whether the file says that a prompt starts with `bos`

    def encode(self, text: str, special: bool) -> list[int]: ...

    def spans(self, text: str) -> list[tuple[int, int, int]]: ...

    def name(self, token: int) -> str | None: ...


class NoPieces:
    adds_bos = prompts_name_specials = False

    def __init__(self, size: int, reason: str) -> None:
        self.spellings, self.ordinary = [b""] * size, list(range(size))
        self.specials: dict[str, int] = {}
        self.bos: int | None = None
        self.eos: int | None = None
        self._problem = f"this model reads only token ids, since {reason}: give it a tokenizer with --tokenizer"

    def encode(self, text: str, special: bool) -> list[int]:
        raise InputError(self._problem)

    def spans(self, text: str) -> list[tuple[int, int, int]]:
        raise InputError(self._problem)

    def name(self, token: int) -> None:
        return None


class Tokenizer:
    def __init__(self, file: bytes | None, settings: Mapping[str, Any] | None = None) -> None:
        """`file` is a SentencePiece model or a tokenizer.json, and `settings` are those of tokenizer_config.json."""
        self.file, self.settings = file or b"", dict(settings or {})
        self._pieces: Pieces
        if file:
            is_json = tokenizer_name(file) == TOKENIZER_JSON
            self._pieces = JsonPieces(file, self.settings) if is_json else sentence_pieces.SentencePieces(file)
        elif isinstance(size := self.settings.get("ids_only"), int):
            self._pieces = NoPieces(size, self.settings.get("reason", "it has no tokenizer"))
        else:
            raise InputError(f"{TOKENIZER} is missing or empty")
        self._bytes, self.bos, self.eos = self._pieces.spellings, self._pieces.bos, self._pieces.eos
        self.adds_bos, self.ordinary, self.reads_text = self._pieces.adds_bos, self._pieces.ordinary, bool(file)
        self.longest = max(1, *map(len, self._bytes), *map(len, self._pieces.specials))  # bytes in a token
        self.chat_template = chat.template_in(self.settings)

    @classmethod
    def train(cls, lines: Sequence[str], vocab_size: int) -> "Tokenizer":
        """Learn at most `vocab_size` pieces by byte-pair encoding. The same lines give the same tokenizer."""
        return cls(sentence_pieces.train(lines, vocab_size))

    @classmethod
    def absent(cls, size: int, reason: str = "it has no tokenizer") -> "Tokenizer":
        """For a model that works on ids alone."""
        return cls(None, {"ids_only": size, "reason": reason})

    def __len__(self) -> int:
        """How many tokens can be sampled. A model's embedding may have rows of padding after them."""
        return len(self._bytes)

    def encode(self, text: str, special: bool = False) -> list[int]:
        """The text's tokens, with no BOS. Text that spells a special token stays text, unless `special`."""
        return self._pieces.encode(_checked(text), special)

    def encode_prompt(self, text: str) -> list[int]:
        """As the model's makers read a prompt: transformers' tokenizers find special tokens in it, and ours don't."""
        return self.encode(text, self._pieces.prompts_name_specials)

    def fewest_tokens(self, text: str, limit: int) -> int:
        """A lower bound that reads only enough to pass `limit`: tokenising takes 150 bytes for each character."""
        least, head = len(text) // self.longest if self.reads_text else 0, GLANCE * (limit + SEAM)
        while least <= limit and 2 * head <= len(text):
            least, head = len(self.encode_prompt(text[:head])) - SEAM, 2 * head
        return least

    def encode_chat(self, messages: Sequence[Mapping[str, Any]], /, **variables: Any) -> list[int]:
        """The tokens that ask for the next turn. Only the template can write special tokens."""
        if self.chat_template is None:
            raise InputError("this model has no chat template, so it can only continue a text")
        given, named = variables | {"messages": messages}, chat.named_tokens(self.settings)
        parts = chat.render(self.chat_template, given, named, self._pieces.specials)
        return [token for text, special in parts for token in self.encode(text, special)]

    def spans(self, text: str) -> list[tuple[int, int, int]]:
        """Each token of `encode_prompt(text)`, with its start and stop in the text's UTF-8 bytes."""
        return self._pieces.spans(_checked(text))

    def decode(self, tokens: Iterable[int]) -> str:
        return b"".join(map(self.bytes_of, tokens)).decode(errors="replace")

    def bytes_of(self, token: int) -> bytes:
        """What a token adds to the text: perhaps part of a character, and nothing if it is special or padding."""
        return self._bytes[token] if token < len(self._bytes) else b""

    def label(self, token: int) -> str:
        """A token as shown to a person: its text, or a name such as <s> or <0xE2> where it has none."""
        if piece := self.bytes_of(token):
            return piece.decode(errors="ignore") or "".join(f"<0x{byte:02X}>" for byte in piece)
        return (token < len(self._bytes) and self._pieces.name(token)) or f"<{token}>"


def _checked(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"the text has a lone surrogate at character {error.start}") from None
    return text
