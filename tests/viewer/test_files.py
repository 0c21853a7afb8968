"""The routes that serve the page. These need no browser."""

import re
from importlib.resources import files

import pytest
from fastapi.testclient import TestClient

from heedful.serve.app import create_app
from tests.tiny import tiny_lm


@pytest.fixture(scope="module")
def client():
    with TestClient(create_app({"tiny": tiny_lm()})) as client:
        yield client


def test_the_page_reaches_every_file_and_no_other(client):
    found, waiting = set(), ["index.html"]
    while waiting:
        found.add(name := waiting.pop())
        text = client.get(f"/static/{name}").raise_for_status().text
        waiting += set(re.findall(r'"(?:static|\.)/([\w.]+)"', text)) - found
    assert found == {file.name for file in (files("heedful.serve") / "static").iterdir()}


def test_the_page_comes_with_a_strict_policy(client):
    page = client.get("/")
    assert page.headers["content-type"] == "text/html; charset=utf-8"
    policy = page.headers["content-security-policy"]
    assert policy.startswith("default-src 'none'") and "require-trusted-types-for 'script'" in policy
    assert "unsafe" not in policy
    assert client.head("/").status_code == 200


def test_an_unchanged_file_is_not_sent_again(client):
    tag = client.get("/static/main.js").headers["etag"]
    assert client.get("/static/main.js", headers={"If-None-Match": tag}).status_code == 304
    assert client.get("/static/dom.js", headers={"If-None-Match": tag}).status_code == 200


@pytest.mark.parametrize("name", ["missing.js", "..%2Fapp.py", "%00"])
def test_other_names_are_not_found(client, name):
    assert client.get(f"/static/{name}").status_code == 404
