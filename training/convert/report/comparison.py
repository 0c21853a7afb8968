"""What a conversion saves and what it costs, against the original model on the same tokens."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from heedful.model.config import Config
from heedful.model.errors import InputError
from heedful.model.lm import LanguageModel
from heedful.training.convert import hardening
from heedful.training.convert.report.probes import Probe
from heedful.training.convert.twins import twin
from heedful.training.evals import needle
from heedful.training.evals.facts import Setting
from heedful.training.evals.intervals import mean_margin
from heedful.training.evals.reader import Reader
from heedful.training.evals.texts import Texts
from heedful.training.lm.head_loss import CHUNK

RETRIEVALS: dict[str, tuple[str, Setting]] = {
    "pass key in filler": ("passkey", "filler"),
    "pass key": ("passkey", "natural"),
    "keyword": ("keyword", "natural"),
    "keyword with distractors": ("keyword", "distractors"),
}
CURVE = (0.5, 0.3, 0.2, 0.15, 0.1, 0.07, 0.05)
LENGTHS = 8  # at which the cache is measured, along a window


class Gap(Config):
    """On one kind of text. Losses and the KL divergence are in nats per token."""

    tokens: int
    original: float  # its loss
    added: float  # to that loss
    margin: float | None  # of `added`'s 95% interval, over windows
    kl: float
    agreement: float  # the share of tokens for which both find the same one likeliest
    shares: dict[int, float]  # of the original cache's bytes, by length

    @property
    def share(self) -> float:
        return self.shares[max(self.shares)]


class Result(Config):
    """Of one way to run the model."""

    gaps: dict[str, Gap]
    retrieval: dict[str, needle.Cell]


class Report(Config):
    length: int
    results: dict[str, Result]
    curves: dict[str, tuple[Gap, ...]]  # on the text, with more and less memory


class Known(NamedTuple):
    """A probe, with what the original made of it."""

    probe: Probe
    features: Tensor  # [rows, length, width]


@torch.no_grad()
def study(original: LanguageModel, probes: Mapping[str, Probe]) -> dict[str, Known]:
    def read(ids: Tensor) -> Tensor:
        return torch.cat([original.features(batch) for batch in hardening.batches(original, ids)])

    return {kind: Known(probe, read(probe.ids)) for kind, probe in probes.items() if probe.scored.any()}


@torch.no_grad()
def gap(reader: Reader, known: Known) -> Gap:
    (ids, scored), model, figures, alive = known.probe, reader.model, [], []
    length, marks = ids.shape[1], sorted({ids.shape[1] * (part + 1) // LENGTHS for part in range(LENGTHS)})
    targets = pad(ids[:, 1:], (0, 1)).to(model.device)
    scored = pad(scored[:, 1:], (0, 1)).to(model.device)
    for rows in torch.arange(len(ids)).split(reader.rows(length)):
        some, cache = slice(int(rows[0]), int(rows[-1]) + 1), reader.new_cache(length)
        pieces: list[Tensor] = []
        for stop in marks:
            pieces += reader.read(ids[some, cache.length : stop], cache)
            cache.evict()
            alive.append(cache.alive().float().mean(0).sum() / stop)
        for parts in zip(known.features[some], torch.cat(pieces, 1), targets[some], scored[some], strict=True):
            figures.append(_compare(model, *(part[parts[3]] for part in parts[:3])))

    counts, sums = scored.sum(1).cpu(), torch.stack(figures).double().cpu()
    if not sums.isfinite().all():
        raise InputError("the model's loss is not finite: try --dtype float32")
    original, added, kl, agreement = (sums.sum(0) / counts.sum()).tolist()
    shares = torch.stack(alive).view(-1, len(marks)).sum(0) / len(ids) * model.config.entry_share
    return Gap(
        tokens=int(counts.sum()),
        original=original,
        added=added,
        margin=mean_margin((sums[:, 1] / counts.clamp(min=1)).numpy(), counts.numpy()),
        kl=kl,
        agreement=agreement,
        shares=dict(zip(marks, shares.tolist(), strict=True)),
    )


def _compare(model: LanguageModel, theirs: Tensor, ours: Tensor, targets: Tensor) -> Tensor:
    """Over features [tokens, width], the sums of: their loss, ours less theirs, the KL, and agreement."""
    rows, total = max(1, CHUNK[model.device.type] // model.config.vocab_size), theirs.new_zeros(4, dtype=torch.float32)
    for *features, wanted in zip(theirs.split(rows), ours.split(rows), targets[:, None].split(rows), strict=True):
        p, q = (model.logits(part).log_softmax(1, dtype=torch.float32) for part in features)
        ratio = p - q
        parts = -p.gather(1, wanted), ratio.gather(1, wanted), p.exp() * ratio, p.argmax(1) == q.argmax(1)
        total += torch.stack([part.sum() for part in parts])
    return total


def retrieval(reader: Reader, texts: Texts, length: int, trials: int) -> dict[str, needle.Cell]:
    return {
        name: needle.measure(reader, texts, [length], [setting], trials, fact).cells[0]
        for name, (fact, setting) in RETRIEVALS.items()
    }


def rescaled(converted: LanguageModel, windows: Tensor, shares: Sequence[float] = CURVE) -> Iterator[LanguageModel]:
    """The same selectors, with their votes scaled so as to hold each of the `shares` on the windows."""
    weights, model = [selector.state_dict() for selector in converted.selectors()], twin(converted)
    for share in shares:
        hardening.fit(model, weights, windows, share, 1)
        yield model
