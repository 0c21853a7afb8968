"""How much a turn of prefill does on each kind of device."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Pace:
    """A layer costs queries × keys, so chunks shrink as the cache grows."""

    least: int  # tokens in a chunk, while pages last
    most: int
    area: int  # queries × keys in a turn
    overhead: int  # what a layer costs however few its queries, in the same unit
    dense: int = 0  # and what its matmuls cost, as a number of keys
    worth: int = 64  # tokens that a copy of the cache must spare a later prompt
    prefixes: int = 128  # the most that are kept
    captured: int = 0  # a chunk of up to this many tokens is one CUDA graph through all the layers
    captured_after: int = 0  # if it starts no later than here

    def chunk(self, keys: int) -> int:
        return max(self.least, min(self.most, self.area // max(keys, 1)) // self.least * self.least)

    def cost(self, queries: int, keys: int) -> int:
        return queries * (keys + queries // 2 + self.dense) + self.overhead

    def is_captured(self, start: int, stop: int) -> bool:
        return 0 < stop - start <= self.captured and start <= self.captured_after


PACES = {  # for one head. A turn takes about 100 ms on two cores, and 3 ms on an H100
    "cpu": Pace(least=256, most=1024, area=2**25, overhead=2**20, dense=2**13),
    "cuda": Pace(least=2048, most=16384, area=2**31, overhead=7 * 2**27, worth=1024, prefixes=1024),
}
