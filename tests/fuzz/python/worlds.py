"""Runs one script twice, eagerly and compiled, and compares all that it could see on the way.

The two runs share no object. Each makes its own classes, globals, weights and optimizer.
"""

import collections
import contextlib
import contextvars
import itertools
import math
import os
import re
import sys
import types
import warnings
from unittest import mock

import numpy as np
import torch
import torch.nn.functional as F

import tritongrad
from fuzz import captures
from fuzz.differential import Mismatch, Unsuitable

TOLERANCE = 1e-8  # for float64 after a few steps of training, relative to the largest value or to 1
_LARGEST = 1e4  # a program that gives more has blown up
_NAME = "fuzzed"  # of the script's module
# Eager's autograd refuses some writes that the compiler can differentiate.
_AUTOGRADS_LIMITS = re.compile("in-?place|a second time")


class Invalid(Exception):
    """The script is wrong as Python. Shrinking makes those, and the generator must not."""


class Difference(Mismatch):
    def __init__(self, kind, detail):
        """A smaller program shows the same fault if its difference is of the same `kind`."""
        super().__init__(f"{kind}: {detail}")
        self.kind = kind


class KnownLimit(Unsuitable):
    """A difference that docs/limits.md lists."""


class _InNameOnly(int):
    """It equals True. The tensor requires grad, but no gradient of it would arrive anywhere."""


_IN_NAME_ONLY = _InNameOnly(1)


class _Raised(BaseException):
    """A call has raised. That ends a run, since only eager's will have had some of its effects."""


class World:
    """`see(what, facts)` is told of each call and each step of training."""

    def __init__(self, compiler, see, scale=1.0):
        self.compiler, self.see, self.scale = compiler, see, scale
        self.random = torch.Generator().manual_seed(0)
        self.leaves, self.optimizer = [], None
        self.module = types.ModuleType(_NAME)
        self.given = "compile", "batch", "weight", "trained", "learn"
        vars(self.module).update({name: getattr(self, name) for name in self.given})

    def run(self, path):
        code = compile(path.read_text(), str(path), "exec")
        torch.default_generator.manual_seed(0)
        with _isolated(self.module), contextlib.suppress(_Raised):
            contextvars.copy_context().run(exec, code, vars(self.module))

    def batch(self, *shape, requires_grad=False):
        x = torch.randn(shape, generator=self.random, dtype=torch.float64) * self.scale
        self.leaves += [x.requires_grad_()] if requires_grad else []
        return x

    def weight(self, *shape):
        return self._train(torch.nn.Parameter(self.batch(*shape) * 0.7))

    def trained(self, module):
        for parameter in module.double().parameters():
            self._train(parameter)
        return module

    def _train(self, parameter):
        """Momentum and decay move a weight whose gradient is zeros, and not one that has none."""
        self.leaves.append(parameter)
        if self.optimizer:
            self.optimizer.add_param_group({"params": [parameter]})
        else:
            self.optimizer = torch.optim.SGD([parameter], 0.02, momentum=0.5, weight_decay=0.1)
        return parameter

    def compile(self, fn, **options):
        compiled = self.compiler(fn, **options)

        def call(*args):
            with self._seeing_errors("call"):
                result = compiled(*args)
            self.see("result", dict(_facts(result, "y")))
            names = {k: v for k, v in vars(self.module).items() if k not in self.given}
            modes = torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")
            self.see("state", dict(_facts({**names, "arguments": args, "modes": modes}, "globals")))
            return result

        return call

    def learn(self, results):
        tensors = enumerate(filter(torch.is_tensor, _flat(results)))
        if terms := [(y + i).sin().sum() for i, y in tensors if y.requires_grad]:
            with self._seeing_errors("backward"):
                sum(terms).backward()
        self.see("gradient", dict(_facts([x.grad for x in self.leaves], "of leaf")))
        if self.optimizer:
            self.optimizer.step()
        self.see("weight", dict(_facts(self.leaves, "leaf")))
        for x in self.leaves:
            x.grad = None

    @contextlib.contextmanager
    def _seeing_errors(self, what):
        try:
            yield
        except Exception as error:
            self.see(what, error)
            raise _Raised from error
        self.see(what, None)


