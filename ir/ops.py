"""The primitives, and the typing rule of each. docs/ir.md says what they compute."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from tritongrad.ir.dims import Shape
from tritongrad.ir.errors import VerifyError
from tritongrad.ir.nodes import Loop, Op, Value, walk
from tritongrad.ir.types import INDEX, PREDICATE, TensorType

FLOAT_FUNCTIONS = (
    *("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sqrt", "rsqrt", "sigmoid"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "acosh"),
    *("atanh", "erf", "erfc", "floor", "ceil", "trunc", "round"),
)
COMPARISONS = ("eq", "ne", "lt", "le")

# name: (number of operands, kinds of dtype taken: float, integer, bool, complex)
_SIGNATURES = {
    **dict.fromkeys(FLOAT_FUNCTIONS, (1, "f")),
    **dict.fromkeys(("neg", "abs"), (1, "fi")),
    **dict.fromkeys(("sub", "mul", "rem", "max", "min", "lt", "le"), (2, "fi")),
    **dict.fromkeys(("div", "pow", "atan2"), (2, "f")),
    **dict.fromkeys(("quot", "shl", "shr", "hash"), (2, "i")),
    **dict.fromkeys(("and", "or", "xor"), (2, "ib")),
    **dict.fromkeys(("eq", "ne"), (2, "fib")),
    "not": (1, "ib"),
    "add": (2, "fic"),
}

ARITHMETIC = frozenset(_SIGNATURES)
ELEMENTWISE = ARITHMETIC | {"select", "cast", "check_index"}
VIEWS = frozenset({"broadcast", "transpose", "reshape", "slice", "flip"})
GENERATORS = frozenset({"constant", "iota", "size"})
CONTROL_FLOW = frozenset({"cond", "scan", "while"})
REDUCTIONS = ("sum", "prod", "max", "min")


@dataclass(frozen=True)
class Slot:
    """In an attribute: the operand at this position."""

    position: int


@dataclass(frozen=True)
class Symbol:
    """In the arguments of an `extern`: `torch.<name>`, or "device" for the program's device."""

    name: str


def can_fault(op: Op) -> bool:
    """Whether `op` may raise or never end, and so must stay under whatever guards it."""
    return any(
        inner.name in ("check", "check_index", "extern", "quot", "while")
        or (inner.name == "rem" and not inner.result.dtype.is_floating_point)
        for inner in walk([op])
    )


def kind(dtype: torch.dtype) -> str:
    if dtype.is_floating_point or dtype.is_complex:
        return "f" if dtype.is_floating_point else "c"
    return "b" if dtype == torch.bool else "i"


def without(shape: Shape, *axes: int) -> Shape:
    return tuple(size for axis, size in enumerate(shape) if axis not in axes)


def check(op: Op) -> None:
    """Raise VerifyError unless `op` is well typed."""
    _require(op.name in RULES, "no such op")
    try:
        expected = RULES[op.name](op)
    except (LookupError, ValueError, TypeError, AttributeError) as error:
        raise VerifyError(f"wrong operands, attributes or regions ({error!r})") from None
    _agree("results", op.results, [expected] if isinstance(expected, TensorType) else expected)


def _require(condition: object, message: str) -> None:
    if not condition:
        raise VerifyError(message)


def _types(values: Sequence[Value]) -> list[TensorType]:
    return [value.type for value in values]


def _agree(what: str, values: Sequence[Value], expected: Sequence[TensorType]) -> None:
    if _types(values) != list(expected):
        found, wanted = (", ".join(map(str, types)) for types in (_types(values), expected))
        raise VerifyError(f"{what} have types ({found}), expected ({wanted})")


def _increasing(axes: Sequence[int], rank: int) -> None:
    _require(list(axes) == sorted(set(axes) & set(range(rank))), f"bad axes {list(axes)}")


