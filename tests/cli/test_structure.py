"""The source keeps the shape that CONTRIBUTING.md and docs/architecture.md describe."""

import ast
from collections import Counter
from graphlib import TopologicalSorter

import pytest

from benchbench._benchmarks.registry import COMPUTED, DATA_SETS
from tests.support.paths import REPOSITORY
from tools.generate import generated_files

MODULES = {
    ".".join(path.relative_to(REPOSITORY).with_suffix("").parts).removesuffix(".__init__"): ast.parse(
        path.read_text(encoding="utf-8")
    )
    for path in (REPOSITORY / "benchbench").rglob("*.py")
}


def test_no_modules_import_each_other_in_a_circle():
    imports = {
        name: {
            f"{node.module}.{item.name}" if f"{node.module}.{item.name}" in MODULES else node.module
            for node in ast.walk(tree)
            if isinstance(node, ast.ImportFrom)
            for item in node.names
        }
        for name, tree in MODULES.items()
    }
    assert set(TopologicalSorter(imports).static_order()) >= MODULES.keys()


def test_no_code_compares_anything_with_a_benchmarks_name():
    found = [
        f"{name}, line {node.lineno}"
        for name, tree in MODULES.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.Compare)
        for side in (node.left, *node.comparators)
        for item in getattr(side, "elts", [side])
        if isinstance(item, ast.Constant)
        and item.value in (*DATA_SETS, *COMPUTED)
        # AutoAttack's versions are "standard" and "custom" too.
        and "attack.version" not in ast.unparse(node)
    ]
    assert found == []


def test_every_module_class_and_public_function_has_a_docstring():
    found = [
        f"{name} {getattr(node, 'name', '')}"
        for name, tree in MODULES.items()
        for node in (tree, *tree.body)
        if isinstance(node, ast.Module | ast.ClassDef)
        or (isinstance(node, ast.FunctionDef) and node.name[0] != "_")
        if not ast.get_docstring(node)
    ]
    assert found == []


def test_no_class_name_is_defined_twice():
    nodes = (node for tree in MODULES.values() for node in ast.walk(tree))
    names = Counter(node.name for node in nodes if isinstance(node, ast.ClassDef))
    # Each computed benchmark nests a class of this public name.
    assert [name for name, count in names.items() if count > 1] == ["Settings"]


def test_generated_files_are_current():
    pytest.importorskip("ruff")
    for path, text in generated_files().items():
        assert (REPOSITORY / path).read_text(encoding="utf-8") == text, "Run python -m tools.generate."
