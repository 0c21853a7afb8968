"""`heedful classify`, `heedful train bags` and `heedful eval bags`."""

import json
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from dataclasses import asdict
from pathlib import Path

from heedful.model.errors import InputError
from heedful.options import Groups, add_device, add_training, load_model


def register(groups: Groups) -> None:
    parser = groups.add("classify", classify, "name the largest digit in a bag of images")
    parser.add_argument("images", nargs="+", type=Path, metavar="IMAGE", help="a picture of one digit")
    parser.add_argument("--json", action="store_true", help="print the answer as /classify-bag gives it")
    _add_model(parser)

    parser = groups.add("train bags", train, "train the largest-digit classifier on bags of MNIST digits")
    _add_data(parser)
    parser.add_argument(
        "--score",
        choices=["none", "independent", "dot", "general", "additive"],
        help="how attention scores an image; none averages the bag (default: additive)",
    )
    parser.add_argument("--size", type=_sizes, help="images in a bag, such as 3 or 1-10 (default: 1-10)")
    add_training(parser, ["cpu", "quick"])

    parser = groups.add("eval bags", evaluate, "measure a bag classifier on MNIST's test digits")
    _add_data(parser)
    parser.add_argument("--size", type=_sizes, action="append", help="images in a bag; may repeat (default: 3, 1-10)")
    parser.add_argument("--bags", type=int, default=10_000, help="for each row (default: %(default)s)")
    parser.add_argument("--seed", type=int, default=0, help="default: %(default)s")
    parser.add_argument("--no-photos", action="store_true", help="leave out the slow rows on simulated photographs")
    _add_model(parser)


def _add_model(parser: ArgumentParser) -> None:
    parser.add_argument("--model", default="bags", help="a shipped name or a folder (default: %(default)s)")
    add_device(parser)


def _add_data(parser: ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--data", type=Path, help="a folder with MNIST's IDX files, gzipped or not")
    source.add_argument("--download", action="store_true", help="fetch MNIST into the cache folder, unless it is there")


def _sizes(text: str) -> tuple[int, int]:
    from heedful.model.bags.images import MAX_IMAGES

    least, dash, most = text.partition("-")
    most = most if dash else least
    if not (least.isdecimal() and most.isdecimal() and 1 <= int(least) <= int(most) <= MAX_IMAGES):
        raise ArgumentTypeError(f"expected a size such as 3 or a range such as 1-10, from 1 to {MAX_IMAGES}")
    return int(least), int(most)


def classify(args: Namespace) -> None:
    from heedful.model.bags.classifier import BagClassifier
    from heedful.model.bags.digits import prepare_bag

    digits = prepare_bag(args.images)
    (result,) = load_model(args.model, args, BagClassifier).classify_prepared([digits])
    if args.json:
        print(json.dumps(asdict(result)))
        return
    print(f"largest digit: {result.label} (probability {result.probabilities[result.label]:.3f})")
    for path, digit, weight in zip(args.images, digits, result.weights, strict=True):
        name = str(path) if str(path).isprintable() else ascii(str(path))
        print(f"{weight:.3f}  {name}{'' if digit.any() else '  (blank)'}")


def train(args: Namespace) -> None:
    from heedful.model.devices import pick_device
    from heedful.training import loop
    from heedful.training.bags.mnist import load_mnist
    from heedful.training.bags.recipe import PRESETS, BagRecipe
    from heedful.training.state import check_out

    options = [f"model.score={args.score}"] if args.score else []
    if args.size:
        options += [f"min_size={args.size[0]}", f"max_size={args.size[1]}"]
    preset, device = PRESETS[args.preset].override(options + args.set), pick_device(args.device)
    check_out(args.out)
    loop.train(BagRecipe(preset, load_mnist(args.data, "train"), device), args.out)


def evaluate(args: Namespace) -> None:
    import numpy as np

    from heedful.model.bags.classifier import BagClassifier
    from heedful.training.bags.evaluate import encode_as_served, measure
    from heedful.training.bags.mnist import load_mnist
    from heedful.training.bags.photos import photograph

    if args.bags < 1 or args.seed < 0:
        raise InputError(f"--bags must be at least 1 and --seed at least 0, and they are {args.bags} and {args.seed}")
    model = load_model(args.model, args, BagClassifier)
    images, labels = load_mnist(args.data, "t10k")
    rng = np.random.default_rng(args.seed)
    print(f"{'digits':8}{'bag size':10}{'accuracy':10}top weight on a largest digit")
    for kind in ["clean"] if args.no_photos else ["clean", "photos"]:
        sources = (image if kind == "clean" else photograph(image, rng) for image in images)
        features = encode_as_served(model, sources, len(images))
        for least, most in args.size or [(3, 3), (1, 10)]:
            figures = measure(model, features, labels, (least, most), args.bags, args.seed)
            size = str(most) if least == most else f"{least}-{most}"
            print(f"{kind:8}{size:10}{figures.accuracy:<10.2%}{figures.top_weight:.2%}", flush=True)
