"""`heedful serve`, `heedful generate` and `heedful bench serve`."""

import io
import re
import socket
import tarfile

import pytest

import heedful
from heedful.bench.server import running_server
from heedful.cli import main
from tests.tiny import TEXT, tiny_lm

BOOK = "\n".join(TEXT * 20)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs") / "rate=0.1"
    tiny_lm().save(folder)
    return str(folder)


def test_generate_prints_what_the_engine_writes_from_any_source(folder, tmp_path, monkeypatch, capsys):
    expected = heedful.Engine(tiny_lm()).generate("Snow\nis", max_new_tokens=300, do_sample=True, seed=3).text
    (tmp_path / "prompt.txt").write_bytes(b"\xef\xbb\xbfSnow\r\nis\r\n")
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"Snow\nis\n")))
    options = ["--model", folder, "--device=cpu", "-n300", "--temperature=1", "--seed=3"]
    for source in (["Snow\nis"], ["--file", str(tmp_path / "prompt.txt")], []):
        assert main(["generate", *source, *options]) == 0
        assert capsys.readouterr().out == expected + "\n"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["generate", ""], "the prompt is empty"),
        (["generate", "a", "--top-p=2"], "top_p"),
        (["generate", "a", "--max-context=9"], "limit of 9 tokens"),
        (["generate", __file__], "write --file"),
        (["serve", "--port=65536"], "--port"),
        (["serve", "--port=0", "--max-queue=-1"], "--max-queue"),
        (["serve", "--port=0", "--drain-seconds=nan"], "--drain-seconds"),
        (["serve", "--port=0", "--api-key="], "--api-key"),
        (["serve", "--port=0", "--allow-origin=example.org"], "--allow-origin"),
        (["serve", "--port=0", "--device=cuda:99"], "CUDA devices"),
        (["serve", "--port=0", "--cache-gib=nan"], "cache_gib"),
        (["serve", "--port=0", "--model=a="], "NAME=SOURCE"),
        (["serve", "--port=0", "--model=a=b", "--model=a=c"], "two models are named a"),
    ],
)
def test_a_mistake_gives_one_line(folder, capsys, words, message):
    assert main([*words, "--model", folder]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("model.safetensors", lambda content: content[:-9]),
        ("tokenizer.model", lambda content: content[:99]),
        ("config.json", lambda content: content[:-9]),
        ("config.json", lambda content: re.sub(rb'"layers": *3', b'"layers": 4', content)),
    ],
)
def test_a_damaged_checkpoint_gives_one_line(tmp_path, capsys, name, damage):
    tiny_lm().save(tmp_path)
    (tmp_path / name).write_bytes(damage((tmp_path / name).read_bytes()))
    assert main(["serve", "--port=0", f"--model={tmp_path}"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert str(tmp_path) in line and name in line


def test_a_busy_port_gives_one_line(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert main(["serve", f"--port={port}"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert f"port {port}: Address already in use" in line


def test_serve_passes_on_its_limits(folder):
    limits = ["--max-context=99", "--max-queue=5", "--no-evict", "--dtype=bfloat16", "--device=cpu"]
    with running_server([f"--model=mine={folder}", f"--model={folder}", *limits]) as client:
        info = client.get("/info").json()
        assert client.post("/generate", json={"inputs": "a"}).status_code == 200
    assert [(model["name"], model["evict"]) for model in info["models"]] == [("mine", False), (folder, False)]
    assert (info["max_total_tokens"], info["max_concurrent_requests"], info["dtype"]) == (99, 128 + 5, "bfloat16")


def test_the_benchmark_times_prompts_of_the_lengths_asked_for(folder, tmp_path, capsys):
    (tmp_path / "book.txt").write_text(BOOK)
    with tarfile.open(tmp_path / "books.tar.xz", "w:xz") as archive:
        archive.add(tmp_path / "book.txt", "book.txt")
    options = ["--text", str(tmp_path / "books.tar.xz"), f"--model=tiny={folder}", "--device=cpu", "--new-tokens=8"]
    assert main(["bench", "serve", *options, "--lengths", "32", "400", "90000"]) == 1
    printed = capsys.readouterr()
    short, long = (line.split() for line in printed.out.splitlines()[2:])
    assert (short[:2], long[:2]) == (["tiny", "32"], ["tiny", "400"]) and min(map(float, long[2:4])) > 0
    assert "of the 90000 wanted" in printed.err


def test_the_benchmark_times_many_clients_and_a_stream_beside_a_long_prompt(folder, tmp_path, capsys):
    (tmp_path / "book.txt").write_text(BOOK)
    options = ["--text", str(tmp_path / "book.txt"), f"--model=tiny={folder}", "--device=cpu", "--new-tokens=8"]
    assert main(["bench", "serve", *options, "--lengths=32", "--runs=1", "--clients=3", "--beside=400"]) == 0
    printed = capsys.readouterr().out
    assert re.search(r"3 clients, 32 prompt tokens and 32 new ones: [1-9]\d* tokens/s", printed)
    assert float(re.search(r"longest gap (\S+) ms", printed)[1]) > 0


def test_the_benchmark_reports_why_its_server_ended():
    with pytest.raises(heedful.InputError, match="the server failed: --max-queue"), running_server(["--max-queue=-1"]):
        pass
