"""The selective backward pass: its buffers, its launches, and the order of its steps (`steps.py`).

A job of quiet keys is flash attention's backward pass, head by head. A job of voted keys has three stages, which
meet in a small ring of scratch: F is written once, every head adds its logits' gradient, and that sum goes back
to the votes. A vote also moves F in all later chunks, which a last kernel accounts for.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from heedful.kernels.fragments import drain, new_sums
from heedful.kernels.selective.call import Call
from heedful.kernels.selective.jobs import await_steps, enqueue, open_job, queue_shape, report_step, take_ticket
from heedful.kernels.selective.lists import Layout, Lists, voter
from heedful.kernels.selective.steps import head_back, votes_back, write_bias
from heedful.kernels.selective.votes import as_bias
from heedful.kernels.tiles import Tiling, kernel, processors, round_up, strided, tiling_for, token_major, unit

TILINGS = {
    "quiet": {
        128: Tiling(64, 128, 8, 3),
        256: Tiling(64, 128, 8, 3),
        512: Tiling(16, 32, 4, 1),
        1024: Tiling(16, 16, 4, 1),
    },
    "voted": {
        128: Tiling(64, 64, 4, 2),
        256: Tiling(32, 128, 8, 3),
        512: Tiling(16, 32, 4, 1),
        1024: Tiling(16, 16, 4, 1),
    },
    "unskipped": {
        128: Tiling(64, 128, 8, 3),
        256: Tiling(32, 128, 8, 3),
        512: Tiling(16, 32, 4, 1),
        1024: Tiling(16, 16, 4, 1),
    },
}
PATIENCE = 1.25  # a stage waits this many times the tickets in flight before the next is handed out


def run(
    call: Call,
    layout: Layout,
    lists: Lists,
    lse: Tensor,
    delta: Tensor,
    d_out: Tensor,
    d_history: Tensor | None,
    d_held: Tensor | None,
) -> list[Tensor]:
    """The gradients of q, k, v, the selector if there is one, and the history, which is a view of scratch."""
    (batch, heads, _, head_dim), keys, (voter_q, voter_k) = call.q.shape, call.k.shape[2], call.voters
    names = "quiet", "voted" if layout.chunk < layout.stretch else "unskipped"
    quiet, voted = (tiling_for(TILINGS[name], call.q, voter_q) for name in names)
    dq, dk, dv, later, *queues = _zeros(
        lse,
        (batch, heads, lse.shape[2], head_dim),
        *[(batch, keys, call.k.shape[1], head_dim)] * 2,
        (batch, layout.chunks + 1, layout.width),  # dF by chunk, from the last to the first
        *(queue_shape(lists, tiling.keys) for tiling in (quiet, voted)),
    )
    dk, dv = dk.transpose(1, 2), dv.transpose(1, 2)
    d_voter = (dq, dk) if call.selector_q is None else (new_sums(voter_q), token_major(voter_k, torch.float32).zero_())
    if d_history is not None:
        later[:, 0, :keys] = d_history

    queues = [queue.view(torch.int32) for queue in queues]
    enqueue[(batch * layout.chunks,)](lists.counts, *queues, *layout, quiet.keys, voted.keys)
    inputs = (*map(strided, (call.q, call.k, call.v, d_out)), lse, delta), tuple(map(strided, (dq, dk, dv)))
    shared = lists[:2], later, *layout
    numbers = d_held, call.scale, call.cutoff, call.fade, heads, heads // call.k.shape[1], head_dim
    votes = voter(call), tuple(map(strided, d_voter)), call.vote_scale, voter_q.shape[3]
    quiet_back[(_programs(quiet, dq),)](queues[0], *shared, *inputs, *numbers, **quiet.options)
    programs = _programs(voted, dq)
    lag = int(PATIENCE * programs / (heads + 2)) + 1
    ring = lse.new_empty(min(3 * lag, len(queues[1])), 2, voted.keys * layout.chunk)
    voted_back[(programs,)](queues[1], *shared, *inputs, *numbers, *votes, ring, lag, **voted.options)
    later.cumsum_(1)
    carry_back[(2 * programs,)](queues[1], *shared, *votes, **voted.options)

    grads = [drain(dq, call.q, call.scale), *(x.to(call.k.dtype, copy=True) for x in (dk, dv))]
    if call.selector_q is not None:
        grads += [drain(d_voter[0], voter_q, call.vote_scale), d_voter[1].to(voter_k.dtype)]
    return [*grads, later[:, -1, :keys]]


def _zeros(like: Tensor, *shapes: tuple[int, ...]) -> list[Tensor]:
    """Several tensors for the price of one launch."""
    sizes = [math.prod(shape) for shape in shapes]
    padded = [part for size in sizes for part in (size, round_up(size) - size)]
    return [x.view(shape) for x, shape in zip(like.new_zeros(sum(padded)).split(padded)[::2], shapes, strict=True)]


def _programs(tiling: Tiling, x: Tensor) -> int:
    return processors(x) * max(1, 65536 // (32 * tiling.warps * (tiling.registers or 256)))


@triton.jit
def _later(Later: tl.tensor, bc: tl.tensor, chunks: int, width: int) -> tl.tensor:
    """The row for the chunks after this one. Its own is the next."""
    return Later + ((bc // chunks).to(tl.int64) * (chunks + 1) + chunks - 1 - bc % chunks) * width


@triton.jit
def _pressure(DHeld: tl.tensor, b: tl.tensor, fade: float) -> tl.tensor:
    """The memory loss's share of -dF, wherever F < fade."""
    return 0.0 if DHeld is None else tl.load(DHeld + b) / fade


