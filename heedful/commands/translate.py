"""`heedful translate`."""

import sys
from argparse import Namespace
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from heedful.model.errors import InputError
from heedful.model.text.textfile import decode_text
from heedful.options import Groups, add_device, load_model
from heedful.texts import refuse_file_name

if TYPE_CHECKING:
    from heedful.model.translation.base import Translator

PORTION = 256  # sentences between updates of the progress bar
HTML_SUFFIXES = (".html", ".htm", ".xhtml")


def register(groups: Groups) -> None:
    parser = groups.add("translate", run, "translate arguments, files or standard input")
    parser.add_argument("texts", nargs="*", metavar="TEXT", help="without texts or files, standard input is read")
    parser.add_argument("-f", "--file", type=Path, action="append", default=[], help="a UTF-8 file; may repeat")
    parser.add_argument("-o", "--output", type=Path, help="default: standard output")
    parser.add_argument("-s", "--source", help="a language code, or auto (default: the model's only one, or auto)")
    parser.add_argument("-t", "--target", help="a language code (default: the only one for the source)")
    parser.add_argument("--model", help="a shipped name, a folder or a hub id (default: the shipped one that fits)")
    parser.add_argument(
        "--format",
        choices=["text", "html", "lines"],
        help="lines: no sentence runs over a line break (default: html for .html files, otherwise text or Markdown)",
    )
    parser.add_argument("--beam-size", type=int, help="default: 4")
    add_device(parser)


def run(args: Namespace) -> None:
    given = _given(args)  # a missing file is reported before any model loads

    from heedful.loading import shipped
    from heedful.model.translation.base import Translator

    sources = [args.model] if args.model else shipped(Translator.kind)
    translators = [load_model(source, args, Translator) for source in sources]
    outputs = (
        _translate(translators, text, args.format or format, args) for text, format in given or _typed_or_piped()
    )
    if args.output:
        args.output.write_bytes("".join(outputs).encode())
        return
    for output in outputs:
        sys.stdout.buffer.write(output.encode())  # UTF-8 like the input, whatever the locale
        sys.stdout.flush()


def _given(args: Namespace) -> list[tuple[str, str]]:
    """Each argument and file, with its likely format."""
    if args.output and not args.output.parent.is_dir():
        raise InputError(f"--output: there is no folder {args.output.parent}")
    for text in args.texts:
        refuse_file_name(text, "to translate what it holds, write --file")
    given = [(text + "\n", "text") for text in args.texts if args.texts != ["-"]]
    for path in args.file:
        if args.output and args.output.exists() and args.output.samefile(path):
            raise InputError(f"--output: the translation would replace its original, {path}")
        given.append(
            (decode_text(path.read_bytes(), str(path)), "html" if path.suffix.lower() in HTML_SUFFIXES else "text")
        )
    return [(text if text.endswith("\n") or not text else text + "\n", format) for text, format in given]


def _typed_or_piped() -> Iterator[tuple[str, str]]:
    """At a terminal each line is answered at once."""
    for content in sys.stdin.buffer if sys.stdin.isatty() else [sys.stdin.buffer.read()]:
        yield decode_text(content, "standard input"), "text"


def _translate(translators: Sequence["Translator"], text: str, format: str, args: Namespace) -> str:
    from tqdm import tqdm

    from heedful.model.translation.task import BEAM_SIZE, Search, Task, Translated, translate_batch

    beam_size = BEAM_SIZE if args.beam_size is None else args.beam_size
    task = Task(translators, [text], args.source, args.target, format, beam_size)
    translated: dict[Search, list[Translated]] = {}
    for search, sentences in task.work.items():
        done = translated[search] = []
        with tqdm(total=len(sentences), unit=" sentences", delay=2, leave=False, disable=None) as bar:
            for start in range(0, len(sentences), PORTION):
                done += translate_batch(search, sentences[start : start + PORTION])
                bar.update(len(done) - bar.n)
    return task.finish(translated)[0].text
