"""The study's report: a page of Markdown and its plots, from whichever runs have finished."""

from pathlib import Path

from filelock import FileLock

from heedful.model.checkpoint import replace_file
from heedful.model.errors import InputError
from heedful.training.evals import drawing
from heedful.training.evals.tables import table
from heedful.training.study.plan import RUNS
from heedful.training.study.questions import QUESTIONS, look
from heedful.training.study.record import LOCK, REPORT, Finished, read_records


def write_report(out: Path) -> str:
    if not (out / "results").is_dir():
        raise InputError(f"{out} holds no study")
    with FileLock(out / LOCK):
        return _write(out)


def _write(out: Path) -> str:
    runs = {run: record for run, record in read_records(out).items() if isinstance(record, Finished)}
    if not runs:
        raise InputError(f"{out / 'results'} holds no finished run")
    training = sum(record.training.seconds + record.training.startup_seconds for record in runs.values())
    evaluating = sum(record.evaluation_seconds for record in runs.values())
    parts = [
        "# Study",
        f"{len(runs)} of {len(RUNS)} runs: {training:.0f} s to train and {evaluating:.0f} s to evaluate.",
    ]
    if missing := [run for run in RUNS if run not in runs]:
        parts.append(f"Still to run: {' '.join(missing)}")
    for question in QUESTIONS:
        if chosen := {run: record for run, record in runs.items() if RUNS[run].arm.name in question.arms}:
            figure, header, rows = question.answer(chosen)
            figure.suptitle(question.text)
            drawing.legend(figure, {run: look(run) for run in chosen})
            drawing.save(figure, out / f"{question.name}.png")
            picture = f"![{question.text}]({question.name}.png)"
            parts += [f"## {question.text}", picture, question.note, table(header, rows, markdown=True)]
    report = "\n\n".join(parts) + "\n"
    replace_file(out / REPORT, report.encode())
    return report
