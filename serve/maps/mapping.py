"""From a model, its input and the options to a map. The route, the command and the Python call all come here."""

from collections.abc import Sequence
from typing import get_args

import numpy as np
from numpy.typing import NDArray

from heedful.kernels.maps.grid import View
from heedful.kernels.maps.trace import Work
from heedful.model.bags.classifier import BagClassifier
from heedful.model.base import Model
from heedful.model.errors import InputError
from heedful.model.lm import LanguageModel
from heedful.model.translation.base import Translator
from heedful.serve.maps.alignment import read_alignment
from heedful.serve.maps.options import MapOptions
from heedful.serve.maps.passage import Reader, read_passage
from heedful.serve.maps.result import AttentionMap
from heedful.serve.maps.store import Store
from heedful.serve.maps.subjects import Subject, bag_subject, draw

Given = str | Sequence[int] | NDArray[np.uint8]  # a text, token ids, or a bag's prepared digits


def map_of(source: Reader | Model, given: Given, options: MapOptions, store: Store) -> Work[AttentionMap]:
    """A language model comes as a reader, which knows the context limit and generates."""
    model = source.engine.model if isinstance(source, Reader) else source
    _check_fit(model, options)
    subject: Subject
    if isinstance(source, Reader) and not isinstance(given, np.ndarray):
        subject = yield from read_passage(source, given, options, store)
    elif isinstance(model, Translator) and isinstance(given, str):
        subject = yield from read_alignment(model, given, options, store)
    elif isinstance(model, BagClassifier) and isinstance(given, np.ndarray):
        subject = bag_subject(model, given)
    else:
        raise InputError(f"a {model.kind} needs {'images' if isinstance(model, BagClassifier) else 'a text'}")
    return (yield from draw(subject, options))


def warm_up(reader: Reader) -> Work[None]:
    """Draw each view of a tiny text, so that no request waits for a kernel to compile."""
    ids = [0] * min(4, reader.limit)
    for view in get_args(View):
        yield from map_of(reader, ids, MapOptions(view=view, max_size=2), Store(0))


def _check_fit(model: Model, options: MapOptions) -> None:
    needs: list[tuple[str, object, type[Model]]] = [
        ("max_new_tokens", options.max_new_tokens, LanguageModel),
        ("the history view", options.view == "history", LanguageModel),
        ("target", options.target is not None, Translator),
        ("languages", options.languages, Translator),
    ]
    for name, given, kind in needs:
        if given and not isinstance(model, kind):
            raise InputError(f"{name} is for a {kind.kind}, and this model is a {model.kind}")