@contextlib.contextmanager
def _isolated(module):
    """Undoes what a script may do to the process."""
    sys.modules[_NAME] = module
    try:
        with mock.patch.object(F, "softsign", F.softsign), torch.enable_grad():
            yield
    finally:
        del sys.modules[_NAME]
        os.environ.pop("FUZZ_GAIN", None)
        torch.set_autocast_enabled("cpu", False)


def _flat(x):
    return itertools.chain(*map(_flat, x)) if isinstance(x, list | tuple) else [x]


def _facts(x, path, within=()):
    """Pairs of (path, aspect) and a plain value, for `x` and all that it holds."""
    if id(x) in within:
        return
    yield (path, "type"), type(x).__name__
    parts = {}
    if isinstance(x, torch.Tensor):
        yield (path, "shape"), (tuple(x.shape), x.dtype)
        yield (path, "value"), x.detach().clone()
        yield (path, "requires_grad"), x.requires_grad and (_reaches_a_leaf(x) or _IN_NAME_ONLY)
    elif isinstance(x, int | float | str):
        yield (path, "value"), x
    elif isinstance(x, dict):
        keys = (key if isinstance(key, str) else i for i, key in enumerate(x))
        parts = dict(zip(keys, x.values(), strict=True))
    elif isinstance(x, list | tuple | collections.deque | np.ndarray):
        parts = dict(enumerate(x))
    elif isinstance(x, types.FunctionType):
        return
    if isinstance(x, torch.nn.Module):
        parts = {**x._parameters, **x._buffers, **x._modules}
        parts |= {name: v for name, v in vars(x).items() if not name.startswith("_")}
    elif type(x).__module__ == _NAME or isinstance(x, torch.Tensor | types.SimpleNamespace):
        parts = getattr(x, "__dict__", {}) | {n: getattr(x, n) for n in _slots(x)}
    for key, part in parts.items():
        if not str(key).startswith("__"):
            yield from _facts(part, f"{path}[{key!r}]", (*within, id(x)))


def _reaches_a_leaf(x):
    """A view that was made under no_grad requires grad, but has no edge to its base."""
    if x.grad_fn is None:
        return x._base is None or not x._base.requires_grad
    seen, pending = set(), [x.grad_fn]
    while pending:
        if hasattr(node := pending.pop(), "variable"):
            return True
        pending += (new := {edge for edge, _ in node.next_functions if edge} - seen)
        seen |= new
    return False


def _slots(x):
    return [name for name in getattr(x, "__slots__", ()) if hasattr(x, name)]


def _size(x):
    if isinstance(x, torch.Tensor):
        return float(x.double().abs().max()) if x.numel() else 0.0
    return abs(x) if isinstance(x, float) else 0.0


def _is_close(actual, expected):
    if isinstance(expected, torch.Tensor):
        actual, expected = actual.double(), expected.double()
    elif not isinstance(expected, float):
        return actual == expected
    return _size(actual - expected) <= TOLERANCE * max(_size(expected), 1)


def eager_run(path, scale=1.0):
    """All that the script sees eagerly, in order."""
    record = []

    def see(what, facts):
        if isinstance(facts, NameError | TypeError | AttributeError):
            raise Invalid from facts
        if isinstance(facts, RuntimeError) and _AUTOGRADS_LIMITS.search(str(facts)):
            raise Unsuitable from facts
        sizes = map(_size, facts.values()) if isinstance(facts, dict) else ()
        if any(math.isnan(size) or size > _LARGEST for size in sizes):
            raise Unsuitable
        record.append((what, facts))

    try:
        with warnings.catch_warnings(action="ignore"):
            World(lambda fn, **options: fn, see, scale).run(path)
    except (Invalid, Unsuitable):
        raise
    except Exception as error:
        raise Invalid from error
    return record


