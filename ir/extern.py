"""The `extern` op: a call to one torch operator, with its arguments encoded as attributes."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx.operator_schemas import get_signature_for_torch_op

from tritongrad.ir import build
from tritongrad.ir.nodes import Function, Op, Value, walk
from tritongrad.ir.ops import OperandRef, TorchName
from tritongrad.ir.types import TensorType

_DEVICE = TorchName("device")
_PURE_LIBRARIES = ("aten", "prims", "tritongrad")
_default_generator_lock = threading.Lock()


class ArgumentError(TypeError):
    """An operator's argument cannot be encoded as an attribute."""


class Pullback(NamedTuple):
    """The gradient of one result of an opaque op.

    `function` maps (operands, results, a cotangent for the result at `output`) to a gradient for
    each operand at `inputs`. Each result has a pullback of its own, because a cotangent of zeros
    for an unused result can do harm: where singular values repeat, zeros for the singular vectors
    would give 0 / 0.
    """

    function: Function
    inputs: Sequence[int]
    output: int


def emit(
    target: str,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    types: Sequence[TensorType],
    seed: Value | None = None,
) -> Sequence[Value]:
    """Call `torch.ops.<target>`. A random operator takes a `seed`, which makes it pure."""
    operands: list[Value] = []

    def encode(arg: Any) -> Any:
        match arg:
            case Value():
                operands.append(arg)
                return OperandRef(len(operands) - 1)
            case list() | tuple():
                return tuple(map(encode, arg))
            case torch.device():
                return _DEVICE
            case torch.dtype() | torch.memory_format() | torch.layout():
                return TorchName(str(arg).removeprefix("torch."))
            case complex():
                return (TorchName("complex"), arg.real, arg.imag)
            case None | bool() | int() | float() | str():
                return arg
        raise ArgumentError(f"{target} takes a {type(arg).__name__}, which the IR cannot hold")

    attrs = {"target": target, "args": encode(args)}
    if kwargs:
        attrs["kwargs"] = encode(list(kwargs.items()))
    if seed:
        attrs["seed"] = encode(seed)
    return build.emit("extern", operands, types, attrs)


def is_random(op: Op) -> bool:
    """Whether `op` calls a random operator. Its last operand is then the seed."""
    return op.name == "extern" and "seed" in op.attrs


def custom_operators(function: Function) -> list[str]:
    """Those that `function` calls. A second call may have side effects, or give other values."""
    targets = (str(op.attrs["target"]) for op in walk(function.ops) if op.name == "extern")
    return [x for x in targets if x.partition(".")[0] not in _PURE_LIBRARIES]


def operator(op: Op) -> Any:
    return functools.reduce(getattr, op.attrs["target"].split("."), torch.ops)


def arguments(op: Op, operands: Sequence[Any], device: Any) -> tuple[list[Any], dict[str, Any]]:
    """The arguments of the call, with `operands` and `device` filled in."""

    def decode(arg: Any) -> Any:
        match arg:
            case OperandRef():
                return operands[arg.position]
            case TorchName():
                return device if arg == _DEVICE else getattr(torch, arg.name)
            case (TorchName("complex"), real, imaginary):
                return complex(real, imaginary)
            case tuple():
                return list(map(decode, arg))
        return arg

    return decode(op.attrs["args"]), dict(decode(op.attrs.get("kwargs", ())))


def tensors(result: Any) -> list[torch.Tensor]:
    """The tensors among what an operator returned, in order."""
    if isinstance(result, list | tuple):
        return [tensor for item in result for tensor in tensors(item)]
    return [result] if isinstance(result, torch.Tensor) else []


def draw(
    seed: int, device: torch.device, target: Any, /, *args: Any, **kwargs: Any
) -> list[torch.Tensor]:
    """Invoke a random operator as a function of `seed`, and leave torch's generator as it was."""
    if overloads := taking_generator(target):
        own = torch.Generator(device).manual_seed(seed)
        return invoke(overloads, *args, **kwargs | {"generator": own})
    generator = torch.default_generator
    if device.type == "cuda":
        generator = torch.cuda.default_generators[device.index]
    with _default_generator_lock:
        state = generator.get_state()
        generator.manual_seed(seed)
        try:
            return invoke(target, *args, **kwargs)
        finally:
            generator.set_state(state)


@functools.cache
def taking_generator(target: Any) -> Any:
    """`target` or its overload packet, whichever takes a `generator` argument, or else None.

    With such an argument, `draw` need not borrow the default generator, which all threads share.
    """
    for candidate in (target, target.overloadpacket):
        if any("generator" in x.parameters for x in get_signature_for_torch_op(candidate) or ()):
            return candidate
    return None


def invoke(target: Callable[..., Any], /, *args: Any, **kwargs: Any) -> list[torch.Tensor]:
    """Run an operator on contiguous tensors, and make its results so: the IR has no strides."""
    args = tuple(x.contiguous() if isinstance(x, torch.Tensor) else x for x in args)
    return [x.resolve_conj().resolve_neg().contiguous() for x in tensors(target(*args, **kwargs))]


def run(op: Op, operands: Sequence[torch.Tensor], device: torch.device) -> list[torch.Tensor]:
    args, kwargs = arguments(op, operands, device)
    if is_random(op):
        return draw(int(operands[-1]), operands[-1].device, operator(op), *args, **kwargs)
    return invoke(operator(op), *args, **kwargs)
