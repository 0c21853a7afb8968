"""Generation from language models.

`engine` takes requests and runs the loop: the `scheduler` chooses a turn, the `runner` computes it, and the `job`
records it. `admission` decides how many jobs hold a cache at once. Only `runner` touches the model and its caches.
"""
