"""The processes that train one model together under `torchrun`. Without it, a team of one."""

import atexit
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, distributed

from heedful.model.devices import pick_device
from heedful.model.errors import InputError

T = TypeVar("T")

PATIENCE = timedelta(hours=2)  # one host may still be tokenising when another is ready


@dataclass(frozen=True)
class Team:
    rank: int = 0
    size: int = 1

    @classmethod
    def find(cls) -> "Team":
        if not distributed.is_available() or not distributed.is_torchelastic_launched():
            return cls()
        return cls(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))

    @property
    def leads(self) -> bool:
        """Whether this is the process that prints, and that reads and writes the run's folder."""
        return self.rank == 0

    def take_device(self, name: str | torch.device | None) -> torch.device:
        """`pick_device`, with a GPU for each of a host's processes. It becomes the current one."""
        device = pick_device(name)
        if device.type == "cuda" and self.size > 1:
            if device.index is not None:
                raise InputError(f"under torchrun each process takes its own GPU: ask for cuda, not {device}")
            device = pick_device(f"cuda:{os.environ['LOCAL_RANK']}")
        if device.type == "cuda" and device.index is not None:
            torch.cuda.set_device(device)
        return device

    def join(self, device: torch.device) -> None:
        if self.size > 1 and not distributed.is_initialized():
            distributed.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo", timeout=PATIENCE)
            atexit.register(distributed.destroy_process_group)

    def add_up(self, tensors: Sequence[Tensor]) -> None:
        """Replace each tensor by its sum over the processes, in one exchange."""
        if self.size > 1:
            flat = torch.cat([tensor.flatten() for tensor in tensors])
            distributed.all_reduce(flat)
            sums = flat.split([tensor.numel() for tensor in tensors])
            torch._foreach_copy_(list(tensors), [part.view_as(like) for part, like in zip(sums, tensors, strict=True)])

    def by_leader(self, job: Callable[[], T]) -> T:
        """Only the leader does `job`. Every process gets its result, or its refusal."""
        if self.size == 1:
            return job()
        box: list[Any] = [None]
        if self.leads:
            try:
                box[0] = job()
            except (InputError, OSError) as error:
                box[0] = error
        distributed.broadcast_object_list(box, device=torch.device("cpu"))
        if isinstance(box[0], Exception):
            raise box[0]
        return cast(T, box[0])
