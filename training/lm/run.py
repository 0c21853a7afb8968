"""From files of text to a trained language model."""

from collections.abc import Sequence
from pathlib import Path

import torch

from heedful.model.base import first_misfit
from heedful.model.errors import InputError, is_out_of_memory
from heedful.model.lm import LanguageModel
from heedful.model.lm_config import LMConfig
from heedful.model.text.tokenizer import Tokenizer
from heedful.model.text.tokenizer_files import tokenizer_in
from heedful.training.lm.presets import LMPreset
from heedful.training.lm.recipe import LMRecipe
from heedful.training.lm.tokens import prepare
from heedful.training.loop import train
from heedful.training.recipe import digest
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
    start: LanguageModel | None = None,
) -> LanguageModel:
    """What `heedful train lm` does: train in the folder `out`, or resume the run there. Returns the float32 model.

    The run begins with the weights and the tokenizer of `start`, or else with random weights.
    """
    team = Team.find()
    device = team.take_device(device)
    check_out(out)
    if start:
        _check_start(start, preset.model, tokenizer)
        tokenizer = start.tokenizer
    if tokenizer is None and (out / STATE).exists():
        tokenizer = tokenizer_in(out)
    corpus = prepare(data, valid, preset.model.vocab_size if tokenizer is None else tokenizer, cache)
    if team.leads:
        sizes = corpus.characters
        print(f"{sizes['train']:,} characters to train on, {sizes['valid']:,} to validate on", flush=True)

    torch.manual_seed(preset.schedule.seed)
    config = LMConfig.parse(preset.model.model_dump() | ({} if start else {"vocab_size": len(corpus.tokenizer)}))
    try:
        model = LanguageModel(config, corpus.tokenizer).to(device)
        if model.max_context and preset.longest > model.max_context:
            field = "stretch" if preset.longest > config.context else "model.context"
            raise InputError(
                f"{field} asks for {preset.longest} tokens, but the model reads at most {model.max_context}"
            )
        recipe = LMRecipe(preset, model, corpus)
        if start:
            model.load_state_dict(start.state_dict())
            weights = (weight.cpu().numpy().tobytes() for weight in model.state_dict().values())
            recipe.start_digest = digest(weights)
        train(recipe, out)
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        advice = "lower micro_tokens, which can go down to one window, or else batch_tokens or the model's size"
        raise InputError(f"{device} is out of memory: {advice}") from None
    model.zero_grad()
    return model


def _check_start(start: LanguageModel, config: LMConfig, tokenizer: Tokenizer | None) -> None:
    if start.config.selector:
        raise InputError("a converted model can't be trained on: start from its base, and convert the result")
    if tokenizer is not None:
        raise InputError("a run that starts from a model takes its tokenizer, so leave out --tokenizer")
    with torch.device("meta"):
        wanted = LanguageModel(config, start.tokenizer)
    if misfit := first_misfit(wanted, {name: list(weight.shape) for name, weight in start.state_dict().items()}):
        raise InputError(f"--set can't change the shape of the model that a run starts from: its {misfit}")
