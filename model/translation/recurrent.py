"""The translator that heedful trains and ships: from text to tokens, through the network, and back."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Self

import torch
from pydantic import StringConstraints

from heedful.model.checkpoint import TOKENIZER, Checkpoint
from heedful.model.config import Config
from heedful.model.errors import InputError
from heedful.model.translation.base import Alignment, Translator
from heedful.model.translation.beam import beam_search, longest_translation
from heedful.model.translation.network import Network, NetworkConfig
from heedful.model.translation.vocabulary import PAD, START, Vocabulary

Language = Annotated[str, StringConstraints(pattern=r"^[a-z]{2,3}(-[A-Za-z0-9]{2,8})*$")]
Tokens = tuple[int, ...]

BATCH_TOKENS = 8192  # source tokens × beam size in one search
MOST_TOKENS = 1024  # in one sentence; `translate` cuts a text into far shorter ones


class TranslatorConfig(Config):
    source: Language
    target: Language
    network: NetworkConfig = NetworkConfig()


class RecurrentTranslator(Translator):
    config: TranslatorConfig

    def __init__(self, config: TranslatorConfig, vocabulary: Vocabulary) -> None:
        super().__init__()
        self.config, self.vocabulary = config, vocabulary
        self.network = Network(config.network, len(vocabulary))

    @classmethod
    def build(cls, saved: Checkpoint) -> Self:
        if not saved.tokenizer:
            raise InputError(f"it has no {TOKENIZER}")
        return cls(TranslatorConfig.parse(saved.config), Vocabulary(saved.tokenizer))

    def tokenizer_file(self) -> bytes:
        return self.vocabulary.file

    @property
    def pairs(self) -> list[tuple[str, str]]:
        return [(self.config.source, self.config.target)]

    @torch.inference_mode()
    def translate_sentences(
        self, sentences: Sequence[str], pair: tuple[str, str], beam_size: int, count: int = 1
    ) -> list[list[str]]:
        sources = [self._encode(sentence) for sentence in sentences]
        found: dict[Tokens, list[list[int]]] = {}
        for batch in _batches({source for source in sources if len(source) > 1}, BATCH_TOKENS // beam_size):
            padded = torch.tensor([source + (PAD,) * (len(batch[-1]) - len(source)) for source in batch])
            found |= zip(batch, beam_search(self.network, padded.to(self.device), beam_size), strict=True)
        return [self._spell(found[source], count) if source in found else [""] for source in sources]

    @torch.inference_mode()
    def align(self, source: str, target: str, pair: tuple[str, str]) -> Alignment:
        read, written = self._encode(source), self._encode(target, longest_translation(MOST_TOKENS))
        memories = self.network.encode(torch.tensor([read], device=self.device))
        *_, weights = self.network.decode(torch.tensor([[START, *written[:-1]]], device=self.device), memories)
        return Alignment(self.vocabulary.labels(read), self.vocabulary.labels(written), weights.float().cpu())

    def _encode(self, sentence: str, most: int = MOST_TOKENS) -> Tokens:
        tokens = tuple(self.vocabulary.encode(sentence))
        if len(tokens) > most:
            raise InputError(f"a sentence has {len(tokens)} tokens, and the limit is {most}: split it")
        return tokens

    def _spell(self, beam: list[list[int]], count: int) -> list[str]:
        """Different tokens may spell one text, which counts once."""
        return list(dict.fromkeys(map(self.vocabulary.decode, beam)))[:count]


def _batches(sources: set[Tokens], most_tokens: int) -> Iterator[list[Tokens]]:
    """Sentences by rising length, so that little is padding."""
    batch: list[Tokens] = []
    for source in sorted(sources, key=lambda source: (len(source), source)):
        if batch and (len(batch) + 1) * len(source) > most_tokens:
            yield batch
            batch = []
        batch.append(source)
    if batch:
        yield batch
