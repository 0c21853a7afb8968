"""The study's five questions. Each is answered by a plot and a table, with a line or a row for every run."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from heedful.training.evals import drawing
from heedful.training.evals.facts import SETTINGS
from heedful.training.evals.haystacks import DEPTHS
from heedful.training.evals.needle import Needle
from heedful.training.evals.tables import harm, short
from heedful.training.study.plan import ARMS, RUNS
from heedful.training.study.record import Finished

Runs = Mapping[str, Finished]
Answer = tuple[Figure, Sequence[str], list[list[str]]]  # a plot, then a table's header and rows


@dataclass(frozen=True)
class Question:
    name: str
    text: str
    note: str  # how to read the answer
    answer: Callable[[Runs], Answer]
    arms: tuple[str, ...] = tuple(arm.name for arm in ARMS)


def look(run: str) -> drawing.Style:
    """A colour for each arm, and a marker for each seed."""
    return drawing.style(ARMS.index(RUNS[run].arm), RUNS[run].seed) | {"linewidth": 1, "fillstyle": "none"}


def retrieval(runs: Runs) -> Answer:
    figure, (by_length, by_depth) = drawing.panels([3.2, 2.8], len(SETTINGS))
    lengths, rows = _lengths(runs), []
    for setting, upper, lower in zip(SETTINGS, by_length, by_depth, strict=True):
        for run, record in runs.items():
            cells = record.needle.of(setting)
            upper.plot(np.multiply(lengths, 2 ** _aside(run, runs)), [cell.accuracy for cell in cells], **look(run))
            lower.plot(np.linspace(0, 1, DEPTHS) + _aside(run, runs) / 5, cells[-1].by_depth, **look(run))
            shares = ["{:.2f} ({:.2f} to {:.2f})".format(cell.accuracy, *cell.interval) for cell in cells]
            distracted = f"{sum(cell.distracted for cell in cells)} of {sum(cell.misses for cell in cells)}"
            rows.append([setting, run, *shares, distracted if setting == "distractors" else ""])
        upper.set_title(drawing.TITLES[setting])
        drawing.length_axes(upper, lengths)
        lower.set_xlabel(f"the fact's depth, at {short(lengths[-1])}")
        lower.set_xticks([0, 0.5, 1], ["first", "middle", "last"])
        for axes in (upper, lower):
            drawing.accuracy_axes(axes)
    return figure, ["Setting", "Run", *map(short, lengths), "Misses that are a distractor's"], rows


def first_sentence(runs: Runs) -> Answer:
    figure, [(first, later)] = drawing.panels([3.2], 2)
    lengths, rows = _lengths(runs), []
    for axes, place, depths in (
        (first, "in the first sentence", slice(1)),
        (later, "at a later depth", slice(1, None)),
    ):
        for run, record in runs.items():
            counts = [_found(record.needle, length, depths) for length in lengths]
            axes.plot(
                np.multiply(lengths, 2 ** _aside(run, runs)), [found / trials for found, trials in counts], **look(run)
            )
            rows.append([place, run, *(f"{found} of {trials}" for found, trials in counts)])
        axes.set_title(f"A fact {place}")
        drawing.accuracy_axes(axes)
        drawing.length_axes(axes, lengths)
    return figure, ["Fact", "Run", *map(short, lengths)], rows


def distant_text(runs: Runs) -> Answer:
    operators = list(dict.fromkeys(RUNS[run].arm.operator for run in runs))
    figure, (harms, counts) = drawing.panels([3.4, 1], len(operators), sharex=True)
    _plot_harm(dict(zip(operators, harms, strict=True)), runs)
    if operators[:2] == ["selective", "dilution"]:  # softmax, far past its training length, needs a scale of its own
        harms[1].sharey(harms[0])
        harms[0].autoscale(axis="y")
    for axes in counts:
        drawing.count_books(axes, next(iter(runs.values())).books, "grey")
        drawing.position_axes(axes, (record.books for record in runs.values()))
    stretches = list(zip(*(record.books.stretches for record in runs.values()), strict=False))  # by place, then run
    shown = [parts for place, parts in enumerate(stretches, 1) if place in (2, 4, 8, 16, len(stretches))]
    header = ["Run", *(f"{short(part.start)} to {short(part.stop)}, {part.books} books" for part, *_ in shown)]
    return figure, header, [[run, *(harm(parts[row]) for parts in shown)] for row, run in enumerate(runs)]


def more_training(runs: Runs) -> Answer:
    operators = list(dict.fromkeys(RUNS[run].arm.operator for run in runs))
    figure, (losses, harms) = drawing.panels([3, 3], len(operators), sharex=True, sharey="row")
    _plot_harm(dict(zip(operators, harms, strict=True)), runs)
    rows = []
    for run, record in runs.items():
        axes, parts = losses[operators.index(RUNS[run].arm.operator)], record.books.stretches
        axes.plot(drawing.middles(record.books), [part.whole for part in parts], **look(run))
        axes.set(title=RUNS[run].arm.operator, ylabel="loss with the whole prefix, nats")
        later = parts[1:] or parts
        means = np.average([(part.whole, part.rolling) for part in later], 0, [part.tokens for part in later])
        figures = [f"{loss:.3f}" for loss in (parts[0].whole, *means)]
        rows.append([run, f"{record.training.tokens:,}", *figures, f"{means[0] - means[1]:+.3f}"])
    for axes in harms:
        axes.set_title("")
        drawing.position_axes(axes, (record.books for record in runs.values()))
    start = short(next(iter(runs.values())).books.stretches[0].stop)
    return figure, ["Run", "Tokens", f"First {start}", "Later, whole prefix", "Later, rolling", "Difference"], rows


def wall_clock(runs: Runs) -> Answer:
    figure, [[axes]] = drawing.panels([3.8], 1)
    rows = []
    for run, record in runs.items():
        training, bits = record.training, record.loss.bits_per_byte
        [point] = axes.plot(training.seconds, bits, **look(run))
        point.set(markersize=7, markeredgewidth=1.5)
        times = [f"{seconds:.1f}" for seconds in (training.seconds, training.startup_seconds)]
        rows.append([run, f"{training.tokens:,}", *times, f"{bits:.4f}", training.hardware])
    for operator in ("selective", "dilution"):
        if len(pair := [runs[run] for run in (f"{operator}-0", f"{operator}-2x-0") if run in runs]) == 2:
            points = [(record.training.seconds, record.loss.bits_per_byte) for record in pair]
            axes.plot(*zip(*points, strict=True), ":", color=look(f"{operator}-0")["color"])
    axes.set(xlabel="seconds of training", ylabel="bits per byte")
    axes.set_xlim(0, 1.05 * axes.get_xlim()[1])
    return figure, ["Run", "Tokens", "Seconds", "Start-up seconds", "Bits/byte", "Hardware"], rows


def _aside(run: str, runs: Runs) -> float:
    """A small step sideways, so that runs with equal scores all show."""
    return 0.03 * (list(runs).index(run) - (len(runs) - 1) / 2)


def _lengths(runs: Runs) -> list[int]:
    return [cell.length for cell in next(iter(runs.values())).needle.of("filler")]


def _found(needle: Needle, length: int, depths: slice) -> tuple[int, int]:
    cells = [cell for cell in needle.cells if cell.length == length and cell.setting != "distractors"]
    marks = "".join(row for cell in cells for row in cell.found[depths])
    return marks.count("1"), len(marks)


def _plot_harm(panels: Mapping[str, Axes], runs: Runs) -> None:
    for run, record in runs.items():
        harms = [part.harm for part in record.books.stretches]
        panels[RUNS[run].arm.operator].plot(drawing.middles(record.books), harms, **look(run))
    for operator, axes in panels.items():
        axes.set_title(operator)
        drawing.harm_axes(axes)


QUESTIONS = (
    Question(
        "retrieval",
        "How far does each retrieve?",
        "The share of needles found, with its 95% interval. Chance is 0.125.",
        retrieval,
    ),
    Question(
        "first-sentence",
        "Is a fact in the first sentence lost without BOS?",
        "Needles found, in filler and in natural text together.",
        first_sentence,
        ("selective", "selective-no-bos"),
    ),
    Question(
        "distant-text",
        "Does distant text help or hurt?",
        "Nats per token with the whole prefix, less those with a rolling window, and 95% intervals over books. "
        "Above zero, distant text hurts.",
        distant_text,
    ),
    Question(
        "more-training",
        "Does long-book loss worsen with more training?",
        "Nats per token, at the start of the books and in all the rest.",
        more_training,
        ("selective", "selective-2x", "dilution", "dilution-2x"),
    ),
    Question(
        "wall-clock",
        "Who wins at equal wall clock?",
        "Seconds are those of the steps alone. A dotted line joins a run to the same one at twice the tokens.",
        wall_clock,
    ),
)
