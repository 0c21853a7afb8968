"""`heedful serve` in a process of its own, on loopback."""

import contextlib
import os
import subprocess
import sys
import tempfile
import threading
from argparse import Namespace
from collections.abc import Iterator, Sequence

import httpx

from heedful.model.errors import InputError


def model_options(args: Namespace) -> list[str]:
    return [f"--model={model}" for model in args.model or ("selective", "dilution")]


def device_options(args: Namespace) -> list[str]:
    return [f"--{name}={value}" for name in ("device", "dtype") if (value := getattr(args, name))]


@contextlib.contextmanager
def running_server(options: Sequence[str]) -> Iterator[httpx.Client]:
    """Yields a client once /health is green. If the server ends early, its log is the error."""
    command = [sys.executable, "-P", "-m", "heedful", "serve", "--port=0", *options]
    env = {name: value for name, value in os.environ.items() if not name.startswith("HEEDFUL_")}  # no stray options
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, env=env) as server,
    ):
        assert server.stdout
        drain = threading.Thread(target=server.stdout.read)  # the access log, which would fill the pipe
        try:
            url = next((line.split()[-1].decode() for line in server.stdout if line.startswith(b"Serving ")), "")
            drain.start()  # without a url the server has ended, and the first request fails
            with httpx.Client(base_url=url, timeout=None, trust_env=False) as client:
                client.get("/health").raise_for_status()
                yield client
        except httpx.HTTPError as error:
            log.seek(0)
            cause = log.read().decode(errors="replace").strip().removeprefix("heedful: ")
            raise InputError(f"the server failed: {cause or error}") from None
        finally:
            server.terminate()
            if drain.ident:
                drain.join()
