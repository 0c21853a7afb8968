"""`heedful bench kernels`."""

from argparse import Namespace
from pathlib import Path

from heedful.model.errors import InputError
from heedful.options import Groups, add_device, load_model


def register(groups: Groups) -> None:
    parser = groups.add("bench kernels", run, "time the operators beside cuDNN's and flash softmax attention")
    parser.add_argument("--text", type=Path, help="books, for the case of a trained model's own q, k and v")
    parser.add_argument("--model", default="selective", help="that model (default: %(default)s)")
    for name, default in ("batch", 2), ("heads", 12), ("length", 16384):
        parser.add_argument(f"--{name}", type=int, default=default, help="default: %(default)s")
    parser.add_argument("--wide", action="store_true", help="on a GPU, also other shapes and lengths, and memory")
    parser.add_argument("--graphs", action="store_true", help="on a GPU, time the cases as CUDA graphs")
    add_device(parser)


def run(args: Namespace) -> None:
    from heedful.bench import cases, kernel_range, kernels
    from heedful.model.lm import LanguageModel
    from heedful.training.lm.corpus import read_documents

    sizes = args.batch, args.heads, args.length
    if min(sizes) < 1:
        raise InputError("--batch, --heads and --length must be at least 1")
    model = load_model(args.model, args, LanguageModel)
    if (args.wide or args.graphs) and model.device.type != "cuda":
        raise InputError("--wide and --graphs need a GPU")
    books = read_documents([args.text]) if args.text else []
    trained = cases.trained(model, books, *sizes) if books else []
    kernels.report((*sizes, model.config.head_dim), model.dtype, model.device, trained, args.graphs)
    if args.wide:
        for part in kernel_range.shapes, kernel_range.short, kernel_range.memory, kernel_range.million:
            part(model.device)
        if books:
            kernel_range.long(model.device, cases.trained(model, books, args.batch, args.heads, 2**17))
    if not trained:
        print("Give --text to time the trained case too.")
