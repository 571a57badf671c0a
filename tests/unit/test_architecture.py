"""The rules that docs/architecture.md and docs/development.md state about the source."""

import ast
import re
from pathlib import Path

from beam_epca.cli.commands import create_parsers

ROOT = Path(__file__).parents[2]
PACKAGE = ROOT / "beam_epca"
BEAM_LAYER_COUNT = 4


def read_layer_indices():
    """Return the row of the documented package table for each top-level module or package."""
    text = (ROOT / "docs" / "architecture.md").read_text("utf-8")
    table = text.split("## Packages")[1].split("## ")[0]
    rows = re.findall(r"(?m)^\| (`.*?) \|", table)
    return {name: index for index, row in enumerate(rows) for name in re.findall(r"`(\w+)/?`", row)}


def parse_sources(directory):
    """Return the syntax tree of each Python file, by its path relative to `directory`."""
    paths = sorted(directory.rglob("*.py"))
    assert len(paths) > 50
    return {path.relative_to(directory): ast.parse(path.read_text("utf-8")) for path in paths}


def list_imports(tree):
    """Return the dotted names that `tree` imports."""
    names = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            names += [f"{node.module}.{alias.name}" for alias in node.names]
    return names


def list_string_literals(tree):
    """Return the string literals of `tree`, except for docstrings."""
    docstrings = {id(node.value) for node in ast.walk(tree) if isinstance(node, ast.Expr)}
    constants = (node for node in ast.walk(tree) if isinstance(node, ast.Constant))
    return [
        node.value
        for node in constants
        if isinstance(node.value, str) and id(node) not in docstrings
    ]


def test_imports_follow_documented_layers():
    layer_indices = read_layer_indices()
    first_beam_index = max(layer_indices.values()) + 1 - BEAM_LAYER_COUNT
    violations = []
    seen_names = set()
    for path, tree in parse_sources(PACKAGE).items():
        name = path.parts[0].removesuffix(".py")
        if name in ("__init__", "__main__"):
            continue
        seen_names.add(name)
        for imported in list_imports(tree):
            package, _, remainder = imported.partition(".")
            imported_index = -1
            if package == "apache_beam":
                imported_index = first_beam_index
            elif package == "beam_epca" and remainder != "__version__":
                imported_index = layer_indices[remainder.partition(".")[0]]
            if imported_index > layer_indices[name]:
                violations.append(f"{path} imports {imported}")
    assert violations == []
    assert seen_names == set(layer_indices)


def test_messages_outside_cli_contain_no_literal_flag():
    _, command_parsers = create_parsers()
    flags = set().union(*(parser.flags for parser in command_parsers.values()))
    violations = []
    for path, tree in parse_sources(PACKAGE).items():
        if path.parts[0] not in ("cli", "errors.py"):
            text = " ".join(list_string_literals(tree))
            violations += [f"{path}: {flag}" for flag in flags & {*re.findall(r"--[\w-]+", text)}]
    assert violations == []


def test_test_modules_do_not_import_each_other():
    violations = [
        f"{path} imports {imported}"
        for path, tree in parse_sources(ROOT / "tests").items()
        for imported in list_imports(tree)
        if imported.startswith("tests.") and not imported.startswith("tests.support.")
    ]
    assert violations == []
