"""Whose turn it is: continuous batching with chunked prefill. Lists and integers only.

Decode steps for every stream alternate with slices of prefill. How much cache a job will need is unknown, since
keys die, so it gets pages chunk by chunk. When they run out, the youngest job gives its own back and starts again
later. The oldest never does, so it always finishes, or fails for not fitting alone.
"""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass

from heedful.serve.engine.job import Job
from heedful.serve.engine.pages import Holding, Pages
from heedful.serve.engine.turns import Decode, Evict, Prefill, Turn
from heedful.serve.errors import OverloadedError

EVICT_EVERY = 64  # decode steps


@dataclass(frozen=True)
class Pace:
    """How much a turn of prefill does. A layer costs queries × keys, so chunks shrink as the cache grows."""

    least: int  # tokens in a chunk, while pages last
    most: int
    area: int  # queries × keys in a turn
    overhead: int  # what a layer costs however few its queries, in the same unit
    dense: int = 0  # and what its matmuls cost, as a number of keys

    def chunk(self, keys: int) -> int:
        return max(self.least, min(self.most, self.area // max(keys, 1)) // self.least * self.least)

    def cost(self, queries: int, keys: int) -> int:
        return queries * (keys + queries // 2 + self.dense) + self.overhead


@dataclass(eq=False)
class Run:
    """A job that has a row."""

    holding: Holding
    unread: int  # the length at which its prefill ends
    need: int  # pages that it is sure to take by then
    chunk: range | None = None  # the one in hand
    layer: int = 0  # the next to read that chunk
    decoding: bool = False


class Scheduler:
    """One model's jobs. `too_large` is told of a job that has been removed because it can't fit alone."""

    def __init__(self, pages: Pages, pace: Pace, max_queue: int | None, too_large: Callable[[Job], None]) -> None:
        self.pages, self.max_queue, self._pace, self._too_large = pages, max_queue, pace, too_large
        self.running: dict[Job, Run] = {}  # the oldest first
        self.waiting: OrderedDict[Job, int] = OrderedDict()  # younger still, each with the pages that it needs
        self.preemptions = 0
        self._layers, self._evicts = len(pages.evicts), any(pages.evicts)
        self._steps = 0  # of decoding, since the last eviction
        self._just_read: Job | None = None  # whose chunk has ended, and awaits eviction
        self._prefill_is_next = self._oldest_is_next = True

    def __len__(self) -> int:
        return len(self.waiting) + len(self.running)

    def add(self, job: Job, *, queue_freely: bool = False) -> None:
        """`queue_freely` is for an offline batch, which is one caller however many its prompts."""
        self.waiting[job] = self.pages.least(len(job.prompt))
        self._admit()
        if (
            not queue_freely
            and self.max_queue is not None
            and len(self.waiting) > self.max_queue
            and job in self.waiting
        ):
            del self.waiting[job]
            raise OverloadedError(f"the queue is full, with {self.max_queue} requests waiting; try again later")

    def remove(self, job: Job) -> None:
        self.waiting.pop(job, None)
        if run := self.running.pop(job, None):
            job.kept = run.holding.kept
            self.pages.close(run.holding)

    def next_turn(self) -> Turn | None:
        """None if no job can go on: each waits for its reader or its last token, or for the pages of one that does."""
        self._admit()
        job, self._just_read = self._just_read, None
        if job in self.running:
            return self._evict([job])
        kinds = (self._prefill, self._decode) if self._prefill_is_next else (self._decode, self._prefill)
        before = len(self.running)
        turn = kinds[0]() or kinds[1]()
        if not turn and len(self.running) < before:  # the pages of a job that has just gone may help another
            return self.next_turn()
        if not isinstance(turn, Evict):
            self._prefill_is_next = isinstance(turn, Decode) or (turn is not None and self._fills_batch(turn))
        return turn

    def _fills_batch(self, turn: Prefill) -> bool:
        """While nobody watches a stream, short prompts are read back to back, and then decode in one batch."""
        is_short = len(turn.jobs[0].prompt) <= self._pace.least
        return is_short and not any(job.streamed and run.decoding for job, run in self.running.items())

    def evicted(self, turn: Evict, counts: list[list[int]]) -> None:
        for job, by_layer in zip(turn.jobs, counts, strict=True):
            if job in self.running:
                self.pages.shrink(self.running[job].holding, by_layer)

    def _admit(self) -> None:
        """First come, first served, by the pages that are really free."""
        while self.waiting and len(self.running) < self.pages.rows:
            job, need = next(iter(self.waiting.items()))
            promised = sum(max(run.need - run.holding.held, 0) for run in self.running.values() if not run.decoding)
            if self.running and need + promised + self._headroom() > self.pages.free:
                return
            del self.waiting[job]
            self.running[job] = Run(self.pages.open(), len(job.prompt) + job.launched - 1, need)

    def _headroom(self) -> int:
        """Pages that newcomers leave for the streams to grow into."""
        return 2 * self._layers * sum(run.decoding for run in self.running.values())

    def _decode(self) -> Turn | None:
        ready = [
            (job, run.holding)
            for job, run in self.running.items()
            if run.decoding and run.holding.length < job.max_length - 1 and not job.paused
        ]
        if ready and self._evicts and self._steps >= EVICT_EVERY:
            return self._evict_streams()
        for job, holding in ready:
            while holding.length == holding.covered and job in self.running:
                if self.pages.grow(holding, holding.length + 1):
                    break
                if self._evicts and self._steps:
                    return self._evict_streams()
                self._make_room()
        turn = Decode([], [], [])
        for job, holding in ready:
            if job in self.running:
                turn.jobs.append(job)
                turn.rows.append(holding.row)
                turn.positions.append(holding.length)
                holding.length += 1
                job.launched += 1
        self._steps += bool(turn.jobs)
        return turn if turn.jobs else None

    def _prefill(self) -> Turn | None:
        """The oldest prompt and the shortest take turns, so that neither starves."""
        reading = {job: run.unread - run.holding.length for job, run in self.running.items() if not run.decoding}
        if not reading:
            return None
        self._oldest_is_next = not self._oldest_is_next
        choices = next(iter(reading)), min(reading, key=reading.__getitem__)
        for job in choices if self._oldest_is_next else choices[::-1]:
            if (run := self.running.get(job)) and (run.chunk is not None or self._open_chunk(job, run)):
                return self._slice(job, run)
        return None

    def _open_chunk(self, job: Job, run: Run) -> bool:
        """Find pages for the next chunk: a smaller one if need be, or else a younger job's."""
        holding, is_oldest = run.holding, job is next(iter(self.running))
        size = self._pace.chunk(holding.length - min(holding.evicted))
        spare = 0 if is_oldest else self._headroom()
        while not self.pages.grow(holding, stop := min(holding.length + size, run.unread), spare):
            if size > (self._pace.least if len(self.running) > 1 else 1):
                size //= 2
                continue
            if is_oldest:
                self._make_room()
            if not is_oldest or job not in self.running:
                return False
        run.chunk, run.layer = range(holding.length, stop), 0
        return True

    def _slice(self, job: Job, run: Run) -> Prefill:
        assert run.chunk is not None
        chunk, holding, first, cost = run.chunk, run.holding, run.layer, 0
        while run.layer < self._layers:
            cost += self._pace.cost(len(chunk), chunk.start - holding.evicted[run.layer]) if chunk else 0
            if cost > self._pace.area and run.layer > first:
                break
            run.layer += 1
        if run.layer == self._layers:
            holding.length, run.chunk, run.decoding = chunk.stop, None, chunk.stop == run.unread
            self._just_read = job if self._evicts and chunk and chunk.stop >= self.pages.slots else None
        return Prefill((job,), holding.row, chunk.start, chunk.stop, range(first, run.layer), run.decoding)

    def _make_room(self) -> None:
        """Preempt the youngest job. It comes back when more pages are free than it had, which spares it a vain try."""
        job, run = next(reversed(self.running.items()))
        need = max(run.need, run.holding.held + self._layers)
        self.remove(job)
        if not self.running:
            self._too_large(job)
            return
        self.preemptions += 1
        self.waiting[job] = need
        self.waiting.move_to_end(job, last=False)

    def _evict_streams(self) -> Evict:
        self._steps = 0
        return self._evict([job for job, run in self.running.items() if run.decoding])

    def _evict(self, jobs: list[Job]) -> Evict:
        holdings = [self.running[job].holding for job in jobs]
        return Evict(jobs, [holding.row for holding in holdings], [holding.length for holding in holdings])
