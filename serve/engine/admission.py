"""Which jobs may hold a cache. The engines of one server share this, and so share one budget and one queue."""

import threading
from collections import OrderedDict
from collections.abc import Hashable

from heedful.serve.engine.limits import MAX_RUNNING
from heedful.serve.errors import OverloadedError


class Admission:
    """First come, first served. A job reserves the most that it could need, so once let in it can finish."""

    def __init__(self, budget: int, max_queue: int | None = None, max_running: int = MAX_RUNNING) -> None:
        self.budget, self.max_queue, self.max_running = budget, max_queue, max_running
        self.changed = threading.Condition()  # guards this object, and every scheduler that uses it
        self.waiting: OrderedDict[Hashable, int] = OrderedDict()  # bytes by job
        self.admitted: dict[Hashable, int] = {}

    @property
    def reserved(self) -> int:
        return sum(self.admitted.values())

    def enter(self, job: Hashable, size: int) -> None:
        """Admit a job that needs `size` bytes, or queue it. It must fit the budget when alone."""
        self.waiting[job] = size
        self._admit()
        if self.max_queue is not None and len(self.waiting) > self.max_queue:
            del self.waiting[job]
            raise OverloadedError(f"the queue is full, with {self.max_queue} requests waiting; try again later")

    def leave(self, job: Hashable) -> None:
        self.waiting.pop(job, None)
        self.admitted.pop(job, None)
        self._admit()

    def _admit(self) -> None:
        while self.waiting and len(self.admitted) < self.max_running:
            job, size = next(iter(self.waiting.items()))
            if self.reserved + size > self.budget:
                break
            self.admitted[job] = self.waiting.pop(job)
        self.changed.notify_all()
