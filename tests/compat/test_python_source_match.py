"""Real functions match their source on this version of Python, and edited ones do not."""

import ast
import inspect
import sysconfig
import types
import warnings
from pathlib import Path

import pytest
import torch
from _pytest.assertion.rewrite import rewrite_asserts

from tritongrad.compat.cpython import python_source_match
from tritongrad.frontend.syntax import conversion

STANDARD = Path(sysconfig.get_path("stdlib"))
TORCH = Path(torch.__file__).parent
TESTS = Path(__file__).parents[1]


def functions_in(code):
    """The code of each `def` and `lambda`, but not of comprehensions."""
    for inner in (x for x in code.co_consts if isinstance(x, types.CodeType)):
        is_function = inner.co_flags & inspect.CO_OPTIMIZED
        is_async = inner.co_flags & (inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR)
        is_written = inner.co_name.isidentifier() or inner.co_name == "<lambda>"
        if is_function and is_written and not is_async:
            yield inner
        else:
            yield from functions_in(inner)


def unconverted(path, by_pytest=False):
    """How many functions the file has, and those that capture would fail to rewrite.

    A nested function is taken from the rewritten function around it, as it is during capture.
    """
    tree = ast.parse(text := path.read_bytes())
    if by_pytest:
        rewrite_asserts(tree, text)
    with warnings.catch_warnings(action="ignore"):
        pending = list(functions_in(compile(tree, str(path), "exec", dont_inherit=True)))
    defined = {"<lambda>", *(x.name for x in ast.walk(tree) if isinstance(x, ast.FunctionDef))}
    defined.discard("__annotate__")  # what Python 3.14 calls its own, too
    count, failed = 0, []
    while pending:
        if (code := pending.pop()).co_name not in defined:  # it evaluates an annotation or a type
            continue
        count += 1
        closure = tuple(types.CellType() for _ in code.co_freevars)
        function = types.FunctionType(code, {}, closure=closure)
        if (rewritten := conversion.converted(function, None, calls_only=False)) is function:
            failed.append(f"{path.name}:{code.co_firstlineno} {code.co_qualname}")
        written = {(x.co_name, x.co_firstlineno) for x in functions_in(code)}
        pending += users_functions(rewritten.__code__, written)
    return count, failed


def users_functions(code, written):
    for inner in (x for x in code.co_consts if isinstance(x, types.CodeType)):
        if (inner.co_name, inner.co_firstlineno) in written and inner.co_name != "<lambda>":
            yield inner
        else:
            yield from users_functions(inner, written)


def check(paths, least, by_pytest=False):
    counts, failed = zip(*(unconverted(path, by_pytest) for path in paths), strict=True)
    assert [x for names in failed for x in names] == []
    assert sum(counts) >= least


def test_some_real_functions_match():
    check([STANDARD / "contextlib.py", TORCH / "nn/modules/container.py"], 100)


@pytest.mark.slow
def test_a_large_body_of_real_functions_matches():
    names = "argparse ast dataclasses enum functools inspect os statistics threading typing weakref"
    standard = [STANDARD / f"{name}.py" for name in names.split()]
    check([*standard, *TORCH.glob("nn/modules/*.py")], 1500)


@pytest.mark.slow
def test_functions_whose_asserts_pytest_has_rewritten_match():
    check([*TESTS.glob("compat/test_*.py"), *TESTS.glob("api/test_c*.py")], 100, by_pytest=True)


SOURCE = """
def f(xs, k):
    h = xs[0]
    for x in xs:
        if k < 2 and x is not None:
            h = module.tanh(h * 0.5 + x, 1)
        k -= 1
    h = h + 1
    try:
        pass
        h = h / k
    except ZeroDivisionError:
        pass
    return [y + h for y in xs if y in {1, 2}], lambda: k
"""
EDITS = [
    *[("0.5", "0.25"), ("x, 1", "x, 1.0"), ("x, 1", "x, True"), ("* 0.5 +", "* 0.5 -")],
    *[("<", "<="), (" and ", " or "), ("is not", "is"), ("tanh", "sinh"), ("h * 0.5", "k * 0.5")],
    *[("        k -=", "            k -="), ("y + h", "h + y"), ("{1, 2}", "{1, 3}")],
    *[("y in {", "y not in {"), ("lambda: k", "lambda: h"), ("h = xs[0]", "h = xs[:0]")],
    *[("(xs, k)", "(k, xs)"), ("(xs, k)", "(xs, *k)"), ("(xs, k)", "(xs, *, k)")],
    ("    h = h + 1\n    try:\n        pass", "    try:\n        h = h + 1\n        pass"),
]


def code_of(text):
    return next(functions_in(compile(text, "file.py", "exec")))


@pytest.mark.parametrize(("old", "new"), EDITS)
def test_an_edit_is_noticed(old, new):
    edited = SOURCE.replace(old, new)
    assert not python_source_match.is_same_code(code_of(edited), code_of(SOURCE), ast.parse(edited))


def test_what_the_file_imports_makes_no_difference():
    running = code_of("import module" + SOURCE)
    assert running.co_code != code_of(SOURCE).co_code
    assert python_source_match.is_same_code(code_of(SOURCE), running, ast.parse(SOURCE))


@pytest.mark.parametrize(
    "text",
    [
        "def forward(self, x): return super(type(self), self).forward(x)",
        "import m\ndef f(): return m.g(" + ", ".join(f"k{i}=1" for i in range(20)) + ")",
        "def f(n): return n and f(n - 1)",
        "@decorator\ndef f():\n    'Only a docstring.'",
    ],
    ids=["super outside a class", "many keywords", "recursion", "no statement"],
)
def test_code_that_depends_on_its_surroundings_matches(text, tmp_path):
    (path := tmp_path / "file.py").write_text(text)
    assert unconverted(path) == (1, [])
