"""POST /classify-bag, and the `images` field that /attention-map shares with it."""

import asyncio
import base64
import string
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from typing import Annotated

import numpy as np
from fastapi import APIRouter, Request, Response
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field

from heedful.model.bags.classifier import BagClassifier, BagResult
from heedful.model.bags.digits import prepare_digit, stack_bag
from heedful.model.bags.images import MAX_IMAGES, read_bag
from heedful.model.base import Model
from heedful.model.errors import InputError
from heedful.serve.batcher import Batcher
from heedful.serve.models import pick
from heedful.serve.routes.answers import json_response
from heedful.serve.routes.wire import TgiRoute, while_connected

BATCH = 32  # bags

Images = Annotated[list[str], Field(min_length=1, max_length=MAX_IMAGES, description="image files in base64")]

_URL_SAFE = bytes.maketrans(b"-_", b"+/")

# Few threads, so that huge photos bound the memory and leave the cores to generation.
_readers = ThreadPoolExecutor(2, "images")


class BagRequest(BaseModel):
    model_config = ConfigDict(extra="forbid")

    images: Images
    model: str | None = None


def decode_images(images: Sequence[str]) -> list[bytes]:
    """The files in a request's `images`. Each may be a data URL, wrapped in lines, unpadded or URL-safe."""
    files = []
    for number, text in enumerate(images):
        try:
            code = (text.partition(",")[2] if text.startswith("data:") else text).encode("ascii")
            code = code.translate(_URL_SAFE, string.whitespace.encode()).rstrip(b"=")
            files.append(base64.b64decode(code + b"=" * (-len(code) % 4), validate=True))
        except ValueError:
            raise InputError(f"images.{number}: not base64; send the file's content, not its name or address") from None
    return files


async def read_images(images: Sequence[str]) -> NDArray[np.uint8]:
    """A request's `images` as digits [T, 28, 28] for `classify_prepared`, decoded off the event loop."""
    run = asyncio.get_running_loop().run_in_executor
    pictures = read_bag(await run(_readers, decode_images, images))
    # An image at a time, so that a small bag never waits for a whole large one, and hanging up ends the work.
    return stack_bag([await run(_readers, lambda: prepare_digit(next(pictures))) for _ in images])


def router(models: Mapping[str, Model]) -> APIRouter:
    batcher: Batcher[BagClassifier, NDArray[np.uint8], BagResult] = Batcher(BagClassifier.classify_prepared, BATCH)
    routes = APIRouter(route_class=TgiRoute, tags=["Bags"], lifespan=batcher.lifespan)

    async def classify(body: BagRequest) -> BagResult:
        _, model = pick(models, BagClassifier, body.model)
        return (await batcher.run(model, [await read_images(body.images)]))[0]

    @routes.post("/classify-bag", response_model=BagResult)
    async def classify_bag(body: BagRequest, request: Request) -> Response:
        """The largest digit in a bag of images, and the attention weight of each image."""
        return json_response(asdict(await while_connected(request, classify(body))))

    return routes
