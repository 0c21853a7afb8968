"""What /docs says beyond the requests' fields: a working example for each route, its errors, and the key."""

import functools
from collections.abc import Sequence
from typing import Any

from fastapi import FastAPI
from starlette.routing import BaseRoute

from heedful.serve.routes.answers import Json
from heedful.serve.routes.wire import OpenRoute, TgiRoute

SEVEN = (  # a PNG file
    "iVBORw0KGgoAAAANSUhEUgAAABwAAAAcAQAAAABaduI5AAAALUlEQVR42mNgwAsY//9hYIKyJSAsJmSWAVz2AEyM8QBMjJkBJoZg"
    "sTHAdWAAAFtuBAb1YPGaAAAAAElFTkSuQmCC"
)
PROMPT = {"inputs": "It was late, and", "parameters": {"max_new_tokens": 4}}
TEXT = {"generated_text": " the next morning the"}
USAGE = {"prompt_tokens": 6, "completion_tokens": 4, "total_tokens": 10}
CARD = {"id": "selective", "object": "model", "created": 1767225600, "owned_by": "heedful", "max_model_len": 131072}
ENDED = {"index": 0, "logprobs": None, "finish_reason": "length"}

EXAMPLES: dict[str, tuple[Any, Any]] = {  # by path: a request's body, and the main fields of an answer
    "/generate": (PROMPT, TEXT),
    "/generate_stream": (
        PROMPT,
        'data: {"index":1,"token":{"id":263,"text":" the","logprob":-1.654,"special":false},…',
    ),
    "/": (PROMPT, [{"generated_text": "It was late, and the next morning the"}]),
    "/v1/completions": (
        {"prompt": "It was late, and", "max_tokens": 4},
        {"object": "text_completion", "choices": [{"text": " the next morning the", **ENDED}], "usage": USAGE},
    ),
    "/v1/chat/completions": (
        {"messages": [{"role": "user", "content": "Why do owls hunt at dusk?"}], "max_tokens": 4},
        {
            "object": "chat.completion",
            "choices": [{"message": {"role": "assistant", "content": "Owls see well"}, **ENDED}],
            "usage": USAGE,
        },
    ),
    "/v1/models": (None, {"object": "list", "data": [CARD]}),
    "/v1/models/{model}": (None, CARD),
    "/tokenize": ({"inputs": "It was late"}, [{"id": 1, "text": "", "start": 0, "stop": 0}]),
    "/detokenize": ({"tokens": [1, 263]}, {"prompt": "<s> the"}),
    "/tokenizer_info": (None, {"bos_token": "<s>", "eos_token": "</s>", "pad_token": None, "chat_template": None}),
    "/translate": ({"q": "I like this book.", "source": "en", "target": "fr"}, {"translatedText": "J'aime ce livre."}),
    "/detect": ({"q": "Où est la clé ?"}, [{"confidence": 97.5, "language": "fr"}]),
    "/languages": (None, [{"code": "en", "name": "English", "targets": ["fr"]}]),
    "/classify-bag": ({"images": [SEVEN]}, {"label": 7, "probabilities": [0] * 7 + [1, 0, 0], "weights": [1]}),
    "/attention-map": (
        {"text": "It", "layers": [0], "heads": [0]},
        {"weights": [[[[1, 0], [0.92, 0.08]]]], "query_tokens": ["<s>", "It"], "key_tokens": ["<s>", "It"]},
    ),
    "/health": (None, {"status": "ok"}),
    "/info": (None, {"model_id": "selective", "max_total_tokens": 131072, "models": [{"name": "selective"}]}),
    "/metrics": (None, 'vllm:num_requests_waiting{model_name="selective"} 0.0\n…'),
}


def complete(app: FastAPI, routes: Sequence[BaseRoute]) -> None:
    """Have the app's schema completed when it is first asked for."""
    shown, plain = [route for route in routes if isinstance(route, TgiRoute) and route.include_in_schema], app.openapi
    default_model = next(iter(app.state.engines), "")
    app.openapi = functools.cache(lambda: _completed(plain(), shown, default_model))  # type: ignore[method-assign]


def _completed(schema: Json, routes: list[TgiRoute], default_model: str) -> Json:
    """FastAPI's own error body goes, since no route uses it."""
    for route in routes:
        (operation,) = schema["paths"][route.path_format].values()
        request, answer = EXAMPLES[route.path_format]
        for content in operation.get("requestBody", {}).get("content", {}).values():
            content["example"] = request
        for parameter in operation.get("parameters", ()):
            parameter["example"] = default_model
        answers = operation["responses"]
        next(iter(answers["200"]["content"].values()))["example"] = answer
        answers.pop("422", None)
        if not isinstance(route, OpenRoute):
            operation["security"] = [{}, {"key": []}]
            refusal = {"example": route.error_body(route.invalid, "the field, and what is wrong with it")}
            answers["4XX"] = {
                "description": "Bad input, no key or a full queue",
                "content": {"application/json": refusal},
            }
    for name in "HTTPValidationError", "ValidationError":
        del schema["components"]["schemas"][name]
    key = {"type": "http", "scheme": "bearer", "description": "The server's --api-key, if it has one"}
    schema["components"]["securitySchemes"] = {"key": key}
    return schema
