"""The call that `explain` and `compare` are given: a function in a file, and its arguments."""

from __future__ import annotations

import argparse
import ast
import contextlib
import dataclasses
import importlib.machinery
import importlib.util
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import torch

import tritongrad
from tritongrad import source
from tritongrad.command.errors import CommandError, UsageError, require_known
from tritongrad.compat.cpython import python_features
from tritongrad.compat.cpython.python_library import register_source
from tritongrad.driver.module import unwrap
from tritongrad.frontend.capture import capture
from tritongrad.inspection.survey import Survey
from tritongrad.ir.types import DTYPE_NAMES, is_differentiable
from tritongrad.options import Options

R = TypeVar("R")
Make = Callable[..., torch.Tensor]

_COMMAND_LINE = "command line"


def add_options(parser: argparse.ArgumentParser) -> None:
    def policy(text: str) -> str | int:
        return int(text) if text.isdecimal() else text

    add = parser.add_argument
    add("function", metavar="FILE:FUNCTION", help="FILE is a path, or the name of a module")
    add("arguments", metavar="ARGUMENT", nargs="*", default=[], help="[NAME=]VALUE, or *VALUES")
    add("--target", help="cpu, triton, triton:sm_80 and so on; by default, as for CPU tensors")
    add("--dynamic", action="store_const", const=True, help="make every size symbolic")
    add("--checkpoint", type=policy, metavar="POLICY", help="auto, state, sqrt, or a number")
    add("--mode", help="default, reduce-overhead, max-autotune or max-autotune-no-cudagraphs")
    add(
        "--no-parallel-in-time",
        dest="parallel_in_time",
        action="store_const",
        const=False,
        help="run every loop's iterations in order",
    )


def submit(
    options: argparse.Namespace, action: Callable[..., R], make: Make, device: str = "cpu"
) -> R:
    """`action(compiled, *args, **kwargs)`. `make(shape, dtype=...)` gives a type's tensor."""
    file, _, expression = options.function.partition(":")
    if not file or not expression:
        raise UsageError(
            f"expected FILE:FUNCTION, as in model.py:rnn, but got {options.function!r}"
        )
    names = "target", "dynamic", "checkpoint", "mode", "parallel_in_time"
    given = {name: getattr(options, name) for name in names}
    chosen = {name: value for name, value in given.items() if value is not None}
    try:
        Options(**chosen)
    except tritongrad.OptionError as error:
        raise UsageError.of(error) from None

    # What the user's code prints must not end up in IR that is piped on.
    with _reporting_failures(), contextlib.redirect_stdout(sys.stderr):
        with contextlib.nullcontext() if device == "cpu" else torch.device(device):
            scope = _scope(_load(file), make)
            fn, args, kwargs = _evaluate(scope, expression, options.arguments)
        fn, compiled_with = unwrap(fn)
        settings = dataclasses.replace(compiled_with or Options(), **chosen)
        compiled = tritongrad.compile(fn, **dataclasses.asdict(settings))
        # Ops with no line of the user's, as in torch's own modules, are attributed to this one.
        line = f"{expression}({', '.join(options.arguments)})\n"
        register_source(_COMMAND_LINE, line)
        scope["__submit__"] = lambda: action(compiled, *args, **kwargs)
        result: R = eval(compile("__submit__()", _COMMAND_LINE, "eval"), scope)
        return result


def _load(file: str) -> dict[str, Any]:
    """The globals of a file or a module. Its `if __name__ == "__main__"` does not run."""
    path = Path(file).absolute()
    if path.is_file():
        sys.path.insert(0, str(path.parent))
        # The file may be called like a module that is loaded already, such as `types.py`.
        name = (
            path.stem if path.stem.isidentifier() and path.stem not in sys.modules else "explained"
        )
        loader = importlib.machinery.SourceFileLoader(name, str(path))
        spec = importlib.util.spec_from_file_location(name, path, loader=loader)
        assert spec
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        loader.exec_module(module)
        return vars(module)
    if not file.endswith(".py") and all(map(str.isidentifier, file.split("."))):
        sys.path.insert(0, os.getcwd())
        try:
            return vars(importlib.import_module(file))
        except ModuleNotFoundError as error:
            if not f"{file}.".startswith(f"{error.name}."):
                raise
    raise UsageError(f"there is no file or module {file!r}")


