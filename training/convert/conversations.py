"""Conversations that a model writes itself. Short ones are written side by side, and then woven into long ones."""

import json
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
from numpy.random import Generator
from tqdm import trange

from heedful.model.checkpoint import replace_file
from heedful.model.lm import LanguageModel
from heedful.training.convert import topics
from heedful.training.convert.planting import Fact, pick
from heedful.training.download import cache_folder
from heedful.training.lm import batches
from heedful.training.lm.tokens import Tokens
from heedful.training.recipe import digest

TURNS = 3
ANSWER, QUOTED = 160, 200  # tokens, at most
HELD_OUT = 5  # one topic in so many

Thread = list[tuple[str, str]]  # what the user said and what the model answered, turn by turn
NewEngine = Callable[[LanguageModel], AbstractContextManager[Any]]  # `heedful.Engine`, which lies above this package


def write_threads(
    model: LanguageModel, new_engine: NewEngine, text: Tokens, code: Tokens, count: int, length: int, held_out: bool
) -> list[Thread]:
    """`count` threads for windows of `length`, on topics and on passages of `text` and `code`. They are cached."""
    rng, most = np.random.default_rng(held_out), min(ANSWER, length // 8)
    subjects = [topic for number, topic in enumerate(topics.TOPICS) if (number % HELD_OUT == 0) == held_out]
    scripts = [_script(model, subjects, text, code, min(QUOTED, length // 8), rng) for _ in range(count)]
    name = digest([json.dumps([model.origin and model.origin.fingerprint, most, scripts]).encode()])[:20]
    file = cache_folder() / "conversations" / f"{name}.json"
    if model.origin and file.exists():
        return [[(said, answer) for said, answer in thread] for thread in json.loads(file.read_bytes())]

    threads: list[Thread] = [[] for _ in scripts]
    with new_engine(model) as engine:
        for turn in trange(TURNS, desc="writing conversations", unit="turn", disable=None, leave=False):
            asked = [[*messages(past), _user(script[turn])] for past, script in zip(threads, scripts, strict=True)]
            prompts = [model.encode_chat(said)[most - length :] for said in asked]
            answers = engine.generate(prompts, max_new_tokens=most, temperature=0.7, seed=turn)
            for thread, script, answer in zip(threads, scripts, answers, strict=True):
                thread.append((script[turn], answer.text))
    file.parent.mkdir(parents=True, exist_ok=True)
    replace_file(file, json.dumps(threads).encode())
    return threads


def recalling(fact: Fact, rng: Generator) -> Thread:
    """The user tells a fact, and later asks for it."""
    told = pick(topics.TELLING, rng).format(fact.sentence), pick(topics.NOTED, rng)
    return [told, (pick(topics.ASKING, rng).format(fact.subject), fact.sentence)]


def weave(
    model: LanguageModel, threads: Sequence[Thread], length: int, rng: Generator, extra: Sequence[Thread] = ()
) -> tuple[list[int], Thread]:
    """The first `length` tokens of one conversation, and its turns. Half of the follow-ups come much later."""
    timed: list[tuple[float, tuple[str, str]]] = []
    chosen, characters = list(extra), 4.2 * length
    while True:
        for thread in chosen:
            time = rng.random()
            for turn in thread:
                timed.append((time, turn))
                time += (1 - time) * rng.random() * (thread in extra or rng.random() < 0.5)
                characters -= len(turn[0]) + len(turn[1]) + 40
        if characters <= 0:
            turns = [turn for _, turn in sorted(timed, key=lambda pair: pair[0])]
            if len(ids := model.encode_chat(messages(turns), add_generation_prompt=False)) >= length:
                return ids[:length], turns
            characters = 5 * (length - len(ids))
        chosen = [pick(threads, rng)]


def messages(turns: Thread) -> list[dict[str, str]]:
    return [message for said, answer in turns for message in (_user(said), {"role": "assistant", "content": answer})]


def _user(text: str) -> dict[str, str]:
    return {"role": "user", "content": text}


def _script(
    model: LanguageModel, subjects: Sequence[str], text: Tokens, code: Tokens, quoted: int, rng: Generator
) -> list[str]:
    """All that the user will say in one thread."""
    kind, subject = rng.random(), pick(subjects, rng)
    opening = pick(topics.ABOUT_TOPICS, rng).format(subject)
    if kind < 0.3:
        tokens, forms = (code, topics.ABOUT_CODE) if kind < 0.1 and len(code) > quoted else (text, topics.ABOUT_TEXT)
        passage = model.tokenizer.decode(batches.draw(tokens, 1, quoted, rng)[0].tolist())
        subject, opening = f'the part with "{" ".join(passage.split()[1:5])}"', pick(forms, rng).format(passage)
    return [opening, *(pick(topics.FOLLOW_UPS, rng).format(subject) for _ in range(TURNS - 1))]
