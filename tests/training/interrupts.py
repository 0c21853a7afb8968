import contextlib
from unittest import mock


@contextlib.contextmanager
def interrupted_at(recipe, at):
    """Training with this recipe class meets Ctrl-C in step `at`."""
    loss = recipe.loss

    def interrupted(self, step, rng):
        if step == at:
            raise KeyboardInterrupt
        return loss(self, step, rng)

    with mock.patch.object(recipe, "loss", interrupted):
        yield
