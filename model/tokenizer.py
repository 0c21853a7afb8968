"""The language models' tokenizer: SentencePiece, set up so that any text comes back unchanged."""

import io
import re
from collections import Counter
from collections.abc import Iterable, Sequence

import sentencepiece

from heedful.model.errors import InputError

SPACE = "▁"  # how SentencePiece writes a space
RESERVED = 3 + 256  # unknown, BOS and EOS, then the bytes
BATCH = 256  # lines in a call of SentencePiece, whose results hold up every other thread while they are built
THREADED = 20_000  # characters, below which starting threads costs more than it saves

# SentencePiece would read a literal ▁ as a space, so it is a part of its own. No piece spans two lines.
_PARTS = re.compile(f"{SPACE}|[^\n{SPACE}]+\n*|\n+")


class Tokenizer:
    def __init__(self, file: bytes | None) -> None:
        if not file:
            raise InputError("tokenizer.model is missing or empty")
        try:
            self._pieces = pieces = sentencepiece.SentencePieceProcessor(model_proto=file)
        except RuntimeError:
            raise InputError("tokenizer.model is truncated, or is not a SentencePiece model") from None
        self.file = file
        self.bos: int = pieces.bos_id()
        self.eos: int = pieces.eos_id()
        self._bytes = [self._spell(token) for token in range(len(pieces))]
        self._literal_space = [pieces.piece_to_id(f"<0x{byte:02X}>") for byte in SPACE.encode()]
        self.longest = max(map(len, self._bytes))  # bytes in a token

    @classmethod
    def train(cls, lines: Sequence[str], vocab_size: int) -> "Tokenizer":
        """Learn at most `vocab_size` pieces by byte-pair encoding. The same lines give the same tokenizer."""
        if vocab_size < RESERVED + 16:
            raise InputError(f"vocab_size must be at least {RESERVED + 16}, since every byte has a token")
        counts = Counter("".join(lines))
        rare = {ord(character): " " for character, _ in counts.most_common()[(vocab_size - RESERVED) * 3 // 4 :]}
        if not counts.keys() - set(" ▅"):  # SentencePiece skips any line with its sign for the unknown
            raise InputError("the text holds nothing to learn a tokenizer from")
        file = io.BytesIO()
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=(line.translate(rare) if rare else line for line in lines),
            model_writer=file,
            model_type="bpe",
            vocab_size=vocab_size,
            hard_vocab_limit=False,
            byte_fallback=True,
            character_coverage=0.99995,
            split_digits=True,
            normalization_rule_name="identity",
            add_dummy_prefix=False,
            remove_extra_whitespaces=False,
            allow_whitespace_only_pieces=True,
            max_sentence_length=1 << 20,
            minloglevel=2,
        )
        return cls(file.getvalue())

    def __len__(self) -> int:
        return len(self._bytes)

    def encode(self, text: str) -> list[int]:
        """The text's tokens, with no BOS. Text that spells a special token stays text."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(f"the text has a lone surrogate at character {error.start}") from None
        parts = _PARTS.findall(text)
        tokens: list[int] = []
        for first in range(0, len(parts), BATCH):
            batch = parts[first : first + BATCH]
            threads = -1 if sum(map(len, batch)) > THREADED else 1
            for part, ids in zip(batch, self._pieces.encode(batch, num_threads=threads), strict=True):
                tokens += self._literal_space if part == SPACE else ids
        return tokens

    def decode(self, tokens: Iterable[int]) -> str:
        return b"".join(map(self.bytes_of, tokens)).decode(errors="replace")

    def bytes_of(self, token: int) -> bytes:
        """What a token adds to the text: perhaps part of a character, and nothing if it is special."""
        return self._bytes[token]

    def label(self, token: int) -> str:
        """A token as shown to a person: its text, or a name such as <s> or <0xE2> where it has none."""
        text = self._bytes[token].decode(errors="ignore")
        return text or self._pieces.id_to_piece(token)

    def _spell(self, token: int) -> bytes:
        piece: str = self._pieces.id_to_piece(token)
        if self._pieces.is_byte(token):
            return bytes([int(piece[1:-1], 16)])
        if self._pieces.is_control(token) or self._pieces.is_unknown(token):
            return b""
        return piece.replace(SPACE, " ").encode()
