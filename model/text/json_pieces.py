"""Hugging Face's tokenizer.json, run by the `tokenizers` library."""

import functools
import itertools
import re
from collections.abc import Mapping
from typing import Any

import tokenizers

from heedful.model.errors import InputError
from heedful.model.text.chat import named_tokens

USUAL = {"bos_token": ("<s>", "<|endoftext|>"), "eos_token": ("</s>", "<|endoftext|>")}  # where the settings name none

# A byte-level vocabulary writes each unprintable byte as a character from U+0100 on.
_UNPRINTABLE = (*range(33), *range(127, 161), 173)
_TO_LATIN_1 = {256 + place: byte for place, byte in enumerate(_UNPRINTABLE)}
_BYTE = re.compile(r"<0x([0-9A-F]{2})>")


class JsonPieces:
    prompts_name_specials = True

    def __init__(self, file: bytes, settings: Mapping[str, Any]) -> None:
        self._file = file
        self._parsing = self._open()
        added = self._parsing.get_added_tokens_decoder()
        self.specials: dict[str, int] = {token.content: number for number, token in added.items() if token.special}
        self.spellings = self._spell()
        for number, token in added.items():
            self.spellings[number] = b"" if token.special else token.content.encode()
        self.ordinary = [token for token, text in enumerate(self.spellings) if text and token not in added]
        self.bos, self.eos = (self._find(role, named_tokens(settings)) for role in USUAL)
        prompt = self._parsing.encode("a")
        self.adds_bos: bool = prompt.special_tokens_mask[:1] == [1]
        if self.adds_bos:
            self.bos = prompt.ids[0]

    def encode(self, text: str, special: bool) -> list[int]:
        library = self._parsing if special else self._literal
        ids: list[int] = library.encode_batch_fast([text], add_special_tokens=False)[0].ids  # a batch frees the GIL
        return ids

    def spans(self, text: str) -> list[tuple[int, int, int]]:
        """The library counts in characters, so the tokens that share a character each span all of it."""
        found = self._parsing.encode_batch([text], add_special_tokens=False)[0]
        at = [0, *itertools.accumulate(len(character.encode()) for character in text)]
        return [(token, at[start], at[stop]) for token, (start, stop) in zip(found.ids, found.offsets, strict=True)]

    def name(self, token: int) -> str | None:
        name: str | None = self._parsing.id_to_token(token)
        return name

    @functools.cached_property
    def _literal(self) -> tokenizers.Tokenizer:
        """A second copy, since the library's switch belongs to the tokenizer, which threads share."""
        library = self._open()
        library.encode_special_tokens = True
        return library

    def _open(self) -> tokenizers.Tokenizer:
        try:
            library = tokenizers.Tokenizer.from_str(self._file.decode("utf-8-sig"))
        except Exception as error:  # the library raises nothing narrower
            raise InputError(f"tokenizer.json is truncated, or is not a tokenizer: {error}") from None
        library.no_truncation()
        library.no_padding()
        return library

    def _find(self, role: str, named: Mapping[str, str]) -> int | None:
        if role in named:
            number: int | None = self._parsing.token_to_id(named[role])
            return number
        return next((self.specials[name] for name in USUAL[role] if name in self.specials), None)

    def _spell(self) -> list[bytes]:
        library, vocabulary = self._parsing, self._parsing.get_vocab()
        spellings = [b""] * (max(vocabulary.values(), default=0) + 1)
        byte_level = library.decoder is not None and library.decoder.decode(["aĠ"]) == "a "
        for piece, token in vocabulary.items():
            if byte_level:
                spellings[token] = piece.translate(_TO_LATIN_1).encode("latin-1", "replace")
            elif byte := _BYTE.fullmatch(piece):
                spellings[token] = bytes.fromhex(byte[1])
            else:  # decoded alone, it would lose its leading space
                spellings[token] = library.decode([token, token])[len(library.decode([token])) :].encode()
        return spellings
