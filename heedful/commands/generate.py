"""`heedful generate`."""

import sys
from argparse import Namespace
from pathlib import Path

from heedful.model.errors import InputError
from heedful.options import Groups, add_device, add_tokenizer, load_model
from heedful.serve.engine.limits import MAX_CONTEXT
from heedful.texts import given_text

EXAMPLE, ADVICE = 'heedful generate "It was late, and"', "to continue what it holds, write --file"
OPTIONS = {  # named as in the engine
    "temperature": (float, "sample at this temperature (default: greedy)"),
    "top_k": (int, "sample among this many likeliest tokens"),
    "top_p": (float, "sample among the likeliest tokens that make up this share"),
    "typical_p": (float, "sample among the most typical tokens that make up this share"),
    "min_p": (float, "sample among tokens this likely, relative to the top"),
    "repetition_penalty": (float, "above 1, holds back tokens of the prompt and the output"),
    "frequency_penalty": (float, "taken off a logit each time its token is written"),
    "presence_penalty": (float, "taken off once a token has been written"),
    "seed": (int, "makes sampling repeatable"),
    "truncate": (int, "keep only this many of the prompt's last tokens"),
}


def register(groups: Groups) -> None:
    parser = groups.add("generate", run, "continue a text, and print the new part as it is written")
    source = parser.add_mutually_exclusive_group()
    source.add_argument("prompt", nargs="?", metavar="PROMPT", help="without it or a file, standard input is read")
    source.add_argument("-f", "--file", type=Path, help="a UTF-8 file that holds the prompt")
    parser.add_argument(
        "--model", default="selective", help="a shipped name, a folder or a hub id (default: %(default)s)"
    )
    parser.add_argument("--chat", action="store_true", help="send the prompt as a user's turn, in the chat template")
    parser.add_argument("-n", "--max-new-tokens", type=int, default=128, help="default: %(default)s")
    for name, (kind, summary) in OPTIONS.items():
        parser.add_argument(f"--{name.replace('_', '-')}", type=kind, help=summary)
    parser.add_argument("--stop", action="append", help="end the text after this string; may repeat")
    parser.add_argument("--max-context", type=int, default=MAX_CONTEXT, help="in tokens (default: %(default)s)")
    parser.add_argument("--cache-gib", type=float, help="default: about 4, or half of a GPU's free memory")
    add_device(parser)
    add_tokenizer(parser)


def run(args: Namespace) -> None:
    from heedful.serve.engine.options import Options

    if args.max_new_tokens < 1:
        raise InputError(f"max_new_tokens must be at least 1; got {args.max_new_tokens}")
    given = {name: getattr(args, name) for name in (*OPTIONS, "max_new_tokens", "stop")}
    options = Options.parse(given | {"do_sample": args.temperature is not None})
    prompt = given_text(args.prompt, args.file, advice=ADVICE, example=EXAMPLE)

    from heedful.model.lm import LanguageModel
    from heedful.serve.engine.engine import Engine

    model = load_model(args.model, args, LanguageModel)
    with Engine(model, max_context=args.max_context, cache_gib=args.cache_gib, reuse=False) as engine:
        given_prompt = model.encode_chat([{"role": "user", "content": prompt}]) if args.chat else prompt
        job = engine.start(engine.prepare(given_prompt, options, streamed=True))
        for token in job.read():
            _write(token.text)
        _write(job.result().tokens[-1].text + "\n")


def _write(text: str) -> None:
    sys.stdout.buffer.write(text.encode())  # UTF-8 like the input, whatever the locale
    sys.stdout.flush()
