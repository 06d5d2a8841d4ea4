"""Probes of CPython's frames, bytecode, events and standard library."""

import abc
import ast
import builtins
import collections
import contextlib
import dataclasses
import functools
import gc
import inspect
import linecache
import math
import os
import pathlib
import sys
import types
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest

from tritongrad.compat.cpython import (
    python_bytecode,
    python_events,
    python_features,
    python_frames,
    python_library,
    python_warnings,
)


def defined(text):
    exec(text, scope := {})
    return scope["f"]


# Frames


def test_a_frame_keeps_its_variables_after_it_returns():
    def function(a):
        b = a + 1  # noqa: F841
        return python_frames.frame_at(0), python_frames.frame_at(1)

    own, caller = function(1)
    assert caller is inspect.currentframe()
    assert type(found := python_frames.locals_of(own)) is dict and found == {"a": 1, "b": 2}
    module = eval("frame_at(0)", scope := {"frame_at": python_frames.frame_at})
    assert python_frames.locals_of(module) is scope


def test_each_call_on_a_line_has_its_own_site_however_often_it_runs():
    def site():
        return python_frames.call_site(python_frames.frame_at(1))

    ((first, second),) = {(site(), site()) for _ in range(200)}  # CPython specializes hot code
    assert first != second


# Bytecode


def test_what_code_stores_names_and_imports():
    code = defined(
        "def f(x):\n"
        " global a, b\n"
        " a = shared = x.attribute + c + getattr(x, 'text') + 'no name'\n"
        " def g():\n"
        "  global b\n"
        "  nonlocal x\n"
        "  import os.path\n"
        "  from ..up import member\n"
        "  del b, x\n"
        "  return shared"
    ).__code__
    assert python_bytecode.stored_by(code) == ({"shared", "x"}, {"a", "b"})
    names = python_bytecode.names_in(code)
    assert names >= {"a", "b", "c", "attribute", "text"} and names.isdisjoint({"x", "no name"})
    assert python_bytecode.imports_in(code, "p.q") == {"os", "os.path", "p", "p.up"}


def test_comparisons_with_a_class_are_found():
    f = defined("def f(x):\n if type(x) is torch.Tensor: pass\n return x.__class__ in (A,), x == B")
    comparisons = [(2, {"type", "torch", "Tensor"}), (3, {"__class__", "A"})]
    assert python_bytecode.type_tests(f.__code__) == (True, comparisons)
    assert python_bytecode.type_tests(defined("def f(x): x.type == A").__code__) == (False, [])


def test_a_frame_knows_whether_it_is_inside_a_try():
    def ask():
        return python_bytecode.may_catch(python_frames.frame_at(1))

    f = defined("def f(ask):\n try: inside = ask()\n except KeyError: pass\n return inside, ask()")
    assert f(ask) == (True, False)
    assert defined("def f(ask): return [ask() for _ in 'a']")(ask) == [False]
    assert python_bytecode.has_handlers(f.__code__)
    assert not python_bytecode.has_handlers(ask.__code__)


@pytest.mark.parametrize(
    ("statement", "operation"),
    [
        *[("raise x", "raise"), ("x.a", "lookup"), ("x.a()", "lookup"), ("x.a = 1", "lookup")],
        *[("missing", "lookup"), ("a, b = x", "lookup"), ("len(x)", "call"), ("x(*())", "call")],
        *[("x(a=1)", "call"), ("x + 1", "other"), ("x[0]", "other")],
    ],
)
def test_what_a_frame_was_doing_when_it_raised(statement, operation):
    with pytest.raises((TypeError, AttributeError, NameError)) as raised:
        defined(f"def f(x): {statement}")(None)
    assert python_bytecode.failed_operation(raised.tb.tb_next) == operation


# Events


def calls_heard():
    heard = []

    def listener(frame, event, argument):
        heard.append((event, argument if event == "c_call" else frame.f_code.co_name))

    with python_events.listening(listener):
        (lambda: math.sqrt(2))()
    return {("call", "<lambda>"), ("c_call", math.sqrt), ("return", "<lambda>")} <= set(heard)


