"""Generation from language models.

`engine` takes requests, and `worker` runs the loop: the `scheduler` chooses a turn and hands out `pages` and
`prefixes`, the `runner` has its `prefiller` or `decoder` compute it, and the `job` records it. Choosing and recording
touch no tensor.
"""
