"""`heedful bench converted`."""

from argparse import Namespace
from pathlib import Path

from heedful.model.errors import InputError
from heedful.options import Groups, add_base, add_device, load_model
from heedful.serve.engine.limits import MAX_RUNNING_CONVERTED


def register(groups: Groups) -> None:
    parser = groups.add("bench converted", run, "time a converted model's decoding beside its base's")
    parser.add_argument("--text", type=Path, required=True, help="a long text file, or a folder or archive of books")
    parser.add_argument("--model", default="smollm2-selective", help="an adapter (default: %(default)s)")
    parser.add_argument("--length", type=int, default=8192, help="at which each stream ends (default: %(default)s)")
    parser.add_argument("--cache-gib", type=float, default=4, help="for each model (default: %(default)s)")
    parser.add_argument("--streams", type=int, help="at most (default: 1 on a CPU, and all that fit on a GPU)")
    add_base(parser)
    add_device(parser)


def run(args: Namespace) -> None:
    from heedful.bench import converted
    from heedful.loading import load
    from heedful.model.lm import LanguageModel
    from heedful.training.lm.corpus import read_documents

    if args.length < converted.NEW + 2 or (args.streams is not None and args.streams < 1):
        raise InputError(f"--length must be at least {converted.NEW + 2}, and --streams at least 1")
    model = load_model(args.model, args, LanguageModel)
    if not (model.config.selector and model.origin):
        raise InputError(f"{args.model} is not an adapter: make one with heedful convert")
    models = {"original": load(model.origin.source, model.device, model.dtype), "converted": model}
    streams = args.streams or (1 if model.device.type == "cpu" else MAX_RUNNING_CONVERTED)
    converted.report(models, read_documents([args.text]), args.length, args.cache_gib, streams)
