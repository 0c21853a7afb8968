"""Hugging Face translation models, Marian and T5, run through transformers."""

import json
import math
import os
import re
import threading
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import torch
import transformers
from safetensors import SafetensorError
from torch import Tensor

from heedful.model.errors import InputError
from heedful.model.translation.base import Alignment, Translator
from heedful.model.translation.beam import longest_translation
from heedful.model.translation.languages import Pair, shortest_code

BATCH_ROWS = 128  # sentences × beam size in one search
MOST_TOKENS = 512  # a side; both families were trained within it


class HubTranslator(Translator):
    longest_sentence = 400

    def __init__(self, network: Any, tokenizer: Any, prefixes: dict[Pair, str]) -> None:
        """`prefixes` holds what goes before a sentence to ask for each pair."""
        super().__init__()
        self.network, self._tokenizer, self._prefixes = network, tokenizer, prefixes
        self._tokenizing = threading.Lock()  # a tokenizer changes its own state as it works
        self._known: dict[str, bool] = {}
        self._most_tokens = min(MOST_TOKENS, getattr(network.config, "max_position_embeddings", MOST_TOKENS))
        # These settings replace the checkpoint's own, which may ask for sampling or cut a translation short.
        self._banned = sorted(set(tokenizer.all_special_ids) - {tokenizer.eos_token_id})
        network.generation_config = transformers.GenerationConfig(
            decoder_start_token_id=network.config.decoder_start_token_id,
            eos_token_id=tokenizer.eos_token_id,
            pad_token_id=tokenizer.pad_token_id,
        )

    @classmethod
    def from_folder(cls, folder: Path) -> Self:
        """Reads weights from safetensors only, and runs no code from the folder."""
        if not any(folder.glob("model*.safetensors")):
            raise InputError("it has no model.safetensors, and pickled weights are not read")
        options: dict[str, Any] = {"trust_remote_code": False, "local_files_only": True}
        bars = transformers.logging.is_progress_bar_enabled()
        transformers.logging.disable_progress_bar()
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Recommended: pip install sacremoses")  # which it never calls
                tokenizer = transformers.AutoTokenizer.from_pretrained(folder, **options)
            network, report = transformers.AutoModelForSeq2SeqLM.from_pretrained(
                folder, use_safetensors=True, attn_implementation="eager", output_loading_info=True, **options
            )
        except (OSError, ValueError, TypeError, RuntimeError, SafetensorError) as error:
            raise InputError(f"transformers cannot load it: {str(error).strip().splitlines()[0]}") from None
        finally:
            if bars:
                transformers.logging.enable_progress_bar()
        if report["missing_keys"]:
            raise InputError(f"its weights lack {min(report['missing_keys'])}")
        if len(tokenizer) < network.config.vocab_size // 2:  # transformers makes up an empty one
            raise InputError("its tokenizer files are missing")
        t5 = network.config.model_type == "t5"
        return cls(network, tokenizer, _t5_prefixes(folder) if t5 else _marian_prefixes(tokenizer))

    def save(self, folder: str | os.PathLike[str], *, int8: bool = False) -> None:
        raise InputError("a Hugging Face model cannot be saved as a heedful checkpoint")

    @property
    def pairs(self) -> list[Pair]:
        return list(self._prefixes)

    def knows(self, character: str) -> bool:
        if character not in self._known:
            self._known[character] = self._tokenizer.unk_token_id not in self._encode(character)
        return self._known[character]

    @torch.inference_mode()
    def translate_sentences(
        self, sentences: Sequence[str], pair: Pair, beam_size: int, count: int = 1
    ) -> list[list[str]]:
        sources = {sentence: self._encode(self._prefixes[pair] + sentence) for sentence in sentences}
        by_length = sorted(sources, key=lambda sentence: len(sources[sentence]))
        size = max(1, BATCH_ROWS // beam_size)
        found: dict[str, list[str]] = {}
        for start in range(0, len(by_length), size):
            batch = by_length[start : start + size]
            translations = self._search([sources[sentence] for sentence in batch], beam_size, min(count, beam_size))
            found.update(zip(batch, translations, strict=True))
        return [found[sentence] for sentence in sentences]

    @torch.inference_mode()
    def align(self, source: str, target: str, pair: Pair) -> Alignment:
        """The source tokens include the prefix that asks for the pair, since the network attends to it too."""
        read, written = self._encode(self._prefixes[pair] + source), self._encode(target, as_target=True)
        start = self.network.config.decoder_start_token_id
        output = self.network(
            input_ids=torch.tensor([read], device=self.device),
            decoder_input_ids=torch.tensor([[start, *written[:-1]]], device=self.device),
            output_attentions=True,
            use_cache=False,
        )
        with self._tokenizing:
            source_tokens = [*self._tokenizer.tokenize(self._prefixes[pair] + source), self._tokenizer.eos_token]
            target_tokens = self._tokenizer.convert_ids_to_tokens(written)
        labels = ([token.replace("▁", " ") for token in tokens] for tokens in (source_tokens, target_tokens))
        return Alignment(next(labels), next(labels), torch.cat(output.cross_attentions).float().cpu())

    def _encode(self, text: str, *, as_target: bool = False) -> list[int]:
        with self._tokenizing:
            tokens: list[int] = self._tokenizer(
                **{"text_target" if as_target else "text": text}, verbose=False
            ).input_ids
        if len(tokens) > self._most_tokens:
            raise InputError(f"a sentence has {len(tokens)} tokens, and this model takes at most {self._most_tokens}")
        return tokens

    def _search(self, sources: list[list[int]], beam_size: int, count: int) -> list[list[str]]:
        lengths = torch.tensor([len(source) for source in sources], device=self.device)
        tokens = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, sources)), True, self._tokenizer.pad_token_id)
        limits = lengths.new_tensor([longest_translation(len(source)) for source in sources])
        limits = limits.clamp(max=self._most_tokens - 8).repeat_interleave(beam_size)
        only_end = torch.full((self.network.get_output_embeddings().out_features,), -math.inf, device=self.device)
        only_end[self._tokenizer.eos_token_id] = 0

        def constrain(written: Tensor, scores: Tensor) -> Tensor:
            scores[:, self._banned] = -math.inf
            scores[limits <= written.shape[1]] += only_end
            return scores

        written = self.network.generate(
            input_ids=tokens.to(self.device),
            attention_mask=torch.arange(tokens.shape[1], device=self.device) < lengths[:, None],
            num_beams=beam_size,
            num_return_sequences=count,
            max_new_tokens=int(limits.max()),
            logits_processor=[constrain],
            **({"early_stopping": True} if beam_size > 1 else {}),
        )
        with self._tokenizing:
            texts = self._tokenizer.batch_decode(written, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        return [list(dict.fromkeys(texts[start : start + count])) for start in range(0, len(texts), count)]


def _t5_prefixes(folder: Path) -> dict[Pair, str]:
    tasks = json.loads((folder / "config.json").read_bytes()).get("task_specific_params") or {}
    names = filter(None, (re.fullmatch(r"translation_(\w+)_to_(\w+)", name) for name in tasks))
    prefixes = {(name[1], name[2]): tasks[name[0]].get("prefix", "") for name in names}
    if not prefixes:
        raise InputError("its config.json lists no task such as translation_en_to_fr under task_specific_params")
    return prefixes


def _marian_prefixes(tokenizer: Any) -> dict[Pair, str]:
    """A model with several targets is asked for one by a token such as >>fra<<."""
    if not tokenizer.source_lang or not tokenizer.target_lang:
        raise InputError("its tokenizer_config.json does not give source_lang and target_lang")
    targets = {token[2:-2]: token + " " for token in tokenizer.supported_language_codes} or {tokenizer.target_lang: ""}
    return {
        (shortest_code(source), shortest_code(target)): prefix
        for source in tokenizer.source_lang.split("+")
        for target, prefix in targets.items()
    }
