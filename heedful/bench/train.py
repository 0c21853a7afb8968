"""Whole training steps, from drawing the batch to the optimizers, as `heedful train lm` takes them."""

import multiprocessing
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from threading import Barrier
from typing import NamedTuple

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from heedful.bench.figures import hardware
from heedful.loading import load
from heedful.model.devices import release_memory
from heedful.model.errors import InputError
from heedful.model.lm import LanguageModel
from heedful.training.lm.presets import LMPreset, choose
from heedful.training.lm.recipe import LMRecipe
from heedful.training.lm.tokens import prepare
from heedful.training.loop import Stepper
from heedful.training.team import Team

WARM_UP = 2  # steps: one that compiles, and one that captures


class Case(NamedTuple):
    preset: str
    operator: str
    overrides: tuple[str, ...] = ()
    steps: int = 25  # that are timed
    trained: bool = False  # from the shipped weights, since what selective skips depends on them


PUBLISHED = "skip=false", "batch_tokens=65536"  # half of the preset's batch, so the optimizers weigh double
CASES = {
    "small-softmax": Case("small", "softmax"),
    "small-selective": Case("small", "selective", trained=True),
    "small-dilution": Case("small", "dilution", trained=True),
    "small-selective-1k": Case("small", "selective", ("model.context=1024", "repeats.late=0.4"), trained=True),
    "209m-softmax": Case("209m", "softmax", PUBLISHED, 2),
    "209m-selective": Case("209m", "selective", PUBLISHED, 2),
    "209m-dilution": Case("209m", "dilution", PUBLISHED, 2),
}


class Timing(NamedTuple):
    window: int
    tokens: int  # in a step
    seconds: float  # for a step
    gib: float  # of the GPU's memory, at the peak
    startup: float  # seconds


@dataclass(frozen=True)
class Bench:
    text: Path
    overrides: Sequence[str]
    device: torch.device
    profiles: Path | None

    def report(self, names: Sequence[str]) -> None:
        on_gpu = self.device.type == "cuda"
        print(hardware(self.device))
        print(f"{'case':20}  window  ms/step   tokens/s  × softmax    GiB  start-up s", flush=True)
        peers: dict[tuple[str, int], float] = {}
        for name, timing in zip(names, self._side_by_side(names) if on_gpu else map(self._alone, names), strict=True):
            speed, group = timing.tokens / timing.seconds, (CASES[name].preset, timing.window)
            if CASES[name].operator == "softmax":
                peers[group] = speed
            ratio = f"{speed / peers[group]:.2f}" if group in peers else "-"
            print(
                f"{name:20}  {timing.window:6}  {timing.seconds * 1000:7.1f}  {speed:9,.0f}  {ratio:>9}"
                f"  {timing.gib:5.1f}  {timing.startup:10.1f}",
                flush=True,
            )

    def _side_by_side(self, names: Sequence[str]) -> Iterator[Timing]:
        """A process for each case. They compile together, and once all are ready they are timed one at a time."""
        context = multiprocessing.get_context("spawn")
        with context.Manager() as manager, ProcessPoolExecutor(len(names), context) as pool:
            ready, turn = manager.Barrier(len(names)), manager.Lock()
            futures = [pool.submit(self._measure, name, ready, turn) for name in names]
            yield from (future.result() for future in futures)

    def _alone(self, name: str) -> Timing:
        return self._measure(name, Barrier(1), nullcontext())

    def _measure(self, name: str, ready: Barrier, turn: AbstractContextManager[object]) -> Timing:
        case, on_gpu = CASES[name], self.device.type == "cuda"
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION) if on_gpu else nullcontext():
            try:
                Team().take_device(self.device)
                probe, (preset, model) = self._recipe(*self._model(case, "model.layers=1")), self._model(case)
                Stepper(probe, Team()).take(0)  # one layer compiles what all need, in little memory
                startup = probe.startup_seconds()
                del probe
                release_memory()
            finally:
                ready.wait()
            with turn:
                timing = self._time(name, self._recipe(preset, model), startup)
                del model
                release_memory()
        return timing

    def _time(self, name: str, recipe: LMRecipe, startup: float) -> Timing:
        """The last steps of the schedule, which barely move the weights."""
        preset, stepper, count = recipe.preset, Stepper(recipe, Team()), CASES[name].steps
        last = preset.schedule.steps - 1

        def take(steps: int) -> float:
            started = time.perf_counter()
            losses = [stepper.take(max(last - step, 0))["loss"] for step in range(steps)]
            if not torch.stack(losses).isfinite().all():
                raise ArithmeticError(f"the loss of {name} is not finite")
            return time.perf_counter() - started

        take(WARM_UP)
        seconds, window = take(count) / count, preset.window(last)
        if self.profiles:
            with torch.profiler.profile(acc_events=True) as profile:
                take(1)
            table = profile.key_averages().table("self_device_time_total", row_limit=70, max_name_column_width=100)
            (self.profiles / f"{name}.txt").write_text(table)
        gib = torch.cuda.max_memory_allocated() / 2**30 if self.device.type == "cuda" else 0
        return Timing(window, preset.windows(window) * window, seconds, gib, startup)

    def _model(self, case: Case, *overrides: str) -> tuple[LMPreset, LanguageModel]:
        """Every case reads the shipped tokenizer's tokens, but its head has all of the preset's rows."""
        preset = choose(case.preset, case.operator, ["curriculum=[]", *case.overrides, *self.overrides, *overrides])
        shipped = load(case.operator if case.trained else "selective")
        torch.manual_seed(0)
        model = LanguageModel(preset.model, shipped.tokenizer)
        if case.trained:
            weights = shipped.state_dict()
            if any(name not in weights or weights[name].shape != it.shape for name, it in model.state_dict().items()):
                raise InputError("this case starts from the shipped weights, so --set can't change their shapes")
            model.load_state_dict(weights, strict=False)
        return preset, model

    def _recipe(self, preset: LMPreset, model: LanguageModel) -> LMRecipe:
        return LMRecipe(preset, model.to(self.device), prepare([self.text], None, model.tokenizer))
