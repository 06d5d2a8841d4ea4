"""Probes of torch's symbolic numbers."""

import operator
import sys

import pytest
import torch

from tritongrad.compat.torch import torch_symbols
from tritongrad.compat.torch.torch_fakes import FakeTensorMode


@pytest.fixture
def env():
    return torch_symbols.shape_environment()


def evaluate(size, values):
    names = {str(symbol): value for symbol, value in values}
    return eval(torch_symbols.size_to_python(size), {**torch_symbols.SIZE_FUNCTIONS, **names})


def test_a_size_has_an_expression_and_an_example():
    env = torch_symbols.shape_environment()
    n, m = (torch_symbols.input_size(env, 6, name) for name in "nm")
    assert torch_symbols.expression_of(n) != torch_symbols.expression_of(m)
    assert torch_symbols.size_hint(env, str(n)) == 6
    again = torch_symbols.symbolic_int(env, torch_symbols.expression_of(n * 2 + m // 4))
    assert torch_symbols.example_of(again) == 13
    assert evaluate(again, [(n, 10), (m, 9)]) == 22
    root = torch_symbols.size_to_python(torch._sym_sqrt(n + 0.0))
    assert eval(root, {**torch_symbols.SIZE_FUNCTIONS, str(n): 9}) == 3
    subclass = type("Size", (torch.SymInt,), {})
    assert type(same := torch_symbols.with_class(n, subclass)) is subclass
    assert torch_symbols.expression_of(same) is torch_symbols.expression_of(n)


def test_a_decision_adds_a_guard_and_a_mere_question_does_not(env):
    n, m = (torch_symbols.input_size(env, 6, name) for name in "nm")

    def accepts(a, b):
        return all(
            evaluate(x, zip(symbols, (a, b), strict=True)) for x in torch_symbols.size_guards(env)
        )

    symbols = str(n), str(m)
    assert torch_symbols.is_known_true(n > 1) and not torch_symbols.is_known_true(n > 4)
    assert accepts(3, 7) and not accepts(1, 7)
    assert n > 4 and n % 2 == 0
    assert accepts(8, 7) and not accepts(4, 7) and not accepts(7, 7)
    assert not torch_symbols.replaced_symbols(env)
    assert n == m
    assert len(torch_symbols.replaced_symbols(env)) == 1
    assert accepts(8, 8) and not accepts(8, 7)


def test_torch_records_what_it_assumes_of_data_dependent_sizes(env):
    n, m = (torch_symbols.data_dependent_int(env, 0) for _ in range(2))
    torch_symbols.promise(n <= 5)
    assert n < 6 and not torch_symbols.assumed_equalities(env)
    with FakeTensorMode(shape_env=env), torch_symbols.symbolic_kernels(True):
        torch.empty(n) + torch.empty(m)
    assert torch_symbols.assumed_equalities(env) or torch_symbols.replaced_symbols(env)


def test_a_data_dependent_size_decides_only_what_its_bound_does(env):
    n, known = torch_symbols.data_dependent_int(env, 2), torch_symbols.input_size(env, 6, "m")
    both = torch_symbols.expression_of(n + known)
    assert set(torch_symbols.data_dependent_symbols(both)) == {torch_symbols.expression_of(n)}
    assert torch_symbols.example_of(n) is None and n >= 2
    with pytest.raises(torch_symbols.UNDECIDABLE):
        bool(n > 3)


def test_each_operation_is_known_by_its_class(env):
    n, m = (torch_symbols.input_size(env, 6, name) for name in "nm")
    x, p, q = torch.sym_float(n), n > 3, m > 4
    results = {
        **{name: [getattr(operator, name)(n, m)] for name in ("add", "mul", "floordiv")},
        **{name: [getattr(operator, name)(n, m)] for name in ("eq", "ne", "lt", "le", "gt", "ge")},
        **{"max": [torch.sym_max(n, m)], "min": [torch.sym_min(n, m)]},
        **{"and": [p & q], "or": [p | q], "div": [n / m, x / (x + 1)]},
        **{"mod": [n % m, (n - 9) % m], "int_pow": [n * n, n**m], "float_pow": [x**0.3]},
        **{"sqrt": [torch._sym_sqrt(x)], "to_float": [x], None: [n, torch._sym_sin(x)]},
    }
    for name, numbers in results.items():
        expressions = map(torch_symbols.expression_of, numbers)
        assert [*map(torch_symbols.operation_of, expressions)] == [name] * len(numbers)


def test_pythons_rules_keep_a_size_symbolic(env):
    n = torch_symbols.input_size(env, 6, "n")
    with FakeTensorMode(shape_env=env), torch_symbols.symbolic_kernels(True):
        assert torch._C._dispatch_tls_is_dispatch_key_included(torch.DispatchKey.PythonDispatcher)
        y = torch.empty(n, 4).softmax(0) @ torch.empty(4, 3)
    assert str(y.shape[0]) == str(n) and not torch_symbols.replaced_symbols(env)


def test_the_modules_that_compute_with_sizes(env):
    n, modules, before = torch_symbols.input_size(env, 6, "n"), set(), sys.getprofile()

    def note(frame, event, _):
        if event == "call" and torch.SymInt in map(type, frame.f_locals.values()):
            modules.add(frame.f_globals["__name__"])

    sys.setprofile(note)
    try:
        bool(n // 2 + 1 > 3)
    finally:
        sys.setprofile(before)
    involved = modules - {"torch"}  # where the classes themselves are
    assert involved
    assert {x for x in involved if not x.startswith(torch_symbols.SYMBOLIC_MODULES)} == set()
