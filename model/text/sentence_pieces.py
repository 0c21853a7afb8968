"""The tokenizer that heedful trains: SentencePiece, set up so that any text comes back unchanged."""

import io
import itertools
import re
from collections import Counter
from collections.abc import Sequence

import sentencepiece

from heedful.model.errors import InputError

SPACE = "▁"  # how SentencePiece writes a space
RESERVED = 3 + 256  # unknown, BOS and EOS, then the bytes
BATCH = 256  # lines in a call of SentencePiece, whose results hold up every other thread while they are built
THREADED = 20_000  # characters, below which starting threads costs more than it saves

# SentencePiece would read a literal ▁ as a space, so it is a part of its own. No piece spans two lines.
_PARTS = re.compile(f"{SPACE}|[^\n{SPACE}]+\n*|\n+")


class SentencePieces:
    prompts_name_specials = False

    def __init__(self, file: bytes) -> None:
        try:
            self._pieces = pieces = sentencepiece.SentencePieceProcessor(model_proto=file)
        except RuntimeError:
            raise InputError("tokenizer.model is truncated, or is not a SentencePiece model") from None
        self.bos: int | None = pieces.bos_id() if pieces.bos_id() >= 0 else None
        self.eos: int | None = pieces.eos_id() if pieces.eos_id() >= 0 else None
        self.adds_bos = self.bos is not None
        self.specials = {self.name(token): token for token in (self.bos, self.eos) if token is not None}
        self.spellings = [self._spell(token) for token in range(len(pieces))]
        self.ordinary = [token for token, text in enumerate(self.spellings) if text and not pieces.is_byte(token)]
        self._literal_space = [pieces.piece_to_id(f"<0x{byte:02X}>") for byte in SPACE.encode()]

    def encode(self, text: str, special: bool) -> list[int]:
        if special and self.specials:
            parts = re.split(f"({'|'.join(map(re.escape, self.specials))})", text)
            lists = ([self.specials[part]] if part in self.specials else self.encode(part, False) for part in parts)
            return list(itertools.chain.from_iterable(lists))
        parts = _PARTS.findall(text)
        tokens: list[int] = []
        for first in range(0, len(parts), BATCH):
            batch = parts[first : first + BATCH]
            threads = -1 if sum(map(len, batch)) > THREADED else 1
            for part, ids in zip(batch, self._pieces.encode(batch, num_threads=threads), strict=True):
                tokens += self._literal_space if part == SPACE else ids
        return tokens

    def spans(self, text: str) -> list[tuple[int, int, int]]:
        tokens = self.encode(text, False)
        at = [0, *itertools.accumulate(len(self.spellings[token]) for token in tokens)]
        return list(zip(tokens, at, at[1:], strict=False))

    def name(self, token: int) -> str:
        return str(self._pieces.id_to_piece(token))

    def _spell(self, token: int) -> bytes:
        piece: str = self._pieces.id_to_piece(token)
        if self._pieces.is_byte(token):
            return bytes([int(piece[1:-1], 16)])
        if self._pieces.is_control(token) or self._pieces.is_unknown(token):
            return b""
        return piece.replace(SPACE, " ").encode()


def train(lines: Sequence[str], vocab_size: int) -> bytes:
    """The file of a byte-pair tokenizer."""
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
    return file.getvalue()
