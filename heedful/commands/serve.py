"""`heedful serve`."""

from argparse import Namespace

from heedful.options import Groups, add_device, load_model


def register(groups: Groups) -> None:
    parser = groups.add("serve", run, "serve models over HTTP")
    parser.add_argument("--host", default="127.0.0.1", help="default: %(default)s")
    parser.add_argument("--port", type=int, default=8000, help="default: %(default)s")
    parser.add_argument(
        "--model",
        action="append",
        metavar="[NAME=]SOURCE",
        help="a shipped name, a folder or a hub id; may repeat, and the first is the default (default: all shipped)",
    )
    add_device(parser)


def run(args: Namespace) -> None:
    import uvicorn

    from heedful.loading import shipped
    from heedful.model.base import Model
    from heedful.serve.app import create_app

    models = {}
    for spec in args.model or shipped():
        name, _, source = spec.partition("=")
        models[name] = load_model(source or name, args, Model)
    uvicorn.run(create_app(models), host=args.host, port=args.port)
