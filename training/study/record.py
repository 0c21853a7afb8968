"""All that the study keeps of a run. The report needs nothing else, so these files can travel without the weights."""

import json
from itertools import combinations
from pathlib import Path
from typing import Any

from heedful.model.config import Config
from heedful.model.errors import InputError
from heedful.training.evals.books import Books
from heedful.training.evals.loss import Loss
from heedful.training.evals.needle import Needle
from heedful.training.evals.tables import write_json
from heedful.training.lm.presets import LMPreset
from heedful.training.state import first_difference
from heedful.training.study.plan import RUNS

REPORT = "report.md"
LOCK = ".lock"  # for the files that all of a study's processes write


class Terms(Config):
    """What a run was asked to be. Runs on other terms don't belong in one study."""

    preset: LMPreset
    data: str  # a digest of the tokenizer, the training text and the held-out text
    lengths: tuple[int, ...] | None
    max_length: int | None

    def shared(self, name: str) -> dict[str, Any]:
        """The terms of the run `name`, less what the plan gives that run alone."""
        run, fields = RUNS[name], self.model_dump(mode="json")
        preset = fields.pop("preset")
        preset["schedule"]["steps"] //= run.arm.tokens
        preset["schedule"]["seed"] -= run.seed
        for assignment in ("model.operators", *run.arm.overrides):
            del preset["model"][assignment.partition("=")[0].removeprefix("model.")]
        return {**preset, **fields}


class Training(Config):
    weights: str  # a digest: all of a run's evaluations are of the same weights
    hardware: str
    tokens: int
    seconds: float  # in steps
    startup_seconds: float  # compiling


class Record(Config):
    terms: Terms
    training: Training
    loss: Loss | None = None
    books: Books | None = None
    needle: Needle | None = None
    evaluation_seconds: float = 0.0

    def save(self, out: Path, run: str) -> None:
        write_json(out / "results" / f"{run}.json", self.model_dump(mode="json"))


class Finished(Record):
    loss: Loss
    books: Books
    needle: Needle


def read_records(out: Path) -> dict[str, Record]:
    """By run, in the plan's order."""
    records: dict[str, Record] = {}
    for run in RUNS:
        if (path := out / "results" / f"{run}.json").exists():
            try:
                record = Record.parse(json.loads(path.read_bytes()))
            except ValueError as error:
                raise InputError(f"{path} is damaged, so delete it to repeat that run: {error}") from None
            records[run] = Finished(**dict(record)) if record.loss and record.books and record.needle else record
    shared = {run: record.terms.shared(run) for run, record in records.items()}
    for first, second in combinations(shared, 2):
        if difference := first_difference(shared[second], shared[first]):
            raise InputError(f"{out / 'results'} mixes two studies: unlike {first}, {second} has {difference}")
    return records
