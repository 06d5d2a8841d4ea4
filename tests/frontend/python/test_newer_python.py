"""The syntax, builtins and scoping rules that Python has gained or changed since 3.11.

Each program is text, since older versions could not import this file otherwise. It defines `f(xs)`,
and may define `change()`, which changes something that `f` reads.
"""

import importlib.util
import sys
import textwrap

import pytest
import torch

import tritongrad
from support.targets import Target, rand

PROGRAMS = {}


def program(name, since, text):
    marks = pytest.mark.skipif(sys.version_info < (3, since), reason=f"needs Python 3.{since}")
    PROGRAMS[name] = pytest.param(textwrap.dedent(text), id=name, marks=marks)


# From 3.12 on, a comprehension has no frame of its own.
program(
    "comprehension_hides_a_global",
    11,
    """
    k = 2.0
    def f(xs):
        gains, names = [k * 0.5 for k in (1, 2)], {k: 0 for k in "ab"}
        h = xs[0]
        for x in xs:
            h = torch.tanh(h * k + x * gains[0])
        return h * len(names)
    def change():
        global k
        k = 3.0
    """,
)
program(
    "comprehension_hides_a_closures_variable",
    11,
    """
    def make(k):
        def f(xs):
            gains, h = {k: k / 4 for k in (1, 2)}, xs[0]
            for x in xs:
                h = torch.tanh(h * k + x * gains[1])
            return h
        return f
    f = make(0.5)
    """,
)
program(
    "comprehension_hides_a_local",
    11,
    """
    def f(xs):
        k, h = 0.5, xs[0]
        for x in xs:
            signs, getters = {k: k > 1 and 1 for k in (1, 2)}, [lambda: k for k in (1, 2)]
            h = torch.tanh(h * k + x * signs[2] / getters[0]())
        return h * k
    """,
)
program(
    "comprehension_hides_a_builtin",
    11,
    """
    def f(xs):
        h = xs[0]
        for x in xs:
            h = torch.tanh(h + sum([len * x for len in (1, 2)])) / len(x)
        return h
    """,
)
program(
    "comprehension_assigns_outside",
    11,
    """
    def f(xs):
        k, h, last = 0.75, xs[0], xs[0]
        for x in xs:
            h = sum([(last := last * (k > 0 and k) + x).sin() for k in (0.5, 0.25)]) * k
        return h + last
    """,
)
program(
    "locals_is_what_this_version_makes_it",
    11,
    """
    def settings(a):
        first = locals()
        second = vars()
        second["b"] = 2
        exec("c = 3")
        found = first is second, "b" in locals(), "c" in vars(), type(second) is dict
        return sum(2**i * x for i, x in enumerate(found))
    def f(xs):
        h = xs[0]
        for x in xs:
            h = torch.tanh(h + x)
        return h * settings(1)
    """,
)
program(
    "annotations_read_for_the_first_time",
    11,
    """
    class Config:
        gain: float = 0.5
    def cell(h: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
        return torch.tanh(h * Config.gain + x)
    def f(xs):
        count = len(Config.__annotations__)
        h: torch.Tensor = xs[0]
        for x in xs:
            def scaled(y: type(x), by: float = 0.5) -> type(h):
                return y * by
            h = cell(h, scaled(x))
        return h * count * len(cell.__annotations__)
    def change():
        Config.gain = 0.25
    """,
)
program(
    "sum_of_floats_rounds_as_this_version_does",
    11,
    """
    def f(xs):
        tenths, mixed = sum(0.1 for _ in range(10)), sum((x for x in (1e16, 1, 1.0, -1e16)), 0.5)
        h = sum(x for x in (1e16, 1.0, -1e16, xs[0], 0.5))
        for x in xs:
            h = torch.tanh(h + x) + sum(0.5 for y in (x, h) if y.sum() > 0)
        return h * (1 + int(tenths)) + mixed + sum(0.25 for _ in xs)
    """,
)
program(
    "paths_are_only_text",
    11,
    """
    import os.path, pathlib
    def f(xs):
        h = xs[0]
        for x in xs:
            h = torch.tanh(h + x)
        return h * len(os.path.normpath("a/../b") + pathlib.PurePath("/a/b.c").suffix)
    """,
)
program(
    "math_on_integers",
    11,
    """
    import math
    def f(xs):
        h = xs[0]
        for x in xs:
            h = torch.tanh(h + x) / math.gcd(4, 6) / math.isqrt(9) * math.comb(3, 1)
        return h
    """,
)
program(
    "generic_functions_and_classes",
    12,
    """
    class Cell[T](torch.nn.Module):
        gain = 0.5
        def forward[U: float](self, xs: T) -> U:
            h = xs[0]
            for x in xs:
                h = torch.tanh(h * self.gain + x) * len(T.__name__ + U.__name__)
            return h
    class Twice[T](Cell[T]):
        def forward[*Ts](self, xs):
            return super().forward(xs) * 2
    cell = Twice()
    def f[T](xs: T) -> T:
        type Pair[K] = tuple[K, K]
        h = cell(xs)
        for x in xs:
            type Row = list[T]
            def same[V](y: V) -> V:
                return y
            h = torch.tanh(same(h) + x)
        return h * len(Pair.__name__)
    def change():
        Cell.gain = 0.25
    """,
)
program(
    "type_alias_is_evaluated_late",
    12,
    """
    SIZES = [1]
    def f(xs):
        type Count = len(SIZES) + later
        later, h = 2, xs[0]
        for x in xs:
            h = torch.tanh(h + x)
        return h * Count.__value__
    def change():
        SIZES.append(1)
    """,
)
program(
    "nested_f_strings",
    12,
    """
    GAINS = {"a1": 0.5}
    def f(xs):
        h = xs[0]
        for x in xs:
            h = torch.tanh(h * GAINS[f"{"a"}{f"{1:{"d"}}"}"] + x)
        return h
    def change():
        GAINS["a1"] = 0.25
    """,
)
program(
    "batched_and_sumprod",
    12,
    """
    import itertools, math
    GAINS = [0.1, 0.2, 0.3, 0.4]
    def f(xs):
        h, ys = xs[0], []
        for x in xs:
            for a, b in itertools.batched(GAINS, 2):
                h = torch.tanh(h * a + x * b)
            ys.append(h)
        return torch.stack(ys) * math.sumprod(GAINS, GAINS)
    def change():
        GAINS[1] = 0.7
    """,
)
program(
    "copy_replace",
    13,
    """
    import copy, dataclasses
    @dataclasses.dataclass(frozen=True)
    class State:
        h: torch.Tensor
        gain: float
    def f(xs):
        state = State(xs[0], 0.5)
        for x in xs:
            state = copy.replace(state, h=torch.tanh(state.h * state.gain + x))
        return state.h
    """,
)
program(
    "eval_with_keywords",
    13,
    """
    SCOPE = {"gain": 0.5}
    def gain():
        return eval("gain", globals={}, locals=SCOPE) * eval("a", locals={"a": 2})
    def f(xs):
        h = xs[0]
        for x in xs:
            h = torch.tanh(h + x)
        return h * gain()
    def change():
        SCOPE["gain"] = 0.25
    """,
)
program(
    "annotations_that_name_nothing",
    14,
    """
    import functools
    def traced(fn):
        @functools.wraps(fn)
        def wrapper(*args: Missing):
            return fn(*args)
        return wrapper
    def f(xs: Missing):
        h = xs[0]
        for x in xs:
            @traced
            def cell(h: Missing, y: later) -> Missing:
                return torch.tanh(h + y)
            h = cell(h, x)
        later = 1
        return h * later
    """,
)
program(
    "template_strings",
    14,
    """
    CONFIG = {"gain": 0.5}
    def f(xs):
        h = xs[0]
        for x in xs:
            parts = t"{h * CONFIG["gain"]!r:>{4}} and {x}".values
            h = torch.tanh(parts[0] + parts[1])
        return h
    def change():
        CONFIG["gain"] = 0.25
    """,
)
program(
    "partial_with_a_placeholder",
    14,
    """
    import functools
    def run(xs, gain):
        h = xs[0]
        for x in xs:
            h = torch.tanh(h * gain + x)
        return h
    class Model:
        gain = 0.25
        method = functools.partial(lambda k, self, xs: run(xs, self.gain) * k, 2)
    half, less = (functools.partial(g, functools.Placeholder, 0.5) for g in (run, torch.sub))
    model = Model()
    def f(xs):
        return less(half(xs)) + model.method(xs)
    def change():
        model.gain = 0.75
    """,
)
program(
    "strict_map",
    14,
    """
    GAINS = [1.0, 2.0]
    def f(xs):
        h = xs[0]
        for x in xs:
            h = torch.tanh(sum(map(lambda a, b: a * b, (h, x), GAINS, strict=True)))
        return h
    def change():
        GAINS[0] = 0.5
    """,
)
program(
    "unpacking_in_comprehensions",
    15,
    """
    GAINS, TABLES = [[0.1, 0.2], [0.3]], [{"a": 0.5}, {"b": 0.25}]
    def f(xs):
        gains, table = [*row for row in GAINS], {**part for part in TABLES}
        count = len({*row for row in GAINS}) + sum(*row for row in GAINS)
        h = xs[0]
        for x in xs:
            h = torch.tanh(sum([*(h * k, x) for k in gains]) * table["b"])
        return h * count
    def change():
        GAINS[1].append(0.4)
    def change_again():
        TABLES[1]["b"] = 0.125
    """,
)
program(
    "unpacking_in_a_comprehension_over_rows",
    15,
    """
    def f(xs):
        return torch.stack([*(x.sin(), x.cos()) for x in xs])
    """,
)
program(
    "lazy_imports",
    15,
    """
    import types
    lazy import colorsys
    lazy from colorsys import __all__ as NAMES
    shelf, last = types.ModuleType("shelf"), None
    exec("lazy from colorsys import ONE_SIXTH", vars(shelf))
    assert {type(globals()["NAMES"]), type(vars(shelf)["ONE_SIXTH"])} == {types.LazyImportType}
    def f(xs):
        global last
        h, last = xs[0], None
        for x in xs:
            h = torch.tanh(h * shelf.ONE_SIXTH / len(NAMES) + x * colorsys.ONE_THIRD)
        return h
    def change():
        NAMES.append("more")
    def change_again():
        colorsys.ONE_THIRD /= 2
    """,
)
program(
    "frozendict",
    15,
    """
    CONFIG = frozendict(gains=[0.5], bias=torch.ones(3, dtype=torch.float64))
    def f(xs):
        state = frozendict(h=xs[0])
        for x in xs:
            state = frozendict(h=torch.tanh(state["h"] * CONFIG["gains"][0] + x + CONFIG["bias"]))
        return state["h"] * len(CONFIG) * sum(len(x) for x in CONFIG.values())
    def change():
        CONFIG["gains"][0] = 0.25
    def change_again():
        global CONFIG
        CONFIG = CONFIG | {"more": ()}
    """,
)


def load(text, path):
    path.write_text(f"import torch\n{text}")
    spec = importlib.util.spec_from_file_location(path.stem, path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


@pytest.mark.parametrize("text", PROGRAMS.values())
def test_it_agrees_with_eager_and_its_loops_stay_loops(text, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "colorsys", None)  # so that it is put back afterwards
    del sys.modules["colorsys"]
    # Two copies, so that the compiled one is the first to run its own lazy parts.
    eager, module = (load(text, tmp_path / f"{name}.py") for name in ("eager", "compiled"))
    compiled, xs = Target("reference").compile(module.f), rand(40, 3)
    for change in (None, "change", "change_again"):
        if change and not hasattr(module, change):
            break
        for each in (eager, module) if change else ():
            getattr(each, change)()
        results = [fn(xs) for fn in (compiled, eager.f)]
        torch.testing.assert_close(*results)
        torch.testing.assert_close(*(torch.autograd.grad(y.sum(), xs) for y in results))
        count = compiled._compiles
        compiled(xs)
        assert compiled._compiles == count
    captured = str(next(iter(tritongrad.explain(compiled, xs).stages.values())))
    assert captured.count("= scan") and len(captured.splitlines()) < 3 * len(xs)
