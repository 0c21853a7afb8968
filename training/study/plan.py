"""The study's twelve runs."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Arm:
    """Runs that differ only in their seed."""

    name: str
    operator: str
    seeds: int = 1
    overrides: tuple[str, ...] = ()  # of the model's fields
    tokens: int = 1  # times the preset's


@dataclass(frozen=True)
class Run:
    arm: Arm
    seed: int

    @property
    def name(self) -> str:
        return f"{self.arm.name}-{self.seed}"


ARMS = (
    Arm("selective", "selective", 3),
    Arm("dilution", "dilution", 2),
    Arm("softmax-rope", "softmax", 2, ("model.positions=rope",)),
    Arm("softmax-nope", "softmax", 2, ("model.positions=none",)),
    Arm("selective-no-bos", "selective", overrides=("model.bos=false",)),
    Arm("selective-2x", "selective", tokens=2),
    Arm("dilution-2x", "dilution", tokens=2),
)
RUNS = {run.name: run for arm in ARMS for run in (Run(arm, seed) for seed in range(arm.seeds))}
