"""The backward pass's work, as two queues on the GPU. A job is one block of a list, with the rows that see it.

Only the GPU knows how many jobs there are. So a kernel starts as many programs as the chip holds, and each takes
one ticket after another. A ticket only ever waits for earlier ones, which running programs hold.
"""

import triton
import triton.language as tl

from heedful.kernels.selective.lists import Lists
from heedful.kernels.tiles import kernel

# A queue's first record has the count of jobs and the next ticket. Then come the jobs, each with its list, first slot,
# first row, end row, and steps done.
RECORD = tl.constexpr(5)


def queue_shape(lists: Lists, block: int) -> tuple[int, int]:
    return 1 + lists.keys.numel() // block, RECORD.value


@kernel
def enqueue(
    Counts: tl.tensor, Quiet: tl.tensor, Voted: tl.tensor,
    queries: int, past: int, chunk: int, chunks: int, stretch: int, width: int, BQ: tl.constexpr, BV: tl.constexpr,
) -> None:  # fmt: skip
    bc = tl.program_id(0)
    start, quiet, old = bc % chunks * chunk, tl.load(Counts + 2 * bc), tl.load(Counts + 2 * bc + 1)
    if start % stretch == 0:
        _append(Quiet, bc, 0, quiet, old, start, tl.minimum(start + stretch, queries), BQ)
    stop = tl.minimum(start + chunk, queries)
    _append(Voted, bc, quiet, old + stop - start, old, start, stop, BV)


@triton.jit
def _append(
    Queue: tl.tensor, bc: tl.tensor, low: int, high: int, old: int, start: int, stop: int, BN: tl.constexpr
) -> None:
    blocks = tl.cdiv(high - low, BN)
    taken = tl.atomic_add(Queue, blocks, sem="relaxed")
    for first in range(0, blocks, 128):
        block = first + tl.arange(0, 128)
        slot = low + block * BN
        fields = bc, slot, start + tl.maximum(slot - old, 0), stop
        for i in tl.static_range(4):
            tl.store(Queue + (1 + taken + block) * RECORD + i, fields[i], block < blocks)


@triton.jit
def take_ticket(Queue: tl.tensor) -> tl.tensor:
    return tl.atomic_add(Queue + 1, 1, sem="relaxed")


@triton.jit
def open_job(
    Queue: tl.tensor, job: tl.tensor, Lists: tl.tuple, width: int, BM: tl.constexpr, BN: tl.constexpr
) -> tl.tuple:
    """The job's list, its keys and their history, and its rows: from the first one's tile to the end."""
    Queue += (1 + job) * RECORD
    bc = tl.load(Queue)
    slots = bc.to(tl.int64) * width + tl.load(Queue + 1) // BN * BN + tl.arange(0, BN)
    return bc, tl.load(Lists[0] + slots), tl.load(Lists[1] + slots), tl.load(Queue + 2) // BM * BM, tl.load(Queue + 3)


@triton.jit
def await_steps(Queue: tl.tensor, job: tl.tensor, steps: int) -> None:
    while tl.atomic_add(Queue + (1 + job) * RECORD + 4, 0, sem="acquire") < steps:
        pass


@triton.jit
def report_step(Queue: tl.tensor, job: tl.tensor) -> None:
    tl.debug_barrier()  # every thread's writes come first
    tl.atomic_add(Queue + (1 + job) * RECORD + 4, 1, sem="release")
