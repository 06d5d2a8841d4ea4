"""A script for `make lint`: lists each use of another package's private API outside compat/.

Ruff bans the hooks that have a public name, such as `sys.settrace` (see pyproject.toml). Its rule
for underscores cannot tell our own attributes from torch's, and it does not look into strings.

ATen's operators are exempt, as in `aten._safe_softmax`. They are the language that capture
translates, and test_torch_operators.py checks that each one that we name exists.
"""

import ast
import re
import sys
from collections import defaultdict
from pathlib import Path

ROOT = Path(__file__).parents[2]

_NAMEDTUPLE_API = {"_replace", "_asdict", "_fields", "_field_defaults", "_make"}
_VARY_WITH_PYTHON = {"f_locals", "f_lasti", "f_trace", "tb_lasti", "co_code", "co_exceptiontable"}
_TAKE_A_NAME = {"getattr", "hasattr", "setattr", "delattr", "getattr_static", "attrgetter", "get"}


def _is_private(name):
    return bool(re.fullmatch(r"_+[A-Za-z]\w*", name)) and not name.endswith("__")


def _last_name(node):
    return getattr(node, "id", None) or getattr(node, "attr", None)


def own_attributes(tree):
    """The attributes that a module gives to its own classes and their instances."""
    names = set()
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(ast.Name("self" | "cls"), name, ast.Store()):
                names.add(name)
            case ast.ClassDef(body=body):
                for member in body:
                    targets = getattr(member, "targets", [getattr(member, "target", member)])
                    parts = (x for target in targets for x in getattr(target, "elts", [target]))
                    names.update(getattr(x, "name", None) or _last_name(x) for x in parts)
    return names


def _fault(node, own):
    """What is wrong with `node`, or None."""

    def is_foreign(name):
        return _is_private(name) and name not in own and not name.startswith("_tritongrad")

    named = []
    match node:
        case ast.Import(aliases) | ast.ImportFrom(names=aliases):
            paths = (f"{getattr(node, 'module', '')}.{x.name}".strip(".") for x in aliases)
            for path in (x for x in paths if not x.startswith("tritongrad.")):
                if any(map(_is_private, path.split("."))):
                    return f"imports {path}"
        case ast.Attribute(owner, name):
            if name in _VARY_WITH_PYTHON:
                return f"`{name}` differs between versions of Python"
            if _last_name(owner) in ("node", "env") and name in ("expr", "hint", "replacements"):
                return "looks inside a symbolic number or its environment"
            if _last_name(owner) != "aten" and name not in _NAMEDTUPLE_API and is_foreign(name):
                return f"uses the private attribute `{name}`"
            if name in ("startswith", "endswith") and _is_error_text(owner):
                return "matches the text of an error"
        case ast.Constant(str(text)) if re.fullmatch(r"(torch|triton)(\.\w+)*\._[\w.]*", text):
            return None if text.startswith("torch.ops.") else f"names {text}"
        case ast.Compare(ast.Constant(str()), [ast.In() | ast.NotIn()], [x]) if _is_error_text(x):
            return "matches the text of an error"
        case ast.Compare(left, _, others):
            named = [left, *others]
        case ast.Call(function, args) if _last_name(function) in _TAKE_A_NAME:
            named = args
        case ast.Subscript(slice=key):
            named = [key]
    for name in (x.value for x in named if isinstance(x, ast.Constant)):
        if isinstance(name, str) and name not in _NAMEDTUPLE_API and is_foreign(name):
            return f"names the private attribute `{name}`"
    return None


def _is_error_text(node):
    match node:
        case ast.Call(ast.Name("str" | "repr"), [ast.Name(name)]):
            return bool(re.search("err|exc|raised", name))
    return False


def faults(sources):
    """`sources` maps paths to text. Files share private attributes only inside a layer's folder."""
    trees = {path: ast.parse(text) for path, text in sources.items()}
    own = defaultdict(set)
    for path, tree in trees.items():
        own[_layer(path)] |= own_attributes(tree)
    return [
        f"{path}:{node.lineno}: {fault}. Move this to tritongrad/compat/."
        for path, tree in trees.items()
        if _layer(path) != "compat"
        for node in ast.walk(tree)
        if (fault := _fault(node, own[_layer(path)]))
    ]


def _layer(path):
    return path.removeprefix("tritongrad/").partition("/")[0]


if __name__ == "__main__":
    paths = [x for folder in ("ir", "passes", "tritongrad") for x in (ROOT / folder).rglob("*.py")]
    real = sorted({path.resolve().relative_to(ROOT.resolve()) for path in paths})
    sys.exit("\n".join(faults({x.as_posix(): (ROOT / x).read_text() for x in real})) or 0)