@kernel
def quiet_back(
    Queue: tl.tensor, Lists: tl.tuple, Later: tl.tensor,
    queries: int, past: int, chunk: int, chunks: int, stretch: int, width: int,
    Inputs: tl.tuple, Grads: tl.tuple, DHeld: tl.tensor, scale: float, cutoff: tl.tensor, fade: float,
    H: tl.constexpr, GROUP: tl.constexpr, D: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr,
) -> None:  # fmt: skip
    """Tickets go head by head, so that the sums being added to stay in the L2 cache."""
    jobs, ticket, width = tl.load(Queue), take_ticket(Queue), unit(width)
    while ticket < jobs * H:
        bc, key, f, low, high = open_job(Queue, ticket % jobs, Lists, width, BM, BN)
        b, h = bc // chunks, ticket // jobs
        ticket = take_ticket(Queue)
        bias = as_bias(f, cutoff)
        df = head_back(Inputs, Grads, bias, None, b, h, key, low, high, queries, past, scale, None, H, GROUP, D, BM)
        df -= tl.where((f < fade) & (h == 0), _pressure(DHeld, b, fade) * (high - low), 0.0)
        tl.atomic_add(_later(Later, bc, chunks, width) + width + key, df, sem="relaxed")


@kernel
def voted_back(
    Queue: tl.tensor, Lists: tl.tuple, Later: tl.tensor,
    queries: int, past: int, chunk: int, chunks: int, stretch: int, width: int,
    Inputs: tl.tuple, Grads: tl.tuple, DHeld: tl.tensor, scale: float, cutoff: tl.tensor, fade: float,
    H: tl.constexpr, GROUP: tl.constexpr, D: tl.constexpr,
    Voter: tl.tuple, DVoter: tl.tuple, vote_scale: float, DS: tl.constexpr, Ring: tl.tensor, lag: int,
    BM: tl.constexpr, BN: tl.constexpr,
) -> None:  # fmt: skip
    """A round of tickets has one job's F, the heads of the job `lag` before it, and the votes of one before that."""
    jobs, ticket, chunk, width = tl.load(Queue), take_ticket(Queue), unit(chunk), unit(width)
    while ticket < (jobs + 2 * lag) * (H + 2):
        step = ticket % (H + 2)
        job = ticket // (H + 2) - tl.where(step == 0, 0, tl.where(step <= H, lag, 2 * lag))
        if (job >= 0) & (job < jobs):
            bc, key, f, low, high = open_job(Queue, job, Lists, width, BM, BN)
            b, Bias = bc // chunks, Ring + job % (3 * lag) * 2 * BN * chunk
            DBias = Bias + BN * chunk
            if step == 0:
                if job >= 3 * lag:  # the job that had this place in the ring
                    await_steps(Queue, job - 3 * lag, H + 2)
                pressure = _pressure(DHeld, b, fade)
                write_bias(
                    Voter, Bias, DBias, b, key, f, low, high, queries, past, vote_scale, cutoff, fade, pressure, DS, BM
                )
            elif step <= H:
                await_steps(Queue, job, 1)
                h = step - 1
                head_back(
                    Inputs, Grads, Bias, DBias, b, h, key, low, high, queries, past, scale, cutoff, H, GROUP, D, BM
                )
            else:
                await_steps(Queue, job, H + 1)
                df = votes_back(
                    Voter, DVoter, DBias, b, key, tl.zeros_like(f), low, high, queries, past, vote_scale, DS, BM
                )
                tl.atomic_add(_later(Later, bc, chunks, width) + width + key, df, sem="relaxed")
            report_step(Queue, job)
        ticket = take_ticket(Queue)


@kernel
def carry_back(
    Queue: tl.tensor, Lists: tl.tuple, Later: tl.tensor,
    queries: int, past: int, chunk: int, chunks: int, stretch: int, width: int,
    Voter: tl.tuple, DVoter: tl.tuple, scale: float, DS: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr,
) -> None:  # fmt: skip
    """Give each chunk's votes the dF of all later chunks, which Later now sums."""
    for job in range(tl.program_id(0), tl.load(Queue), tl.num_programs(0)):
        bc, key, _, low, high = open_job(Queue, job, Lists, unit(width), BM, BN)
        df = tl.load(_later(Later, bc, chunks, width) + key)
        votes_back(Voter, DVoter, None, bc // chunks, key, df, low, high, queries, past, scale, DS, BM)