def test_calls_are_heard_and_a_profiler_hears_them_too():
    theirs, before = [], sys.getprofile()
    sys.setprofile(profiler := lambda frame, event, argument: theirs.append(argument))
    try:
        assert calls_heard() and sys.getprofile() is profiler
        with python_events.listening(lambda *_: None):
            sys.setprofile(newer := lambda *_: None)
        assert sys.getprofile() is newer
    finally:
        sys.setprofile(before)
    assert math.sqrt in theirs


def test_a_finalizer_that_the_collector_runs_is_not_heard():
    class Garbage:
        def __del__(self):
            heard.append("it ran")

    heard = []
    with python_events.listening(lambda frame, *_: heard.append(frame.f_code.co_name)):
        garbage = Garbage()
        garbage.cycle = garbage
        del garbage
        gc.collect()
        (lambda: None)()
    assert "it ran" in heard and "<lambda>" in heard and "__del__" not in heard


def test_calls_are_heard_inside_a_trace_function_only_if_made_audible():
    found, before = [], sys.gettrace()

    def prompt(*_):
        sys.settrace(before)
        found.extend([calls_heard(), python_events.audible(calls_heard)])

    sys.settrace(prompt)
    (lambda: None)()
    assert found == [False, True]


# Warnings


def test_warnings_are_ignored_on_one_thread_and_are_not_repeated_afterwards():
    def warn(text, category=UserWarning):
        warnings.warn(text, category, stacklevel=1)

    with warnings.catch_warnings(record=True, action="default") as shown:
        warn("once")
        before = [*warnings.filters]
        with ThreadPoolExecutor(1) as pool, python_warnings.ignoring_warnings(UserWarning):
            warn("ignored")
            warn("another category", RuntimeWarning)
            pool.submit(warn, "another thread").result()
        warn("once")
        assert warnings.filters == before
    assert [str(x.message) for x in shown] == ["once", "another category", "another thread"]


# The standard library


def test_the_reference_count_sees_one_more_holder():
    owner = types.SimpleNamespace(member=[])
    alone = python_library.reference_count(owner.member)
    holder = owner.member
    held = python_library.reference_count(owner.member)
    del holder
    again = python_library.reference_count(owner.member)
    assert (held, again) == (alone + 1, alone)


def test_which_classes_can_change():
    classes = type("Own", (), {}), int, functools.partial, collections.OrderedDict
    assert [*map(python_library.can_change, classes)] == [True, False, False, False]


def test_registered_source_outlives_a_check_of_the_cache(tmp_path):
    python_library.register_source(file := str(tmp_path / "nowhere.py"), "a\nb\n")
    linecache.checkcache(file)
    assert linecache.getline(file, 2) == "b\n"


def test_the_insides_of_context_managers():
    @contextlib.contextmanager
    def manager():
        yield inspect.currentframe()

    quiet = contextlib.suppress(KeyError, OSError)
    assert python_library.suppressed_errors(quiet) == (KeyError, OSError)
    with contextlib.ExitStack() as stack:
        stack.enter_context(quiet)
        stack.callback(len, "")
        frame = stack.enter_context(generated := manager())
        assert python_library.entered_managers(stack) == [quiet, generated]
        assert python_library.suspended_frame(generated) is frame
    assert python_library.suspended_frame(quiet) is None


def test_generated_constructors_are_told_from_written_ones():
    plain, frozen = (dataclasses.make_dataclass("D", ["a"], frozen=x) for x in (False, True))
    assert python_library.is_dataclass_init(plain.__init__)
    assert not python_library.is_dataclass_init(defined("def f(self): pass"))
    assert [python_library.is_frozen_dataclass(cls(1)) for cls in (plain, frozen)] == [False, True]
    point = collections.namedtuple("Point", "x")
    assert python_library.is_namedtuple_new(point, point.__new__)
    assert not python_library.is_namedtuple_new(point, lambda cls: None)


