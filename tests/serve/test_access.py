"""The API key, and pages of other origins, on every route that the schema lists."""

import pytest
from fastapi.testclient import TestClient
from libretranslatepy import LibreTranslateAPI

from heedful import InputError
from heedful.serve.access import Access
from heedful.serve.app import create_app
from tests.live import serving
from tests.scripted_translator import Scripted
from tests.tiny import tiny_lm

KEY = "sesame-42"
LIBRETRANSLATE = ("/translate", "/detect", "/languages")
GENERATE = {"inputs": "Snow", "parameters": {"max_new_tokens": 1}}


def app_with(**access):
    return create_app({"tiny": tiny_lm(), "shouting": Scripted()}, max_context=64, access=Access(**access))


def client_of(**access):
    return TestClient(app_with(**access), base_url="http://127.0.0.1:8000")


def guarded(client):
    paths = client.get("/openapi.json").json()["paths"]
    assert len(paths) > 15
    return [(method, path.format(model="tiny")) for path in paths.keys() - {"/health"} for method in paths[path]]


def test_every_route_wants_the_key_and_says_so_in_its_own_format():
    client = client_of(api_key=KEY)
    for method, path in guarded(client):
        for header in b"", b"Bearer", b"Bearer sesame", b"Bearer sesame-421", b"Basic sesame-42", b"Bearer \xff":
            answer = client.request(method, path, json={}, headers={"Authorization": header})
            error = answer.json()["error"]
            assert answer.status_code == (403 if path in LIBRETRANSLATE else 401), path
            assert "API key" in (error["message"] if path.startswith("/v1/") else error)
        assert client.request(method, path, json={}, headers={"Authorization": f"bearer {KEY}"}).status_code in (
            (200,) if method == "get" else (400, 422)
        )
    for path in "/health", "/ping", "/docs", "/", "/static/main.js":
        assert client.get(path).status_code == 200


def test_without_a_key_any_authorization_is_tolerated():
    assert client_of().post("/generate", json=GENERATE, headers={"Authorization": "Bearer"}).status_code == 200


def test_libretranslates_own_field_takes_the_key():
    fields = {"q": "Hello.", "source": "en", "target": "fr"}
    with serving(app_with(api_key=KEY)) as url:
        api = LibreTranslateAPI(url, api_key=KEY)
        assert api.translate(**fields) and api.languages() and api.detect("The gate is shut.")
    with client_of(api_key=KEY) as client:
        for key, status in (KEY, 200), ("wrong", 403), ([KEY], 403), ("é", 403):
            assert client.post("/translate", json=fields | {"api_key": key}).status_code == status
        assert client.get("/languages", params={"api_key": KEY}).status_code == 200
        assert client.post("/generate", params={"api_key": KEY}, json=GENERATE | {"api_key": KEY}).status_code == 401


@pytest.mark.parametrize("origin", ["https://other.example", "null", "http://127.0.0.1:8001", "http://localhost:8000"])
def test_a_page_of_another_origin_can_call_no_route_even_with_a_form(origin):
    client = client_of(origins=["https://friend.example"])
    for method, path in guarded(client):
        answer = client.request(method, path, data={"q": "Hello."}, headers={"Origin": origin})
        assert answer.status_code == 403 and "--allow-origin" in answer.text, path
        assert "access-control-allow-origin" not in answer.headers
    preflight = client.options("/generate", headers={"Origin": origin, "Access-Control-Request-Method": "POST"})
    assert "access-control-allow-origin" not in preflight.headers


@pytest.mark.parametrize("allowed", ["https://friend.example", "HTTPS://Friend.example:443/", "*"])
def test_an_allowed_origin_passes_the_preflight_and_can_read_errors(allowed):
    client, page = client_of(origins=[allowed], api_key=KEY), {"Origin": "https://friend.example"}
    asked = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization,content-type"}
    answers = [
        client.options("/generate", headers=page | asked),
        client.post("/generate", json=GENERATE, headers=page | {"Authorization": f"Bearer {KEY}"}),
        client.post("/generate", json=GENERATE, headers=page),
    ]
    assert [answer.status_code for answer in answers] == [200, 200, 401]
    assert all(answer.headers["access-control-allow-origin"] in ("*", page["Origin"]) for answer in answers)


@pytest.mark.parametrize(
    ("access", "host", "program", "page"),
    [
        *(({}, host, 200, 200) for host in ("localhost:9", "[::1]:9", "192.0.2.7", "app.localhost")),
        ({}, "rebound.example:8000", 403, 403),
        ({}, "short-name:8000", 200, 403),
        ({}, "localhost.example", 403, 403),
        ({"host": "0.0.0.0"}, "gpu.example:8000", 200, 403),
        ({"host": "0.0.0.0"}, "192.0.2.7:8000", 200, 200),
        ({"api_key": KEY}, "gpu.example:8000", 200, 200),
        ({"origins": ["https://gpu.example"]}, "gpu.example:8000", 200, 200),
    ],
)
def test_a_name_that_a_stranger_could_point_here_is_not_trusted(access, host, program, page):
    client, headers = client_of(**access), {"Host": host, "Authorization": f"Bearer {KEY}"}
    assert client.get("/info", headers=headers).status_code == program
    assert client.post("/generate", json=GENERATE, headers=headers | {"Origin": f"http://{host}"}).status_code == page
    assert client.get("/health", headers=headers).status_code == 200


@pytest.mark.parametrize(
    ("scheme", "site", "status"),
    [("https", "same-origin", 200), ("https", "cross-site", 403), ("http", "same-origin", 403)],
)
def test_the_viewer_works_behind_a_tls_proxy_that_rewrites_the_host(scheme, site, status):
    headers = {"Origin": f"{scheme}://llm.example", "Sec-Fetch-Site": site}
    assert client_of().post("/generate", json=GENERATE, headers=headers).status_code == status


@pytest.mark.parametrize(
    "access",
    [
        {"api_key": ""},
        {"api_key": "clé"},
        *({"origins": [o]} for o in ("null", "example.org", "https://a.example/page")),
    ],
)
def test_a_rule_that_could_never_match_is_refused(access):
    with pytest.raises(InputError, match=r"--api-key|--allow-origin"):
        Access(**access)
