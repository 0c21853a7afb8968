"""Imports point down: heedful/ → serve/ → training/ → model/ → kernels/."""

import ast
from pathlib import Path

import pytest

LAYERS = ["kernels", "model", "training", "serve"]  # the lowest first


def imported(path):
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from (prefix + alias.name for alias in node.names)


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_imports_only_itself_and_those_below(layer):
    allowed = {*LAYERS[: LAYERS.index(layer) + 1], "__version__"}
    paths = (Path(__file__).parents[1] / layer).rglob("*.py")
    ours = [(path.name, name) for path in paths for name in imported(path) if name.split(".")[0] == "heedful"]
    assert ours
    assert [(file, name) for file, name in ours if not allowed & {*name.split(".")[1:2]}] == []
