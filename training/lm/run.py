"""From files of text to a trained language model."""

from collections.abc import Sequence
from pathlib import Path

import torch

from heedful.model.errors import InputError, is_out_of_memory
from heedful.model.lm import LanguageModel
from heedful.model.lm_config import LMConfig
from heedful.model.text.tokenizer import Tokenizer
from heedful.model.text.tokenizer_files import tokenizer_in
from heedful.training.lm.presets import LMPreset
from heedful.training.lm.recipe import LMRecipe
from heedful.training.lm.tokens import prepare
from heedful.training.loop import train
from heedful.training.state import STATE, check_out
from heedful.training.team import Team


def train_lm(
    preset: LMPreset,
    data: Sequence[Path],
    out: Path,
    *,
    valid: Sequence[Path] | None = None,
    tokenizer: Tokenizer | None = None,
    device: str | torch.device | None = None,
    cache: Path | None = None,
) -> LanguageModel:
    """What `heedful train lm` does: train in the folder `out`, or resume the run there. Returns the float32 model."""
    team = Team.find()
    device = team.take_device(device)
    check_out(out)
    if tokenizer is None and (out / STATE).exists():
        tokenizer = tokenizer_in(out)
    corpus = prepare(data, valid, preset.model.vocab_size if tokenizer is None else tokenizer, cache)
    if team.leads:
        sizes = corpus.characters
        print(f"{sizes['train']:,} characters to train on, {sizes['valid']:,} to validate on", flush=True)

    torch.manual_seed(preset.schedule.seed)
    config = LMConfig.parse(preset.model.model_dump() | {"vocab_size": len(corpus.tokenizer)})
    try:
        model = LanguageModel(config, corpus.tokenizer).to(device)
        train(LMRecipe(preset, model, corpus), out)
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        advice = "lower micro_tokens, which can go down to one window, or else batch_tokens or the model's size"
        raise InputError(f"{device} is out of memory: {advice}") from None
    model.zero_grad()
    return model
