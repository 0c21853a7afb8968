"""Generation from language models.

`engine` takes requests, and `worker` runs the loop: the `scheduler` chooses a turn and hands out `pages`, the `runner`
computes it, and the `job` records it. Only `runner`, `decoder` and `sampling` touch tensors.
"""
