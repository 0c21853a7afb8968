"""`heedful serve` as a supervisor runs it: options from the environment, and stopping on a signal."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from heedful.cli import build_parser
from tests.live import wait_until
from tests.tiny import tiny_lm

VALUES = {  # by option, its variable's text and what that means
    "host": ("0.0.0.0", "0.0.0.0"),
    "port": ("81", 81),
    "model": ("a=b, c", ["a=b", "c"]),
    "dtype": ("float16", "float16"),
    "cache_gib": ("0.5", 0.5),
    "no_evict": ("TRUE", True),
    "no_reuse": ("0", False),
    "bos": ("1", 1),
    "api_key": ("a,b\n", "a,b"),
    "allow_origin": ("*", ["*"]),
    "replicas": ("2", 2),
    "max_queue": ("", 256),
}


def parse(*words):
    return build_parser().parse_args(words)


def test_options_come_from_the_environment_unless_the_command_line_has_them(monkeypatch, capsys):
    for name, (text, _) in VALUES.items():
        monkeypatch.setenv(f"HEEDFUL_{name.upper()}", text)
    assert {name: getattr(parse("serve"), name) for name in VALUES} == {n: value for n, (_, value) in VALUES.items()}
    args = parse("serve", "--model=x,y", "--model=z", "--port=82", "--no-reuse")
    assert (args.model, args.port, args.no_reuse) == (["x,y", "z"], 82, True)
    with pytest.raises(SystemExit):
        parse("serve", "--help")
    assert "a,b\n" not in capsys.readouterr().out.replace("HEEDFUL_MODEL=a,b.", "")


@pytest.mark.parametrize("name", ["HEEDFUL_PORT", "HEEDFUL_DTYPE", "HEEDFUL_NO_EVICT", "HEEDFUL_BOS"])
def test_a_bad_variable_is_named_and_troubles_no_other_command(monkeypatch, capsys, name):
    monkeypatch.setenv(name, "perhaps")
    assert parse("generate", "a").dtype is None
    with pytest.raises(SystemExit):
        parse("serve")
    assert f"{name} has the invalid value 'perhaps'" in capsys.readouterr().err


def test_the_address_that_kubernetes_gives_a_service_is_no_port(monkeypatch):
    monkeypatch.setenv("HEEDFUL_PORT", "tcp://192.0.2.1:80")
    assert parse("serve").port == 8000


def test_sigterm_lets_short_requests_end_and_ends_long_ones_with_an_error(tmp_path):
    tiny_lm(layers=1).save(tmp_path / "tiny")
    variables = {"MODEL": str(tmp_path / "tiny"), "PORT": "0", "DRAIN_SECONDS": "3", "API_KEY": "k", "DEVICE": "cpu"}
    environment = os.environ | {f"HEEDFUL_{name}": value for name, value in variables.items()}
    command = [sys.executable, "-m", "heedful", "serve"]
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = server.stdout.readline().split()[-1]
            client = httpx.Client(base_url=url, headers={"Authorization": "Bearer k"}, timeout=60)

            def complete(tokens, **options):
                return client.post(
                    "/v1/completions", json={"prompt": "a", "max_tokens": tokens, "ignore_eos": True} | options
                )

            with client, ThreadPoolExecutor() as pool:
                assert httpx.get(f"{url}/info", timeout=60).status_code == 401
                whole, streamed = (pool.submit(complete, 130_000, stream=stream) for stream in (False, True))
                wait_until(lambda: 'running{model_name="' + variables["MODEL"] + '"} 2' in client.get("/metrics").text)
                body = {"inputs": "a", "parameters": {"max_new_tokens": 60, "ignore_eos": True}}
                with client.stream("POST", "/generate_stream", json=body) as short:
                    server.terminate()
                    last = json.loads(short.read().split(b"data: ")[-1])
                assert last["index"] == 60 and last["generated_text"]
                assert whole.result().status_code == 503 and "shutting down" in whole.result().text
                assert streamed.result().text.endswith(f"data: {whole.result().text}\n\n")
            assert server.wait(20) == 0
        finally:
            server.kill()
