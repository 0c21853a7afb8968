"""From a pretrained model and files of text to an adapter and its report."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from heedful.model.devices import release_memory
from heedful.model.errors import InputError, is_out_of_memory
from heedful.model.lm import LanguageModel
from heedful.training.convert.code import source_tokens
from heedful.training.convert.conversations import NewEngine, write_threads
from heedful.training.convert.mix import Mix, opened
from heedful.training.convert.preset import CONTEXT, ConvertPreset
from heedful.training.convert.recipe import ConvertRecipe
from heedful.training.convert.report import probes
from heedful.training.convert.report.comparison import Report
from heedful.training.convert.report.run import measure, write
from heedful.training.convert.twins import with_selectors
from heedful.training.evals import needle
from heedful.training.evals.texts import Texts
from heedful.training.lm.tokens import Corpus, Tokens, prepare
from heedful.training.loop import train
from heedful.training.recipe import digest
from heedful.training.state import check_out

REPORT = "report"
CODE = 3_000_000  # tokens, at most
FEWEST_HELD = 4  # windows
TRIALS = 112  # of each retrieval in the report


def usual_context(model: LanguageModel) -> int:
    return min(CONTEXT, model.max_context or model.config.context)


def preset_for(original: LanguageModel, keep: float, overrides: Sequence[str] = ()) -> ConvertPreset:
    """The recipe for this model, with assignments such as "schedule.steps=500" applied."""
    preset = ConvertPreset().override([f"keep={keep}", f"context={usual_context(original)}", *overrides])
    if original.max_context and preset.context > original.max_context:
        raise InputError(f"context is {preset.context}, but the model reads at most {original.max_context} tokens")
    return preset


def convert(
    original: LanguageModel,
    new_engine: NewEngine,
    preset: ConvertPreset,
    data: Sequence[Path],
    out: Path,
    valid: Sequence[Path] | None = None,
) -> Report:
    """What `heedful convert` does: train in the folder `out`, or resume the run there, and write the report."""
    check_out(out)
    try:
        recipe, texts = set_up(original, new_engine, preset, data, valid)
        train(recipe, out)
        converted = recipe.converted
        del recipe
        release_memory()
        report = measure(converted, new_engine, texts, preset.context, preset.valid_windows, TRIALS)
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        advice = "set recompute=true, or lower batch_tokens, which can go down to one window, or else context"
        raise InputError(f"{original.device} is out of memory: {advice}") from None
    write(report, out / REPORT)
    return report


def set_up(
    original: LanguageModel,
    new_engine: NewEngine,
    preset: ConvertPreset,
    data: Sequence[Path],
    valid: Sequence[Path] | None,
) -> tuple[ConvertRecipe, Texts]:
    """The recipe, and the text for the report. That is half of what is held out, and the other half fits `keep`."""
    with_selectors(original, preset.selector)  # refuses a model that can't have them, before any slow work
    corpus, tokenizer = prepare(data, valid, original.tokenizer), original.tokenizer
    text, held = _split(corpus, preset, may_borrow=not valid)
    texts = Texts([tokenizer.decode(window.tolist()) for window in held[1::2]])
    needle.check(original, texts, [preset.context])
    print(f"{len(text):,} tokens to train on, {held.size:,} held out", flush=True)

    code = source_tokens(tokenizer, held_out=False, most=min(CODE, len(text)))
    threads = []
    if preset.mix.chat and tokenizer.chat_template:
        threads = write_threads(original, new_engine, text, code, preset.conversations, preset.context, held_out=False)
        release_memory()
    mix = Mix(original, preset, text, code, threads)
    print("windows:", ", ".join(f"{share:.0%} {kind}" for kind, share in mix.shares.items()), flush=True)
    mark = digest([corpus.digest.encode(), original.origin.fingerprint.encode() if original.origin else b""])
    return ConvertRecipe(preset, original, mix, torch.from_numpy(opened(original, held[::2])), mark), texts


def _split(corpus: Corpus, preset: ConvertPreset, may_borrow: bool) -> tuple[Tokens, Tokens]:
    """The tokens to train on, and held-out windows [rows, context]. A small corpus gives up more of its end."""
    text, held, length = corpus.train, corpus.valid, preset.context
    wanted = max(FEWEST_HELD * length, min(2 * preset.valid_windows * length, len(text) // 10))
    if may_borrow and (short := wanted - len(held)) > 0:
        text, held = text[: max(0, len(text) - short)], np.concatenate([text[-short:], held])
    for part, tokens, windows in (("held-out", held, FEWEST_HELD), ("training", text, 1)):
        if len(tokens) < windows * length:
            raise InputError(
                f"the {part} text has {len(tokens):,} tokens. Conversion needs {length:,} to train on and "
                f"{FEWEST_HELD * length:,} to hold out: bring more, or lower context with --set"
            )
    return text, probes.spread(held, length, max(FEWEST_HELD, 2 * preset.valid_windows))
