"""`heedful train lm` and `heedful eval loss`."""

from argparse import Namespace
from pathlib import Path

from heedful.model.errors import InputError
from heedful.options import Groups, add_device, add_training, load_model

HELD_OUT = 0.02  # of the text, when no --valid is given
TEXTS = "text files, folders, or .zip and .tar archives"


def register(groups: Groups) -> None:
    parser = groups.add("train lm", train_lm, "train a language model and its tokenizer on text")
    parser.add_argument("--data", type=Path, nargs="+", required=True, metavar="PATH", help=TEXTS)
    parser.add_argument("--valid", type=Path, nargs="+", metavar="PATH", help="default: the last 2%% of --data")
    parser.add_argument(
        "--operator",
        choices=["selective", "dilution", "softmax"],
        help="of every layer (default: selective); softmax comes with RoPE",
    )
    parser.add_argument("--tokenizer", help="reuse the tokenizer of this language model, by name or folder")
    parser.add_argument("--export", type=Path, metavar="FOLDER", help="also save the result here in 8 bits")
    add_training(parser, ["small", "tiny"])

    parser = groups.add("eval loss", eval_loss, "bits per byte on held-out text, and the share of keys alive")
    parser.add_argument("--model", action="append", metavar="SOURCE", help="may repeat (default: selective)")
    parser.add_argument("--data", type=Path, nargs="+", required=True, metavar="PATH", help=TEXTS)
    parser.add_argument("--window", type=int, help="tokens (default: the model's training length)")
    add_device(parser)


def train_lm(args: Namespace) -> None:
    from heedful.model import checkpoint
    from heedful.model.devices import pick_device
    from heedful.model.lm import LanguageModel
    from heedful.model.tokenizer import Tokenizer
    from heedful.training.lm.batches import train_tokenizer
    from heedful.training.lm.corpus import hold_out, read_documents
    from heedful.training.lm.presets import PRESETS
    from heedful.training.lm.recipe import LMRecipe
    from heedful.training.loop import train
    from heedful.training.state import check_out

    chosen = [f'model.operators=["{args.operator}"]'] if args.operator else []
    positions = ["model.positions=rope"] if args.operator == "softmax" else []
    preset, device = PRESETS[args.preset]().override([*chosen, *positions, *args.set]), pick_device(args.device)
    check_out(args.out)
    if args.export:
        if args.out.resolve().is_relative_to(args.export.resolve()) or not checkpoint.is_vacant(args.export):
            raise InputError(f"--export {args.export} must be a new folder, apart from --out")
        if file := next((parent for parent in args.export.parents if parent.is_file()), None):
            raise InputError(f"--export {args.export}: {file} is not a folder")

    texts = read_documents(args.data)
    if args.valid:
        valid = read_documents(args.valid)
        held = set(valid)
        texts = [text for text in texts if text not in held]  # --data may be a folder that holds them
    else:
        texts, valid = hold_out(texts, HELD_OUT)
    if not any(map(str.strip, texts)):
        raise InputError("no text is left to train on once the validation text is set aside")
    print(f"{sum(map(len, texts)):,} characters to train on, {sum(map(len, valid)):,} to validate on", flush=True)

    if args.tokenizer:
        tokenizer = load_model(args.tokenizer, Namespace(device="cpu", dtype=None), LanguageModel).tokenizer
    elif (args.out / checkpoint.TOKENIZER).exists():
        tokenizer = Tokenizer((args.out / checkpoint.TOKENIZER).read_bytes())
    else:
        tokenizer = train_tokenizer(texts, preset.model.vocab_size)
    recipe = LMRecipe(preset, texts, valid, tokenizer, device)
    del texts
    train(recipe, args.out)
    if args.export:
        recipe.model.save(args.export, int8=True)


def eval_loss(args: Namespace) -> None:
    from heedful.loading import DEFAULT
    from heedful.model.lm import LanguageModel
    from heedful.serve.engine.limits import MAX_CONTEXT
    from heedful.training.lm import scoring
    from heedful.training.lm.corpus import read_documents

    if args.window is not None and args.window < 1:
        raise InputError(f"--window must be at least 1; got {args.window}")
    documents = read_documents(args.data)
    models = {source: load_model(source, args, LanguageModel) for source in args.model or [DEFAULT]}
    width = max(map(len, ["model", *models]))
    print(f"{'model':{width}}  window     tokens    loss  bits/byte  keys alive  by layer")
    for source, model in models.items():
        length = args.window or model.config.context
        windows = scoring.cut(model, documents, length)
        found, alive = scoring.score(model, windows), scoring.share_alive(model, windows, MAX_CONTEXT)
        print(
            f"{source:{width}}  {length:6}  {found.tokens:9}  {found.loss:6.4f}  {found.bits_per_byte:9.4f}"
            f"  {sum(alive) / len(alive):10.1%}  {' '.join(f'{share:.1%}' for share in alive)}",
            flush=True,
        )
