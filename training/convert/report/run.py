"""A converted model's report: making it, and showing it as tables and a plot."""

import math
from collections.abc import Iterable
from pathlib import Path

from tqdm import tqdm

from heedful.model.checkpoint import replace_file
from heedful.model.lm import LanguageModel
from heedful.training.convert.conversations import NewEngine
from heedful.training.convert.report import comparison, probes
from heedful.training.convert.report.baselines import BASELINES
from heedful.training.convert.report.comparison import CURVE, RETRIEVALS, Gap, Report, Result
from heedful.training.convert.twins import without_selectors
from heedful.training.evals.reader import Reader
from heedful.training.evals.tables import short, table, write_json
from heedful.training.evals.texts import Texts

FITTED_ON = 4  # one in so many windows of text sets the scale for a point of the curve


def measure(
    converted: LanguageModel,
    new_engine: NewEngine,
    texts: Texts,
    length: int,
    windows: int,
    trials: int,
    *,
    baselines: bool = False,
    curve: bool = False,
) -> Report:
    """The baselines get as many bytes as the converted model holds on the text, rounded up to a whole percent."""
    original = without_selectors(converted)
    known = comparison.study(original, probes.build(original, new_engine, texts, length, windows))

    def result(reader: Reader) -> Result:
        gaps = {kind: comparison.gap(reader, part) for kind, part in known.items()}
        return Result(gaps=gaps, retrieval=comparison.retrieval(reader, texts, length, trials))

    results = {"original": Result(gaps={}, retrieval=comparison.retrieval(Reader(original), texts, length, trials))}
    results["converted"] = result(Reader(converted))
    rules, share = BASELINES if baselines else {}, math.ceil(100 * results["converted"].gaps["text"].share) / 100
    results |= {name: result(rule(original, slots=math.ceil(share * length))) for name, rule in rules.items()}
    curves: dict[str, Iterable[Reader]] = {}
    if curve:
        curves["converted"] = map(Reader, comparison.rescaled(converted, known["text"].probe.ids[::FITTED_ON]))
        for name, rule in rules.items():
            curves[name] = [rule(original, slots=math.ceil(share * length)) for share in CURVE]
    points = {
        name: tuple(comparison.gap(reader, known["text"]) for reader in tqdm(line, name, disable=None, leave=False))
        for name, line in curves.items()
    }
    return Report(length=length, results=results, curves=points)


def tables(report: Report, markdown: bool = False) -> str:
    results, length, ours = report.results, short(report.length), report.results["converted"].gaps
    shares = [[kind, *(f"{share:.1%}" for share in gap.shares.values())] for kind, gap in ours.items()]
    gaps = [
        [kind, name, f"{result.gaps[kind].original:.3f}", *_figures(result.gaps[kind])]
        for kind in ours
        for name, result in results.items()
        if result.gaps
    ]
    found = [
        [task, *(f"{cell.accuracy:.2f} ({cell.greedy:.2f})" for cell in (r.retrieval[task] for r in results.values()))]
        for task in RETRIEVALS
    ]
    points = [[name, *_figures(gap)] for name, line in report.curves.items() for gap in line]
    figures, trials = ["cache", "added loss", "KL", "top-1 agreement"], results["original"].retrieval["keyword"].trials
    parts = {
        "Share of the original cache's bytes, by length": (["", *map(short, ours["text"].shares)], shares),
        f"Against the original at {length}, in nats per token": (["", "model", "original's loss", *figures], gaps),
        f"Retrieval at {length} in {trials} trials: likeliest of eight (and greedy)": (["", *results], found),
        "The text, with more and less memory": (["model", *figures], points),
    }
    return "\n\n".join(
        f"{title}:\n\n{table(header, rows, markdown=markdown)}" for title, (header, rows) in parts.items() if rows
    )


def write(report: Report, stem: Path) -> None:
    """As JSON and Markdown, and as a plot if it has curves."""
    write_json(stem.with_suffix(".json"), report.model_dump())
    replace_file(stem.with_suffix(".md"), f"{tables(report, markdown=True)}\n".encode())
    if report.curves:
        from heedful.training.convert.report.plot import conversion_plot  # slow to import
        from heedful.training.evals import drawing

        drawing.save(conversion_plot(report), stem.with_suffix(".png"))


def _figures(gap: Gap) -> list[str]:
    added = f"{gap.added:+.4f}" + ("" if gap.margin is None else f" ± {gap.margin:.4f}")
    return [f"{gap.share:.1%}", added, f"{gap.kl:.4f}", f"{gap.agreement:.1%}"]