def _compare_errors(what, actual, expected):
    """Each world has its own classes, so they are compared by name."""
    if type(expected).__name__ not in [cls.__name__ for cls in type(actual).__mro__]:
        names = ["nothing" if x is None else type(x).__name__ for x in (actual, expected)]
        kind = f"{what} raises {names[0]}, and eager's {names[1]}"
        raise Difference(kind, actual or expected) from actual


def _is_shared_history(what, key, actual, expected):
    """Whether it has the `requires_grad` of the other items, or a gradient of zeros for None."""
    if key[1] == "requires_grad":
        return actual.get(key) is True
    is_tensor = what == "gradient" and (actual[key], expected[key]) == ("Tensor", "NoneType")
    return is_tensor and not actual[key[0], "value"].any()


def _is_number_as_tensor(key, actual, expected):
    if key[1] != "type" or actual.get(key) != "Tensor" or expected.get(key) not in ("int", "float"):
        return False
    return _is_close(actual[key[0], "value"], torch.tensor(expected[key[0], "value"], dtype=float))


def _is_int_as_float(key, actual, expected):
    is_widened = key[1] == "type" and (actual.get(key), expected.get(key)) == ("float", "int")
    return is_widened and actual[key[0], "value"] == expected[key[0], "value"]


def _first_difference(what, actual, expected, has_list):
    """Types and shapes come before values, so the first difference is the plainest."""
    for key in [*expected, *actual.keys() - expected.keys()]:
        ours, eagers = actual.get(key, "missing"), expected.get(key, "missing")
        if not _is_close(ours, eagers):
            if has_list and _is_shared_history(what, key, actual, expected):
                raise KnownLimit("the items of a loop's list share their history")
            if eagers is _IN_NAME_ONLY:
                raise KnownLimit("it requires grad only through a view made under no_grad")
            if _is_number_as_tensor(key, actual, expected):
                raise KnownLimit("a number that is a tensor on another path")
            if _is_int_as_float(key, actual, expected):
                raise KnownLimit("an int that is a float on another path")
            kind = f"{key[1]} of a {what}" + f" is {ours}, not {eagers}" * (key[1] == "type")
            return key, Difference(kind, f"{key[0]} has\n{ours}\nbut eager gives\n{eagers}")
    return None


def _hangs_on_rounding(path, step, key):
    """Whether eager's own value there passes the tolerance if the data moves by a few roundings."""
    first, second = (eager_run(path, scale)[step][1] for scale in (1.0, 1 + 2**-50))
    return not _is_close(second[key], first[key])


def check(path, target, compiler=tritongrad.compile):
    """Raises a `Difference`, or returns what became of the program."""
    remaining, source = enumerate(eager_run(path)), path.read_text()
    has_list, found = bool(re.search(r"items\d", source)), []

    def see(what, actual):
        if seen.bugs:
            raise Difference("an internal error", seen.bugs[0]) from seen.bugs[0]
        step, (_, expected) = next(remaining)
        if not isinstance(actual, dict):
            _compare_errors(what, actual, expected)
        elif difference := _first_difference(what, actual, expected, has_list):
            found.append((step, *difference))
            raise _Raised

    with captures.watching() as seen, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        World(lambda fn, **options: compiler(fn, target=target, **options), see).run(path)
    for step, key, difference in found:
        raise (
            Unsuitable if key[1] == "value" and _hangs_on_rounding(path, step, key) else difference
        )
    refusals = [x.message for x in caught if issubclass(x.category, tritongrad.FallbackWarning)]
    if refusals:
        is_partly = "has compiled these loops" in str(refusals[0])
        return {"outcome": "partly" if is_partly else "eager", "detail": str(refusals[0])}
    if not seen.made:
        return {"outcome": "raises"}
    loops = [i for i, line in enumerate(source.split("\n"), 1) if re.match(" +(for|while) ", line)]
    if causes := [seen.unrolled[i] for i in loops if i in seen.unrolled]:
        return {"outcome": "unrolled", "detail": causes[0]}
    if not all(seen.loops):  # as when Python skips the loop, or leaves it on the first iteration
        return {"outcome": "no loop"}
    if seen.downgrades:
        return {"outcome": "downgraded", "detail": seen.downgrades[0]}
    return {"outcome": "loop"}
