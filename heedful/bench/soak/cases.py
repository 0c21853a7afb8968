"""The requests that the clients choose from. They need no data set."""

import base64
import io
import random
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from PIL import Image, ImageDraw

LANGUAGE_MODELS = ("selective", "dilution")
SENTENCES = {
    "en": [
        "It was late, and the lamps were lit.",
        "My sister bought a red car last week.",
        "Nobody knew where the letter had come from.",
        "The old man shut the gate and walked down to the river.",
        "Who has the key?",
        "We waited at the station until the rain had stopped.",
        "She said that the garden would be lovely in June.",
        "I have never seen so many birds in one tree.",
    ],
    "fr": [
        "Il était tard, et tout le monde dormait.",
        "Mon frère a vendu sa maison.",
        "Où as-tu mis le pain ?",
        "Nous irons à la plage demain matin.",
    ],
}
LONGEST = 160  # sentences in a prompt: about 1,900 tokens
NEW_TOKENS = (1, 16, 48, 96)


@dataclass(frozen=True)
class Case:
    route: str
    body: dict[str, Any]
    prompt: str = ""  # the field that holds it, if this is a generation
    new_tokens: int = 0
    top_k: int = 1  # each new token is one of this many likeliest
    alone: dict[str, Any] = field(default_factory=dict)  # fields that differ when the answer is taken beforehand

    @property
    def streamed(self) -> bool:
        return bool(self.body.get("stream"))


def make_cases(rounds: int) -> list[Case]:
    """Twelve generations, two translations, a bag and three maps in each round."""
    chance = random.Random(0)
    return [case for _ in range(rounds) for make in (_generations, _others) for case in make(chance)]


def _generations(chance: random.Random) -> Iterator[Case]:
    routes = [("/generate", False), ("/generate_stream", True), ("/", False), ("/", True)]
    for model in LANGUAGE_MODELS:
        for route, stream in [*routes, ("/v1/completions", False), ("/v1/completions", True)]:
            text = _text(chance, "en", round(LONGEST ** (chance.random() ** 2)))  # mostly short
            new_tokens, top_k = chance.choice(NEW_TOKENS), chance.choice([1, 4])
            body = {"model": model, "stream": stream}
            options = {
                "ignore_eos": True,
                "seed": chance.getrandbits(32),
                "top_k": top_k,
                "temperature": min(1, top_k - 1),
            }
            if route == "/v1/completions":
                body |= options | {"prompt": text, "max_tokens": new_tokens, "logprobs": None if stream else 0}
                yield Case(route, body, "prompt", new_tokens, top_k)
            else:
                options |= {"max_new_tokens": new_tokens, "details": True, "return_full_text": False}
                yield Case(route, body | {"inputs": text, "parameters": options}, "inputs", new_tokens, top_k)


def _others(chance: random.Random) -> Iterator[Case]:
    for source, target in ("en", "fr"), ("fr", "en"):
        texts = [_text(chance, source, chance.randint(1, 3)) for _ in range(chance.randint(1, 3))]
        yield Case("/translate", {"q": texts, "source": source, "target": target})
    images = [_digit(chance.randrange(10)) for _ in range(chance.randint(1, 6))]
    yield Case("/classify-bag", {"images": images})
    yield Case("/attention-map", {"images": images})
    yield Case("/attention-map", {"text": _text(chance, "en", 1), "model": "en-fr"})
    # The server keeps what it has replayed. Alone it gets a longer text with the same window, so that the replay of
    # this one happens under load.
    text, window = _text(chance, "en", 12), {"queries": [0, 48], "keys": [0, 48], "layers": [chance.randrange(4)]}
    body = {"text": text, "model": chance.choice(LANGUAGE_MODELS), "heads": [0]} | window
    yield Case("/attention-map", body, alone={"text": f"{text} The end."})


def _text(chance: random.Random, language: str, sentences: int) -> str:
    return " ".join(chance.choices(SENTENCES[language], k=sentences))


def _digit(digit: int) -> str:
    image, file = Image.new("L", (64, 64), 255), io.BytesIO()
    ImageDraw.Draw(image).text((32, 32), str(digit), fill=0, anchor="mm", font_size=48)
    image.save(file, "PNG")
    return base64.b64encode(file.getvalue()).decode()