def test_the_native_functions_that_work_on_a_paths_text():
    called = set()
    with python_events.listening(lambda _, event, x: event == "c_call" and called.add(x)):
        os.path.normpath("a/../b"), pathlib.PurePath("/a/b").parts
    from_posix = {x for x in called if x.__module__ == "posix"} - {os.fspath}
    assert from_posix and from_posix <= {*python_library.PATH_TEXT_FUNCTIONS}


def test_the_names_of_the_machinery(tmp_path, monkeypatch):
    (cache,) = (name for name in vars(abc.ABCMeta("A", (), {})) if not name.startswith("__"))
    assert cache.startswith(python_library.ABC_CACHE_PREFIX)
    (tmp_path / "probed.py").write_text("import traceback\nstack = [*traceback.walk_stack(None)]")
    monkeypatch.syspath_prepend(tmp_path)
    stack = [frame for frame, _ in __import__("probed").stack if frame.f_code.co_name != "<module>"]
    del sys.modules["probed"]
    between = stack[: stack.index(inspect.currentframe())]
    assert between
    assert all(x.f_globals["__name__"].startswith(python_library.IMPORT_MACHINERY) for x in between)


# Newer features. tests/frontend/python/test_newer_python.py compiles programs that use them.


def test_the_features_that_this_python_has():
    assert [x.__name__ for x in python_features.FROZEN_MAPPINGS] == [
        *{"frozendict"} & {*dir(builtins)}
    ]
    try:
        takes_keywords = eval("True", globals={})
    except TypeError:
        takes_keywords = False
    assert python_features.EVAL_TAKES_KEYWORDS is takes_keywords
    annotation = "Missing" if sys.version_info >= (3, 14) else "int"
    f = defined(f"def f(a: {annotation}, b=1): pass")
    assert [*python_features.signature(f).parameters] == ["a", "b"]


def test_a_lazy_import_is_resolved_once(monkeypatch):
    monkeypatch.delitem(sys.modules, "colorsys", raising=False)  # or there is nothing to put off
    is_lazy = sys.version_info >= (3, 15)
    exec(("lazy " if is_lazy else "") + "from colorsys import ONE_THIRD as x", scope := {})
    assert [python_features.resolve_lazy_import(scope, "x") for _ in "12"] == [is_lazy, False]
    assert scope["x"] == 1 / 3


def run(function_text, edit):
    """The result of a function, after `edit` has had the expression of its first statement."""
    tree = ast.parse(function_text)
    first = tree.body[0].body[0].body[0]
    first.value = edit(first.value) or first.value
    return defined(compile(ast.fix_missing_locations(tree), "", "exec"))(5)()


def test_a_comprehension_leaves_a_free_variable_alone():
    text = "def f(k):\n def g():\n  r = {}\n  return r, k\n return g"
    moved = text.format("{k: (lambda: k)() for k in (k, 2)}")
    assert run(moved, python_features.in_own_frame) == ({5: 5, 2: 2}, 5)
    renamed = text.format("[(last := k) + sum(k for _ in 'a') for k in (k, 2)]")
    assert run(renamed, python_features.rename_loop_variables) == ([10, 4], 5)


def test_unpacking_in_a_comprehension_becomes_a_loop():
    def star(node):  # an older Python could not parse it
        node.elt = ast.Starred(node.elt, ast.Load())
        python_features.expand_unpacking(node)

    text = "def f(k):\n def g():\n  r = [(k, i) for i in (1, 2)]\n  return r\n return g"
    assert run(text, star) == [5, 1, 5, 2]


def test_a_callee_learns_what_becomes_of_its_result():
    seen = []

    def callee():
        seen.append(python_bytecode.next_operation(sys._getframe(1)))

    def caller():
        callee()
        kept = callee()
        if kept is None:
            return callee()
        return kept

    for _ in range(100):  # until the interpreter has specialised the calls
        caller()
    assert [name.partition("_")[0] for name in seen] == ["POP", "STORE", "RETURN"] * 100
