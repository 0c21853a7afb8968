"""Whose turn it is: continuous batching with chunked prefill. Lists and integers only.

Decode steps for every stream alternate with slices of prefill. How much cache a job will need is unknown, since
keys die, so it is let in on a forecast, and gets pages chunk by chunk. When they run out, the youngest job gives its
own back and starts again later. The oldest never does, so it always finishes, or fails for not fitting alone.
"""

import time
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field

from heedful.serve.engine.forecast import Forecast
from heedful.serve.engine.job import Job
from heedful.serve.engine.pace import Pace
from heedful.serve.engine.pages import Holding, Pages
from heedful.serve.engine.prefixes import Prefixes
from heedful.serve.engine.turns import Decode, Evict, Prefill, Turn
from heedful.serve.errors import OverloadedError

EVICT_EVERY = 64  # decode steps
BURST = 4  # captured chunks between two decode steps


@dataclass(eq=False)
class Run:
    """A job that has a row."""

    holding: Holding
    unread: int  # the length at which its prefill ends
    need: int  # pages that it is sure to take by then
    begun: bool = False  # whether it has looked for a prefix
    cuts: set[int] = field(default_factory=set)  # lengths at which to keep one
    awaits: tuple[Job, int] | None = None  # an older job that is reading the same text, and how far
    chunk: range | None = None  # the one in hand
    layer: int = 0  # the next to read that chunk
    decoding: bool = False


@dataclass
class Counts:
    """As in `Stats`."""

    tokens_read: int = 0
    tokens_written: int = 0
    preemptions: int = 0
    prompt_tokens: int = 0
    prefix_queries: int = 0
    prefix_hits: int = 0
    keys_evicted: int = 0


