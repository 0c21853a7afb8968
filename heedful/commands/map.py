"""`heedful map`."""

import sys
from argparse import Namespace
from pathlib import Path

from heedful.model.errors import InputError
from heedful.options import Groups, add_device, add_tokenizer, load_model
from heedful.texts import given_text

EXAMPLE, ADVICE = 'heedful map "It was late, and" -o map.png', "to map what it holds, write --images or --file"
OPTIONS = "layers", "heads", "queries", "keys", "max_size", "view", "max_new_tokens", "target", "languages"


def register(groups: Groups) -> None:
    parser = groups.add("map", run, "draw what a model attends to, or write the numbers")
    source = parser.add_mutually_exclusive_group()
    source.add_argument("text", nargs="?", metavar="TEXT", help="without it or a file, standard input is read")
    source.add_argument("-f", "--file", type=Path, help="a UTF-8 file that holds the text")
    source.add_argument("--images", nargs="+", type=Path, metavar="IMAGE", help="a bag of pictures of digits")
    parser.add_argument("-o", "--output", type=Path, help="a .png, .json or .npy file (default: standard output)")
    parser.add_argument("--format", choices=["json", "png", "npy"], help="default: as --output ends, or else json")
    parser.add_argument("--model", help="a shipped name, a folder or a hub id (default: selective, en-fr or bags)")
    for name in ("layers", "heads"):
        parser.add_argument(f"--{name}", type=int, nargs="+", help="such as 0 3 (default: all)")
    for name, what in ("queries", "rows"), ("keys", "columns"):
        parser.add_argument(f"--{name}", type=int, nargs=2, metavar=("START", "STOP"), help=f"a window of the {what}")
    parser.add_argument("--max-size", type=int, help="the most cells a side (default: 512, or fewer for over 16 maps)")
    parser.add_argument("--view", choices=["weights", "plain", "history"], help="default: weights")
    parser.add_argument("-n", "--max-new-tokens", type=int, help="first continue the text greedily")
    parser.add_argument("--target", help="a translation to align (default: the translator's own)")
    parser.add_argument("--languages", nargs=2, metavar=("FROM", "TO"), help="for a translator of several pairs")
    add_device(parser)
    add_tokenizer(parser)


def run(args: Namespace) -> None:
    from heedful.model.base import Model
    from heedful.serve.maps.api import attention_map, format_of
    from heedful.serve.maps.options import MapOptions

    options = {name: getattr(args, name) for name in OPTIONS}
    options["format"] = args.format or (format_of(args.output) if args.output else "json")
    MapOptions.parse(options)  # these faults are named before any long work
    if args.output and not args.output.parent.is_dir():
        raise InputError(f"--output: there is no folder {args.output.parent}")
    if not args.output and options["format"] != "json" and sys.stdout.isatty():
        raise InputError(f"name a file for it, as in --output map.{options['format']}")
    text = None if args.images else given_text(args.text, args.file, advice=ADVICE, example=EXAMPLE)
    source = args.model or ("bags" if args.images else "en-fr" if args.target else "selective")
    content = attention_map(load_model(source, args, Model), text, images=args.images, **options).to_bytes()
    if args.output:
        args.output.write_bytes(content)
    else:
        sys.stdout.buffer.write(content + b"\n" * (options["format"] == "json"))
