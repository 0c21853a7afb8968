import contextlib
from unittest import mock


@contextlib.contextmanager
def interrupted_at(recipe, at):
    """Training with this recipe class meets Ctrl-C in step `at`."""
    backward = recipe.backward

    def interrupted(self, step, rng):
        if step == at:
            raise KeyboardInterrupt
        return backward(self, step, rng)

    with mock.patch.object(recipe, "backward", interrupted):
        yield