class _Type:
    def __init__(self, dtype: torch.dtype, make: Make) -> None:
        self.dtype, self.make = dtype, make

    def __getitem__(self, shape: int | tuple[int, ...]) -> torch.Tensor:
        return self.make(shape, dtype=self.dtype).requires_grad_(is_differentiable(self.dtype))


class _Scalars(ast.NodeTransformer):
    """Turns a bare `f32` into `f32[()]`."""

    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        return node if isinstance(node.value, ast.Name) else self.generic_visit(node)

    def visit_Name(self, node: ast.Name) -> ast.AST:
        if node.id not in DTYPE_NAMES.values():
            return node
        return ast.Subscript(node, ast.Tuple([], ast.Load()), ast.Load())


def _scope(names: dict[str, Any], make: Make) -> dict[str, Any]:
    scope = {"torch": torch, **names, **{name: _Type(x, make) for x, name in DTYPE_NAMES.items()}}
    return scope | {"__name__": _COMMAND_LINE, "__collect__": lambda *xs, **named: (xs, named)}


def _evaluate(scope: dict[str, Any], function: str, arguments: list[str]) -> tuple[Any, Any, Any]:
    def evaluate(text: str, shown: str) -> Any:
        try:
            tree = ast.fix_missing_locations(_Scalars().visit(ast.parse(text, mode="eval")))
            return eval(compile(tree, _COMMAND_LINE, "eval"), scope)
        except Exception as error:
            if (location := source.location_in(error)) and location.file != _COMMAND_LINE:
                raise
            cause = error.msg if isinstance(error, SyntaxError) else error
            raise UsageError(f"cannot evaluate {shown}: {cause}") from None

    if function.isidentifier():
        own = [name for name, x in scope.items() if callable(x) and not name.startswith("__")]
        require_known("function", function, own or ["FILE defines none"])
    fn = evaluate(function, function)
    if isinstance(fn, type) and issubclass(fn, torch.nn.Module):
        raise UsageError(f"{function} is a class. Make a module of it, as in 'FILE:{function}()'.")
    if not callable(fn):
        raise UsageError(f"{function} is a {type(fn).__name__}, not a function or a module")
    listed = ", ".join(arguments)
    args, kwargs = evaluate(f"__collect__({listed})", f"the arguments ({listed})")
    _check_signature(function, unwrap(fn)[0], args, kwargs)
    return fn, args, kwargs


def _check_signature(name: str, fn: Any, args: Any, kwargs: Any) -> None:
    try:
        signature = python_features.signature(fn.forward if isinstance(fn, torch.nn.Module) else fn)
        signature.bind(*args, **kwargs)
    except ValueError:  # a builtin, which has none
        return
    except TypeError as error:
        call = f"{name}({', '.join(signature.parameters)})"
        remedy = "Give an example of each argument, as in 'f32[8, 32]' or tolerance=1e-6."
        raise UsageError(f"{call}: {error}\n{remedy}") from None


@contextlib.contextmanager
def _reporting_failures() -> Iterator[None]:
    """Give the user's line for their own exceptions. One with no such line is a bug of ours."""
    try:
        yield
    except (CommandError, tritongrad.VerifyError):
        raise
    except tritongrad.TritongradError as error:
        raise CommandError(str(error)) from None
    except SyntaxError as error:
        raise CommandError("".join(traceback.format_exception_only(error)).strip()) from None
    except SystemExit:
        remedy = 'Put the script\'s own work under `if __name__ == "__main__":`.'
        raise CommandError(f"the file exits when it is imported\n{remedy}") from None
    except Exception as error:
        frames = traceback.walk_tb(error.__traceback__)
        is_calling = any(x.f_code in (capture.__code__, Survey.run.__code__) for x, _ in frames)
        location = source.location_in(error)
        if location and location.file == _COMMAND_LINE and not is_calling:
            raise
        cause = f"{type(error).__name__}: {error}"
        raise CommandError(source.describe(location, cause, "").rstrip()) from None