def _arithmetic(op: Op) -> TensorType:
    arity, kinds = _SIGNATURES[op.name]
    type = op.operands[0].type
    _agree("operands", op.operands, [type] * arity)
    if kind(type.dtype) not in kinds:
        raise VerifyError(f"not defined on {type}")
    return type.with_dtype(torch.bool) if op.name in COMPARISONS else type


def _constant(op: Op) -> TensorType:
    expected = {"f": float, "c": float, "i": int, "b": bool}[kind(op.result.dtype)]
    _require(not op.operands and type(op.attrs["value"]) is expected, "value of the wrong kind")
    return op.result.type


def _iota(op: Op) -> TensorType:
    (length,) = op.result.shape
    return INDEX.stacked(length)


def _select(op: Op) -> TensorType:
    type = op.result.type
    _agree("operands", op.operands, [type.with_dtype(torch.bool), type, type])
    return type


def _same(op: Op) -> TensorType:
    (x,) = op.operands
    return x.type


def _check(op: Op) -> list[TensorType]:
    _require(_same(op).dtype == torch.bool, "the condition must be bool")
    return []


def _check_index(op: Op) -> TensorType:
    _require(_same(op).dtype == torch.int64, "indices must be i64")
    return _same(op)


def _broadcast(op: Op) -> TensorType:
    _increasing(op.attrs["axes"], op.result.rank)
    kept = [op.result.shape[axis] for axis in op.attrs["axes"]]
    _agree("operands", op.operands, [op.result.type.with_shape(kept)])
    return op.result.type


def _transpose(op: Op) -> TensorType:
    x = _same(op)
    _require(sorted(op.attrs["order"]) == list(range(x.rank)), "not a permutation")
    return x.with_shape(x.shape[axis] for axis in op.attrs["order"])


def _reshape(op: Op) -> TensorType:
    _require(_same(op).numel == op.result.type.numel, "the number of elements changes")
    return _same(op).with_shape(op.result.shape)


def _slice(op: Op) -> TensorType:
    x, axis, start, step = _same(op), op.attrs["axis"], op.attrs["start"], op.attrs["step"]
    _increasing([axis], x.rank)
    size = op.result.shape[axis]
    room = x.shape[axis] - (start + (size - 1) * step)
    fits = not isinstance(room, int) or room > 0 or size == 0
    _require(fits and not (isinstance(start, int) and start < 0), "out of range")
    return x.with_shape((*x.shape[:axis], size, *x.shape[axis + 1 :]))


def _flip(op: Op) -> TensorType:
    _increasing([op.attrs["axis"]], _same(op).rank)
    return _same(op)


def _concat(op: Op) -> TensorType:
    first, axis = op.operands[0], op.attrs["axis"]
    _increasing([axis], first.rank)
    before, after = first.shape[:axis], first.shape[axis + 1 :]
    sizes = [x.shape[axis] for x in op.operands]
    _agree("operands", op.operands, [first.type.with_shape((*before, n, *after)) for n in sizes])
    return first.type.with_shape((*before, sum(sizes), *after))


def _reduce(op: Op) -> TensorType:
    x = _same(op)
    _increasing(op.attrs["axes"], x.rank)
    _require(op.attrs["kind"] in REDUCTIONS and kind(x.dtype) in "fi", "no such reduction")
    return x.with_shape(without(x.shape, *op.attrs["axes"]))


def _partial(op: Op) -> TensorType:
    return _reduce(op).stacked(op.result.shape[0])


def _dot(op: Op) -> TensorType:
    a, b = op.operands
    *batch, rows, inner = a.shape
    _agree("operands", op.operands, [a.type, a.type.with_shape((*batch, inner, b.shape[-1]))])
    return a.type.with_shape((*batch, rows, b.shape[-1]))


def _rows(table: Value, indices: Sequence[Value]) -> TensorType:
    _require(len(indices) <= table.rank, "too many indices")
    _agree("indices", indices, [INDEX.with_shape(indices[0].shape)] * len(indices))
    return table.type.with_shape((*indices[0].shape, *table.shape[len(indices) :]))


