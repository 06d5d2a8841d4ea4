"""Capture tells its own frames apart by their modules' names, which a rename could leave behind."""

import ast
import importlib.util
import re
from pathlib import Path

import tritongrad

PACKAGE = Path(tritongrad.__file__).parent
SOURCES = [
    path
    for folder in (PACKAGE, PACKAGE / "ir", PACKAGE / "passes")
    for path in folder.rglob("*.py")
]


def test_every_module_that_a_string_names_exists():
    strings = {
        node.value
        for path in SOURCES
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
    }
    names = {x.rstrip(".") for x in strings if re.fullmatch(r"tritongrad(\.\w+)+\.?", x)}
    assert "tritongrad.control_flow" in names
    assert [name for name in sorted(names) if not importlib.util.find_spec(name)] == []
