"""The files in docker/ agree with the program."""

import json
import re
import shutil
import subprocess
import tomllib
from pathlib import Path

import pytest
import yaml
from fastapi.testclient import TestClient
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from prometheus_client.parser import text_string_to_metric_families

from heedful.cli import build_parser
from heedful.serve.app import create_app
from tests.tiny import tiny_lm

DOCKER = Path(__file__).parents[1] / "docker"
DOCKERFILE = (DOCKER / "Dockerfile").read_text()
SERVICES = yaml.safe_load((DOCKER / "compose.yaml").read_text())["services"]
PANELS = json.loads((DOCKER / "grafana/dashboards/heedful.json").read_text())["panels"]
QUERIES = [target for panel in PANELS for target in panel["targets"]]


@pytest.fixture(scope="module")
def series():
    """The labels of each name on /metrics."""
    with TestClient(create_app({"lm": tiny_lm()}, max_context=64, cache_gib=0.01), "http://localhost") as client:
        client.post("/generate", json={"inputs": "Owls", "parameters": {"max_new_tokens": 2}}).raise_for_status()
        families = text_string_to_metric_families(client.get("/metrics").text)
        return {sample.name: set(sample.labels) for family in families for sample in family.samples}


@pytest.mark.parametrize("query", QUERIES, ids=lambda query: query["expr"])
def test_the_dashboard_asks_for_metrics_and_labels_that_exist(series, query):
    names = re.findall(r"\(([a-z][\w:]+)[\[{)]", re.sub(r"by \(.*?\)", "", query["expr"]))
    grouped = {label for labels in re.findall(r"by \((.*?)\)", query["expr"]) for label in labels.split(", ")}
    assert names
    for name in names:
        if name.startswith("process_") and not Path("/proc").is_dir():
            pytest.skip("only Linux has these")
        assert grouped <= series[name]
    assert set(re.findall(r"{{(\w+)}}", query["legendFormat"])) <= grouped


@pytest.mark.skipif(not shutil.which("promtool"), reason="needs promtool")
def test_prometheus_reads_its_settings_and_the_queries(tmp_path):
    rules = [{"record": f"q{n}", "expr": q["expr"].replace("$__rate_interval", "1m")} for n, q in enumerate(QUERIES)]
    (tmp_path / "rules.yaml").write_text(yaml.dump({"groups": [{"name": "dashboard", "rules": rules}]}))
    subprocess.run(["promtool", "check", "rules", tmp_path / "rules.yaml"], check=True)
    subprocess.run(["promtool", "check", "config", "--syntax-only", DOCKER / "prometheus.yaml"], check=True)


def test_the_image_pins_every_dependency_at_a_version_that_is_allowed():
    project = tomllib.loads((DOCKER.parent / "pyproject.toml").read_text())["project"]
    pins = re.findall(r"([\w-]+)==(\S+)", (DOCKER / "constraints.txt").read_text() + DOCKERFILE)
    for needed in map(Requirement, project["dependencies"] + project["optional-dependencies"]["replicas"]):
        versions = [version for name, version in pins if name == canonicalize_name(needed.name)]
        assert versions, f"{needed} is not pinned: run docker/pin"
        assert all(version in needed.specifier for version in versions), f"{needed} has changed: run docker/pin"


def test_serve_reads_the_variables_that_the_image_and_compose_set(monkeypatch):
    given = dict(re.findall(r"(HEEDFUL_\w+)=(\S+)", DOCKERFILE)) | SERVICES["heedful"]["environment"]
    assert given["HEEDFUL_API_KEY"].startswith("${HEEDFUL_API_KEY:?")  # compose refuses to start without it
    given |= {"HEEDFUL_API_KEY": "secret", "HEEDFUL_DEVICE": "cpu"}
    for name, value in given.items():
        monkeypatch.setenv(name, str(value))
    args = build_parser().parse_args(["serve"])
    for name, value in given.items():
        if name.startswith("HEEDFUL_"):
            read = getattr(args, name.removeprefix("HEEDFUL_").lower())
            assert read == type(read)(value)
    assert args.drain_seconds + 10 < int(SERVICES["heedful"]["stop_grace_period"].removesuffix("s"))