def _scatter(op: Op) -> TensorType:
    table, rows, *indices = op.operands
    _agree("rows", [rows], [_rows(table, indices)])
    return table.type


def _cond(op: Op) -> list[TensorType]:
    _agree("operands", op.operands, [PREDICATE])
    if_true, if_false = op.regions
    _require(not if_true.params and not if_false.params, "branches take no parameters")
    _agree("the false branch's results", if_false.results, _types(if_true.results))
    return _types(if_true.results)


def _loop(op: Op) -> list[TensorType]:
    assert isinstance(op, Loop)
    _agree("the index and count", [op.index, op.count or op.index], [INDEX, INDEX])
    state = [carry.init.type for carry in op.carries]
    _agree("the carries", [carry.current for carry in op.carries], state)
    _agree("the next carries", [carry.next for carry in op.carries], state)
    _agree("xs", [x.whole for x in op.xs], [x.item.type.stacked(op.trips) for x in op.xs])
    if op.count:
        _require(state[:1] == [PREDICATE], "the first carry of a while must be one bool")
        _require(not op.xs and not op.reverse, "only a scan has xs or runs in reverse")
    return [INDEX] * bool(op.count) + state + [y.item.type.stacked(op.trips) for y in op.ys]


def _recompute(op: Op) -> list[TensorType]:
    (body,) = op.regions
    _require(not op.operands and not body.params, "the region captures its inputs")
    return _types(body.results)


def custom_parts(op: Op) -> tuple[Sequence[Value], Sequence[Value]]:
    """The (outputs, inputs) of a `custom_gradient`."""
    return op.operands[: len(op.results)], op.operands[len(op.results) :]


def _custom_gradient(op: Op) -> list[TensorType]:
    (outputs, inputs), (backward, *forward) = custom_parts(op), op.regions
    for jvp in forward:
        _agree("the second region's parameters", jvp.params, _types([*outputs, *inputs]))
        _agree("the tangents", jvp.results, _types(outputs))
    _agree("the region's parameters", backward.params, _types(outputs) * 2)
    _agree("the gradients", backward.results, _types(inputs))
    return _types(outputs)


def _gradients(op: Op) -> list[TensorType]:
    ys, seeds, wrt = (
        [op.operands[x.position] for x in op.attrs[k]] for k in ("ys", "seeds", "wrt")
    )
    _agree("the seeds", seeds, _types(ys))
    return _types(wrt)


def _linear_call(op: Op) -> list[TensorType]:
    (transposed,) = op.regions
    _agree("the region's results", transposed.results, _types(op.operands))
    return _types(transposed.params)


RULES: dict[str, Callable[[Op], TensorType | list[TensorType]]] = {
    **dict.fromkeys(ARITHMETIC, _arithmetic),
    "constant": _constant,
    "iota": _iota,
    "size": lambda op: INDEX,
    "select": _select,
    "cast": lambda op: _same(op).with_dtype(op.result.dtype),
    "check": _check,
    "check_index": _check_index,
    "broadcast": _broadcast,
    "transpose": _transpose,
    "reshape": _reshape,
    "slice": _slice,
    "flip": _flip,
    "concat": _concat,
    "reduce": _reduce,
    "parts": lambda op: INDEX,
    "partial": _partial,
    "dot": _dot,
    "gather": lambda op: _rows(op.operands[0], op.operands[1:]),
    "scatter": _scatter,
    "copy": _same,
    "fence": _same,
    "gradients": _gradients,
    "extern": lambda op: _types(op.results),
    "cond": _cond,
    "scan": _loop,
    "while": _loop,
    "stop_gradient": _same,
    "recompute": _recompute,
    "custom_gradient": _custom_gradient,
    "linear_call": _linear_call,
}