class Scheduler:
    """One model's jobs. `too_large` is told of a job that has been removed because it can't fit alone."""

    def __init__(
        self, pages: Pages, prefixes: Prefixes, pace: Pace, max_queue: int | None, too_large: Callable[[Job], None]
    ) -> None:
        self.pages, self.prefixes, self.counts = pages, prefixes, Counts()
        self.max_queue, self._pace, self._too_large = max_queue, pace, too_large
        self.running: dict[Job, Run] = {}  # the oldest first
        self.waiting: OrderedDict[Job, int] = OrderedDict()  # younger still, each with the pages that it needs
        self._layers, self._evicts = len(pages.evicts), any(pages.evicts)
        self._forecast = Forecast()
        self._steps = 0  # of decoding, since the last eviction
        self._slices = 0  # of prefill, since the last decode step
        self._unevicted: list[Job] = []  # whose chunks have ended since
        self._at_cut: Job | None = None  # whose cache is to be kept before it moves on
        self._prefill_is_next = self._oldest_is_next = True

    def __len__(self) -> int:
        return len(self.waiting) + len(self.running)

    def add(self, *jobs: Job, queue_freely: bool = False) -> None:
        """One caller's jobs, all or none. The queue's limit applies to the first, unless `queue_freely`."""
        self.waiting |= {job: self.pages.least(len(job.prompt)) for job in jobs}
        self._admit()
        if not queue_freely and self.max_queue is not None and len(self.waiting) - len(jobs) >= self.max_queue:
            for job in jobs:
                del self.waiting[job]
            raise OverloadedError(f"the queue is full, with {self.max_queue} requests waiting; try again later")

    def remove(self, job: Job, *, keep: bool = False) -> None:
        """With `keep`, the cache of a job that has decoded stays as a prefix, for the next turn of a conversation."""
        self.waiting.pop(job, None)
        if run := self.running.pop(job, None):
            job.kept = run.holding.kept
            if keep and run.holding.length > run.unread:
                self.prefixes.keep(job, run.holding, ended=True)
            self.pages.close(run.holding)
            self._unevicted = [other for other in self._unevicted if other is not job]

    def next_turn(self) -> Turn | None:
        """None if no job can go on: each waits for its reader or its last token, or for the pages of one that does."""
        self._admit()
        if self._unevicted and (self._at_cut or not self.running[self._unevicted[-1]].decoding):
            return self._evict(self._unevicted)  # whole prompts can wait for the next decode step, and go together
        job, self._at_cut = self._at_cut, None
        if job in self.running:
            self.prefixes.keep(job, self.running[job].holding, ended=False, spare=self._promised() + self._headroom())
        kinds = (self._prefill, self._decode) if self._prefill_is_next else (self._decode, self._prefill)
        before = len(self.running)
        turn = kinds[0]() or kinds[1]()
        if not turn and len(self.running) < before:  # the pages of a job that has just gone may help another
            return self.next_turn()
        if not isinstance(turn, Evict):
            self._slices = self._slices + 1 if isinstance(turn, Prefill) else 0
            self._prefill_is_next = isinstance(turn, Decode) or (turn is not None and self._fills_batch(turn))
        return turn

    def evicted(self, turn: Evict, counts: list[list[int]]) -> None:
        roomy = self.pages.available >= self._layers * len(turn.jobs)
        for job, by_layer in zip(turn.jobs, counts, strict=True):
            if run := self.running.get(job):
                self.counts.keys_evicted += sum(by_layer) - sum(run.holding.evicted)
                self.pages.shrink(run.holding, by_layer, EVICT_EVERY * (roomy and run.holding.length > run.unread))
                if run.holding.length == run.unread > 0:
                    self._forecast.learn(run.unread, run.holding.held)

    def audit(self) -> None:
        idle = [prefix.holding for prefix in self.prefixes.kept.values()]
        self.pages.audit([*(run.holding for run in self.running.values()), *idle])

    def _fills_batch(self, turn: Prefill) -> bool:
        """Short prompts are read back to back and then decode in one batch: a few, or all while nobody watches."""
        if self._slices < BURST and self._pace.is_captured(turn.start, turn.stop):
            return True
        is_short = len(turn.jobs[0].prompt) <= self._pace.least
        return is_short and not any(job.streamed and run.decoding for job, run in self.running.items())

    def _admit(self) -> None:
        """First come, first served, by the pages that are really available."""
        while self.waiting and len(self.running) < self.pages.rows:
            job, need = next(iter(self.waiting.items()))
            likely = max(need, self._forecast.pages(len(job.prompt)))
            if self.running and likely + self._promised() + self._headroom() > self.pages.available:
                return
            del self.waiting[job]
            job.admitted_at = job.admitted_at or time.monotonic()
            awaits = self._leader(job) if self.prefixes.takes(job) else None
            self.running[job] = Run(self.pages.open(), len(job.prompt) + job.launched - 1, need, awaits=awaits)

    def _leader(self, job: Job) -> tuple[Job, int] | None:
        """An older job that has yet to read much of this one's prompt, and will keep its cache there."""
        for older, run in self.running.items():
            if not run.decoding and (length := self.prefixes.meeting(job, older)) > run.holding.length:
                run.cuts.add(length)
                return older, length
        return None

    def _promised(self) -> int:
        """Pages that the prompts being read are still likely to take."""
        reading = (run for run in self.running.values() if not run.decoding)
        return sum(max(max(run.need, self._forecast.pages(run.unread)) - run.holding.held, 0) for run in reading)

    def _headroom(self) -> int:
        """Pages that newcomers leave for the streams to grow into."""
        return 2 * self._layers * sum(run.decoding for run in self.running.values())

    def _decode(self) -> Turn | None:
        if self._unevicted:
            return self._evict(self._unevicted)
        ready = [
            (job, run.holding)
            for job, run in self.running.items()
            if run.decoding and run.holding.length < job.max_length - 1 and not job.paused
        ]
        if ready and self._evicts and self._steps >= EVICT_EVERY:
            return self._evict_streams()
        for job, holding in ready:
            if self._evicts and holding.length == holding.covered and job in self.running:
                # Up to the next eviction at once, or each layer would ask at a step of its own.
                ahead = min(holding.length + EVICT_EVERY - self._steps, job.max_length - 1)
                self.pages.grow(holding, ahead, self._layers * len(ready))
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
        reading = {job: run.unread - run.holding.length for job, run in self.running.items() if self._may_read(run)}
        if not reading:
            return None
        self._oldest_is_next = not self._oldest_is_next
        choices = next(iter(reading)), min(reading, key=reading.__getitem__)
        for job in choices if self._oldest_is_next else choices[::-1]:
            if (run := self.running.get(job)) and (run.chunk is not None or self._open_chunk(job, run)):
                return self._slice(job, run)
        return None

    def _may_read(self, run: Run) -> bool:
        if run.awaits and (leader := self.running.get(run.awaits[0])) and leader.holding.length < run.awaits[1]:
            return False
        run.awaits = None
        return not run.decoding

    def _begin(self, job: Job, run: Run) -> None:
        if looks := self.prefixes.takes(job):
            self.prefixes.restore(job, run.holding)
        run.begun, run.cuts = True, run.cuts | self.prefixes.cuts(job, run.holding.length)
        if job.reused is None:  # and not after a preemption
            job.reused = run.holding.length
            self.counts.prompt_tokens += len(job.prompt)
            self.counts.prefix_queries += len(job.prompt) * looks
            self.counts.prefix_hits += job.reused

    def _open_chunk(self, job: Job, run: Run) -> bool:
        """Find pages for the next chunk: a smaller one if need be, or else a younger job's."""
        if not run.begun:
            self._begin(job, run)
        holding, is_oldest = run.holding, job is next(iter(self.running))
        size = self._pace.chunk(holding.length - min(holding.evicted))
        spare = 0 if is_oldest else self._headroom()
        end = min([run.unread, *(cut for cut in run.cuts if cut > holding.length)])
        while not self.pages.grow(holding, stop := min(holding.length + size, end), spare):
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
        is_sliced = chunk and not self._pace.is_captured(chunk.start, chunk.stop)
        while run.layer < self._layers:
            cost += self._pace.cost(len(chunk), chunk.start - holding.evicted[run.layer]) if is_sliced else 0
            if cost > self._pace.area and run.layer > first:
                break
            run.layer += 1
        if run.layer == self._layers:
            holding.length, run.chunk, run.decoding = chunk.stop, None, chunk.stop == run.unread
            self._at_cut = job if chunk and (self.prefixes.rewinds or chunk.stop in run.cuts) else None
            self._unevicted += [job] * (self._evicts and bool(chunk) and chunk.stop >= self.pages.slots)
        return Prefill((job,), holding.row, chunk.start, chunk.stop, range(first, run.layer), run.decoding)

    def _make_room(self) -> None:
        """Preempt the youngest job. It comes back when more pages are free than it had, which spares it a vain try."""
        job, run = next(reversed(self.running.items()))
        need = max(run.need, run.holding.held + self._layers)
        self.remove(job)
        if not self.running:
            self._too_large(job)
            return
        self.counts.preemptions += run.begun
        self.waiting[job] = need
        self.waiting.move_to_end(job, last=False)

    def _evict_streams(self) -> Evict:
        self._steps = 0
        return self._evict([job for job, run in self.running.items() if run.decoding])

    def _evict(self, jobs: list[Job]) -> Evict:
        holdings, self._unevicted = [self.running[job].holding for job in jobs], []
        return Evict(jobs, [holding.row for holding in holdings], [holding.length for holding in holdings])
