import numpy as np
import pytest
from fastapi import FastAPI, Response
from fastapi.responses import HTMLResponse, RedirectResponse
from fastapi.staticfiles import StaticFiles

from heedful import InputError
from heedful.training.bags import mnist
from heedful.training.download import download
from tests.drawing import write_mnist
from tests.live import serving


@pytest.fixture(scope="module")
def mirror(tmp_path_factory):
    """A loopback server's address, and the folder that it serves under /files."""
    folder, app = tmp_path_factory.mktemp("mirror"), FastAPI()
    app.mount("/files", StaticFiles(directory=folder))
    app.get("/moved")(lambda: RedirectResponse("/files/pairs.bin"))
    app.get("/login")(lambda: HTMLResponse("<p>Sign in to this network</p>"))
    app.get("/cut")(lambda: Response(b"half", headers={"Content-Length": "8"}))
    with serving(app) as url:
        yield url, folder


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.delenv("HEEDFUL_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    return tmp_path / "heedful"


def test_a_file_is_fetched_once(mirror, cache):
    url, folder = mirror
    for content in (b"first", b"second"):
        (folder / "pairs.bin").write_bytes(content)
        assert download(f"{url}/moved", "set/pairs.bin") == cache / "set/pairs.bin"
        assert (cache / "set/pairs.bin").read_bytes() == b"first"


@pytest.mark.parametrize(("route", "cause"), [("missing", "404"), ("login", "web page"), ("cut", "")])
def test_a_failed_download_is_explained_and_leaves_nothing(mirror, cache, route, cause):
    with pytest.raises(InputError, match=f"could not download .*/{route}: .*{cause}.*pairs.bin"):
        download(f"{mirror[0]}/{route}", "pairs.bin")
    assert not list(cache.rglob("*"))


def test_mnist_downloads_only_the_split_that_is_asked_for(mirror, cache, monkeypatch):
    url, folder = mirror
    images, _ = write_mnist(folder)
    monkeypatch.setattr(mnist, "URL", f"{url}/files/")
    np.testing.assert_array_equal(mnist.load_mnist(None, "t10k").images, images)
    assert [path.name[:4] for path in (cache / "mnist").iterdir()] == ["t10k", "t10k"]
