"""Training and evaluating the study's runs. Each stage is recorded as it ends, and none is done twice."""

import csv
import io
import platform
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from filelock import FileLock

from heedful.model import checkpoint
from heedful.model.errors import InputError
from heedful.model.families.assembly import assemble
from heedful.model.families.native import Native
from heedful.model.lm import LanguageModel
from heedful.model.text.tokenizer import Tokenizer
from heedful.training import metrics
from heedful.training.evals import books, loss, needle
from heedful.training.evals.reader import Reader
from heedful.training.evals.texts import Texts
from heedful.training.lm.corpus import read_named
from heedful.training.lm.presets import LMPreset, choose
from heedful.training.lm.run import train_lm
from heedful.training.lm.tokens import Corpus, prepare, separator
from heedful.training.recipe import digest
from heedful.training.state import first_difference
from heedful.training.study.plan import RUNS, Run
from heedful.training.study.record import LOCK, REPORT, Finished, Record, Terms, Training, read_records
from heedful.training.team import Team


@dataclass(frozen=True)
class Study:
    data: Sequence[Path]
    valid: Sequence[Path] | None
    out: Path
    device: torch.device
    preset: str
    overrides: Sequence[str]
    tokenizer: Tokenizer | None
    lengths: Sequence[int] | None  # of the needle evaluation
    max_length: int | None  # of a book
    served_length: int  # for which keys count as alive

    def carry_out(self, names: Sequence[str]) -> None:
        """Finish the runs named. Other processes may be at work on others, in the same folder."""
        self._check()
        presets, records = {name: self._preset(run) for name, run in RUNS.items()}, read_records(self.out)
        first = presets[names[0]].model
        corpus = prepare(self.data, self.valid, self.tokenizer or first.vocab_size)
        data = digest([corpus.digest.encode(), corpus.valid.tobytes()])
        lengths = tuple(sorted(set(self.lengths))) if self.lengths else None
        terms = {
            name: Terms(preset=preset, data=data, lengths=lengths, max_length=self.max_length)
            for name, preset in presets.items()
        }
        for name, record in records.items():
            if difference := first_difference(record.terms.shared(name), terms[name].shared(name)):
                raise InputError(f"the study in {self.out} has {difference}: repeat its command, or choose a new --out")

        texts = Texts(_held_out(corpus))
        probe = first.model_copy(update={"vocab_size": len(corpus.tokenizer), "layers": 1, "operators": ("softmax",)})
        needle.check(LanguageModel(probe, corpus.tokenizer), texts, lengths)  # before any training
        (self.out / "results").mkdir(parents=True, exist_ok=True)
        with FileLock(self.out / LOCK):
            if not records or not (self.out / "titles.tsv").exists():
                self._write_titles(corpus)
        for name in names:
            if not isinstance(records.get(name), Finished):
                print(f"== {name}", flush=True)
                self._evaluate(name, self._train(name, terms[name], records.get(name), corpus.tokenizer), texts)

    def _check(self) -> None:
        if Team.find().size > 1:
            raise InputError("leave out torchrun: to use several GPUs, give each a command with its own --runs")
        for path in (*self.data, *(self.valid or ())):
            if self.out.resolve().is_relative_to(path.resolve()):
                raise InputError(f"--out {self.out} is inside {path}, so the report would become part of the corpus")
        if (self.out / REPORT).exists() and not (self.out / "results").exists():
            raise InputError(f"{self.out} holds a {REPORT} but no study: choose a new --out")

    def _preset(self, run: Run) -> LMPreset:
        preset = choose(self.preset, run.arm.operator, [*self.overrides, *run.arm.overrides])
        if set(preset.model.operators) != {run.arm.operator}:
            raise InputError("the study gives each run its operator, so model.operators can't be set")
        steps, seed = preset.schedule.steps * run.arm.tokens, preset.schedule.seed + run.seed
        return preset.override([f"schedule.steps={steps}", f"schedule.seed={seed}"])

    def _train(self, name: str, terms: Terms, record: Record | None, tokenizer: Tokenizer) -> Record:
        """A record stands only with its own weights. If another machine has them, the run starts over."""
        folder = self.out / "runs" / name
        weights = folder / checkpoint.WEIGHTS
        if record and weights.exists() and digest([weights.read_bytes()]) == record.training.weights:
            return record
        train_lm(terms.preset, self.data, folder, valid=self.valid, tokenizer=tokenizer, device=self.device)
        last, on_gpu = metrics.read(folder)[-1], self.device.type == "cuda"
        training = Training(
            weights=digest([weights.read_bytes()]),
            hardware=torch.cuda.get_device_name(self.device) if on_gpu else f"{platform.machine()} CPU",
            tokens=int(last["tokens"]),
            seconds=last["seconds"],
            startup_seconds=last["startup_seconds"],
        )
        record = Record(terms=terms, training=training)
        record.save(self.out, name)
        return record

    def _evaluate(self, name: str, record: Record, texts: Texts) -> None:
        folder = self.out / "runs" / name
        family = Native(checkpoint.read_json(folder / checkpoint.CONFIG))
        reader = Reader(assemble(family, folder, self.device, None, None, None))
        stages: dict[str, Callable[[], object]] = {
            "loss": lambda: loss.measure(reader, texts, served_length=self.served_length),
            "books": lambda: books.measure(reader, texts, max_length=self.max_length),
            "needle": lambda: needle.measure(reader, texts, self.lengths),
        }
        for stage, measure in stages.items():
            if getattr(record, stage) is None:
                started = time.monotonic()
                result, seconds = measure(), time.monotonic() - started
                total = record.evaluation_seconds + seconds
                record = record.model_copy(update={stage: result, "evaluation_seconds": total})
                record.save(self.out, name)
                print(f"{stage}: {seconds:.1f} s", flush=True)

    def _write_titles(self, corpus: Corpus) -> None:
        """Each document's name, from the file or folder that was given, and its characters on each side."""
        held = list(read_named(self.valid)) if self.valid else []
        held_texts, left, rows = {text for _, text in held}, corpus.characters["train"], []
        for name, text in read_named(self.data):
            if text not in held_texts:
                rows.append((_title(name, self.data), trained := min(left, len(text)), len(text) - trained))
                left -= trained
        rows += [(_title(name, self.valid or ()), 0, len(text)) for name, text in held]
        file = io.StringIO()
        csv.writer(file, "excel-tab", lineterminator="\n").writerows([("title", "trained_on", "held_out"), *rows])
        checkpoint.replace_file(self.out / "titles.tsv", file.getvalue().encode(errors="replace"))


def _title(name: str, given: Sequence[Path]) -> str:
    parents = [path.parent for path in given if Path(name).is_relative_to(path) or name.startswith(f"{path}, line")]
    return str(Path(name).relative_to(parents[0])) if parents else name


def _held_out(corpus: Corpus) -> list[str]:
    ends = np.flatnonzero(corpus.valid == separator(corpus.tokenizer))
    return [corpus.tokenizer.decode(book[:-1].tolist()) for book in np.split(corpus.valid, ends + 1) if len(book) > 1]
