"""One SentencePiece vocabulary for both languages, so that a name has the same tokens on each side."""

import io
import re
import unicodedata
from collections.abc import Iterable, Sequence

import sentencepiece

from heedful.model.errors import InputError

PAD, UNKNOWN, START, END = range(4)
SAMPLE = 1_000_000  # sentences that a vocabulary is learned from

_PLAIN = str.maketrans("‘’“”", "''\"\"", "\u00ad\u200b\ufeff")
_SURROGATE = re.compile("[\ud800-\udfff]")


def normalise(text: str) -> str:
    """One spelling for accents, quotes and spaces. Unlike NFKC, it leaves m² and ½ alone."""
    if _SURROGATE.search(text):
        raise InputError("the text holds a lone surrogate, which is not valid Unicode")
    return " ".join(unicodedata.normalize("NFC", text).translate(_PLAIN).split())


class Vocabulary:
    """A character without a token is spelled in bytes, so nothing is ever unknown."""

    def __init__(self, file: bytes) -> None:
        self.file = file
        try:
            self._processor = sentencepiece.SentencePieceProcessor(model_proto=file)
        except RuntimeError:
            raise InputError("the tokenizer is not a SentencePiece model") from None

    @classmethod
    def learn(cls, sentences: Sequence[str], size: int) -> "Vocabulary":
        """At most `size` tokens; fewer if the text is too small to yield them."""
        file = io.BytesIO()
        try:
            sentencepiece.SentencePieceTrainer.train(
                sentence_iterator=map(normalise, sentences[:: len(sentences) // SAMPLE + 1]),
                model_writer=file,
                model_type="bpe",
                vocab_size=size,
                hard_vocab_limit=False,
                character_coverage=0.99999,
                byte_fallback=True,
                split_digits=True,
                normalization_rule_name="identity",
                pad_id=PAD,
                unk_id=UNKNOWN,
                bos_id=START,
                eos_id=END,
                minloglevel=2,
            )
        except RuntimeError as error:
            raise InputError(f"vocabulary: could not learn {size} tokens from this text: {error}") from None
        return cls(file.getvalue())

    def __len__(self) -> int:
        return len(self._processor)

    def encode(self, text: str) -> list[int]:
        """The tokens of `text`, then END."""
        return [*self._processor.encode(normalise(text)), END]

    def decode(self, tokens: Sequence[int]) -> str:
        """Bytes that make no character are left out."""
        return " ".join(self._processor.decode(list(tokens)).replace("\ufffd", "").split())

    def labels(self, tokens: Iterable[int]) -> list[str]:
        """What to write beside each token on a map. A word's first token starts with a space."""
        return [self._processor.id_to_piece(token).replace("▁", " ") for token in tokens]
