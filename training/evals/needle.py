"""Does a model find a fact that was planted far back? The right keyword must be the likeliest of eight."""

import sys
from collections.abc import Sequence

import torch
from torch import Tensor
from tqdm import tqdm

from heedful.model.cache import Cache
from heedful.model.config import Config
from heedful.model.errors import InputError
from heedful.model.lm import LanguageModel
from heedful.training.evals.facts import CHOICES, SETTINGS, WORDINGS, Setting
from heedful.training.evals.haystacks import DEPTHS, Planter, Trials
from heedful.training.evals.intervals import share_interval
from heedful.training.evals.prefixes import read_all
from heedful.training.evals.reader import Reader
from heedful.training.evals.texts import Texts

TRIALS = DEPTHS * CHOICES  # the fewest that put every keyword at every depth
REACHES = (1 / 8, 1, 2, 4, 8)  # the default lengths, in training lengths
MOST_TOKENS = 2**30  # in the prompts of one setting, which are all held at once


class Cell(Config):
    """One length of one setting."""

    setting: Setting
    length: int
    trials: int
    accuracy: float
    interval: tuple[float, float]
    by_depth: tuple[float, ...]
    greedy: float  # the share of trials in which greedy decoding would write the keyword
    logprob: float  # of the right keyword, on average
    misses: int
    distracted: int  # the misses that are a distractor's keyword
    found: tuple[str, ...]  # by depth, a 1 or a 0 for each haystack


class Needle(Config):
    fact: str
    chance: float = 1 / CHOICES
    training_length: int
    cells: tuple[Cell, ...]

    def of(self, setting: Setting) -> list[Cell]:
        return [cell for cell in self.cells if cell.setting == setting]


@torch.no_grad()
def measure(
    reader: Reader,
    texts: Texts,
    lengths: Sequence[int] | None = None,
    settings: Sequence[Setting] = SETTINGS,
    trials: int = TRIALS,
    fact: str = "keyword",
) -> Needle:
    """`trials` is rounded up to a multiple of 56. Lengths past the model's limit are left out, with a notice."""
    planter, count = Planter(reader.model, WORDINGS[fact]), -(-trials // TRIALS) * CHOICES
    settings = [setting for setting in SETTINGS if setting in settings]
    lengths = _lengths(reader.model, lengths, planter.shortest("distractors" in settings))
    if count * DEPTHS * sum(lengths) > MOST_TOKENS:
        raise InputError(f"the trials times the sum of the lengths can be at most {MOST_TOKENS}: see --trials")
    filler = planter.filler(count, lengths[-1])
    natural = planter.natural(texts, count, lengths[-1]) if settings != ["filler"] else []

    cells = []
    for setting in settings:
        haystacks, distractors = filler if setting == "filler" else natural, setting == "distractors"
        batches = {
            (length, depth): planter.trials(haystacks, length, depth, distractors)
            for length in lengths
            for depth in range(DEPTHS)
        }
        scores = _score(reader, {key: batch.prompts for key, batch in batches.items()}, planter.answers, setting)
        for length in lengths:
            keys = [(length, depth) for depth in range(DEPTHS)]
            cells.append(_cell(setting, length, [batches[key] for key in keys], [scores[key] for key in keys]))
    return Needle(fact=fact, training_length=reader.model.config.context, cells=tuple(cells))


def check(model: LanguageModel, texts: Texts, lengths: Sequence[int] | None = None) -> None:
    """Raise at once what `measure` would about these texts and lengths, for any model with this tokenizer."""
    planter = Planter(model, WORDINGS["keyword"])
    planter.natural(texts, CHOICES, _lengths(model, lengths, planter.shortest(distractors=True))[-1])


def _lengths(model: LanguageModel, asked: Sequence[int] | None, shortest: int) -> list[int]:
    context, limit = model.config.context, model.max_context
    lengths = sorted(set(asked or [int(reach * context) for reach in REACHES if reach * context >= shortest]))
    if not lengths or lengths[0] < shortest:
        raise InputError(f"the facts and the question need a length of at least {shortest} tokens: see --lengths")
    if limit and lengths[-1] > limit:
        if lengths[0] > limit:
            raise InputError(f"the model reads at most {limit} tokens, and every length is past that: see --lengths")
        print(f"the model reads at most {limit} tokens, so longer lengths are left out", file=sys.stderr)
    return [length for length in lengths if not limit or length <= limit]


def _score(
    reader: Reader, prompts: dict[tuple[int, int], Tensor], answers: Sequence[list[int]], label: str
) -> dict[tuple[int, int], Tensor]:
    """For each batch of prompts, `_answers` of all its rows, on the host."""
    longest, _ = max(prompts)
    groups = torch.arange(len(prompts[longest, 0])).split(reader.rows(longest))
    scores: dict[tuple[int, int], list[Tensor]] = {key: [] for key in prompts}
    with tqdm(desc=label, total=len(prompts) * len(groups), disable=None, leave=False) as bar:
        for rows in groups:
            some = {key: batch[rows[0] : rows[-1] + 1] for key, batch in prompts.items()}
            for key, features, cache in read_all(reader, some, reader.new_cache(longest)):
                scores[key].append(_answers(reader, features, cache, answers))
                bar.update()
    return {key: torch.cat(parts).cpu() for key, parts in scores.items()}


def _answers(reader: Reader, features: Tensor, cache: Cache, answers: Sequence[list[int]]) -> Tensor:
    """[rows, answers, 2]: the log-probability of all of an answer's tokens, and 1 if each is the likeliest token.

    `features` [rows, width] are those of the prompts' last token, which is all that an answer of one token needs.
    """
    first, scores = reader.model.logits(features[:, None]).float().log_softmax(-1), []
    for answer in answers:
        rest = reader.read(torch.tensor([answer[:-1]] * len(features)), cache.branch()) if answer[1:] else []
        logprobs = torch.cat([first, *(reader.model.logits(part).float().log_softmax(-1) for part in rest)], 1)
        own = torch.stack([logprobs[:, step, token] for step, token in enumerate(answer)], 1)
        scores.append(torch.stack([own.sum(1), (own == logprobs.amax(-1)).all(1)], 1))
    return torch.stack(scores, 1)


def _cell(setting: Setting, length: int, batches: Sequence[Trials], scores: list[Tensor]) -> Cell:
    both = torch.stack(scores)  # [depths, haystacks, answers, 2]
    if not both.isfinite().all():
        raise InputError(f"the model's logits are not finite at {length} tokens: try --dtype float32")
    keywords, answered = torch.stack([batch.keywords for batch in batches]), both[..., 0].argmax(-1)
    found = answered == keywords
    logprob, greedy = both.take_along_dim(keywords[..., None, None], 2).mean((0, 1, 2)).tolist()
    return Cell(
        setting=setting,
        length=length,
        trials=found.numel(),
        accuracy=found.double().mean().item(),
        interval=share_interval(found.tolist()),
        by_depth=tuple(found.double().mean(1).tolist()),
        greedy=greedy,
        logprob=logprob,
        misses=int((~found).sum()),
        distracted=int((answered[..., None] == torch.stack([batch.decoys for batch in batches])).sum()),
        found=tuple("".join(map(str, row)) for row in found.int().tolist()),
    )
