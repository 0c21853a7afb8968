"""`heedful bench generate`."""

from argparse import Namespace
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from heedful.model.errors import InputError
from heedful.options import Groups, add_device, load_model


def register(groups: Groups) -> None:
    parser = groups.add("bench generate", run, "time a Hugging Face model beside transformers: over HTTP on a GPU")
    parser.add_argument("--text", type=Path, required=True, help="a long text file, or a folder or archive of books")
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a folder or a hub id (default: %(default)s)"
    )
    parser.add_argument("--batches", type=int, nargs="+", help="default: 1 and 8 on a CPU, 1 and 64 on a GPU")
    parser.add_argument("--lengths", type=int, nargs="+", help="of prompts (default: 32; on a GPU also 1024)")
    parser.add_argument("--new-tokens", type=int, help="default: 128 on a CPU, 256 on a GPU")
    parser.add_argument("--prefills", type=int, nargs="*", default=[128, 1024], help="lengths (default: 128 1024)")
    parser.add_argument("--runs", type=int, default=3, help="behind each median (default: %(default)s)")
    add_device(parser)


def run(args: Namespace) -> None:
    from heedful.bench import generate
    from heedful.bench.server import device_options, running_server
    from heedful.model.lm import LanguageModel
    from heedful.serve.engine.engine import Engine
    from heedful.training.lm.corpus import read_documents

    model = load_model(args.model, args, LanguageModel)
    on_gpu = model.device.type == "cuda"
    batches, lengths, new = ([1, 64], [32, 1024], 256) if on_gpu else ([1, 8], [32], 128)
    batches, lengths, new = args.batches or batches, args.lengths or lengths, args.new_tokens or new
    if min(*lengths, *args.prefills, new) < 2 or min(*batches, args.runs) < 1:
        raise InputError("--lengths, --prefills and --new-tokens must be at least 2, --batches and --runs at least 1")
    cases = [generate.Case(batch, length, new) for length in lengths for batch in batches]
    cases += [generate.Case(1, length, 1) for length in args.prefills]
    with ThreadPoolExecutor() as threads:
        books = list(threads.map(model.encode, read_documents([args.text])))
    if on_gpu:
        with ThreadPoolExecutor(1) as thread:
            loading = thread.submit(generate.baselines, args.model, model.device)  # while the server starts
            with running_server([f"--model={args.model}", *device_options(args)]) as client:
                ours = generate.over_http(model, client.base_url.port or 80)
                generate.compare(ours, loading.result(), books, cases, args.runs)
    else:
        ours = generate.in_process(Engine(model))
        if not args.dtype:
            half = load_model(args.model, Namespace(device=args.device, dtype="bfloat16"), LanguageModel)
            ours["in bfloat16"] = generate.in_process(Engine(half))["heedful"]
        generate.compare(ours, generate.baselines(args.model, model.device), books, cases, args.runs)
