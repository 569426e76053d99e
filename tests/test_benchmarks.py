"""The benchmarks are too slow to run here, but a renamed function must not break them unnoticed."""

import ast
from pathlib import Path

import pytest

SCRIPTS = sorted((Path(__file__).parent.parent / "benchmarks").glob("[a-z]*.py"))


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda path: path.stem)
def test_all_that_a_benchmark_imports_exists(script):
    nodes = ast.walk(ast.parse(script.read_bytes()))
    imports = [node for node in nodes if isinstance(node, ast.Import | ast.ImportFrom)]
    assert imports
    exec(compile(ast.Module(imports, []), script, "exec"), {})
