"""Options from the environment: HEEDFUL_MAX_QUEUE=8 stands for --max-queue 8."""

import functools
import os
from argparse import Action, ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable
from typing import Any

SWITCHES = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(("0", "false", "no", "off"), False)


class Repeatable(Action):
    """As action="append", but the command line replaces the default. In the environment, commas part the values."""

    def __call__(self, parser: ArgumentParser, namespace: Namespace, value: Any, _: str | None = None) -> None:
        so_far = getattr(namespace, self.dest)
        setattr(namespace, self.dest, [*(() if so_far is self.default else so_far), value])


class _Variable(str):
    """A default from the environment. argparse converts it only if this command runs without the option."""


def read_environment(parser: ArgumentParser) -> None:
    """Make each of the parser's options default to its variable, unless that is empty."""
    for action in parser._actions:
        name = f"HEEDFUL_{action.dest.upper()}"
        text = os.environ.get(name, "").strip()
        from_kubernetes = name == "HEEDFUL_PORT" and text.startswith("tcp://")  # for a Service that is named heedful
        if text and action.dest != "help" and not from_kubernetes:
            convert = action.type if callable(action.type) else str
            action.default, action.type = _Variable(text), _reader(name, action, convert)


def _reader(name: str, action: Action, convert: Callable[[str], Any]) -> Callable[[str], Any]:
    @functools.wraps(convert, updated=())  # argparse's complaints name the type
    def read(text: str) -> Any:
        if not isinstance(text, _Variable):
            return convert(text)
        try:
            if action.nargs == 0:
                return SWITCHES[text.lower()]
            if action.nargs == "?" and not text.isdecimal() and SWITCHES.get(text.lower()):
                return action.const
            if isinstance(action, Repeatable):
                return [convert(part.strip()) for part in text.split(",") if part.strip()]
            if action.choices and convert(text) not in action.choices:
                raise ValueError
            return convert(str(text))
        except (KeyError, ValueError, ArgumentTypeError):
            choices = SWITCHES if action.nargs == 0 else action.choices
            advice = f"; choose from {', '.join(map(str, choices))}" if choices else ""
            raise ArgumentTypeError(f"{name} has the invalid value {text!r}{advice}") from None

    return read
