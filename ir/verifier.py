"""Checks scoping here, types by the rules in `ops`, and attributes by those in `attributes`."""

from __future__ import annotations

from tritongrad.ir import attributes, ops
from tritongrad.ir.errors import VerifyError
from tritongrad.ir.nodes import Function, Region, Value
from tritongrad.ir.types import INDEX

_REGION_OPS = ops.CONTROL_FLOW | {"recompute", "custom_gradient", "linear_call"}


def verify(function: Function) -> None:
    """Raise VerifyError unless every value is defined once, before its uses, and types agree."""
    _verify_region(function, set(), set())


def _verify_region(region: Region, visible: set[Value], seen: set[Value]) -> None:
    def use(value: Value) -> None:
        if value not in visible:
            raise VerifyError(f"{value} is used where it is not defined")

    def define(value: Value) -> None:
        if value in seen:
            raise VerifyError(f"{value} is defined twice")
        # This also keeps a size that is defined inside a region from escaping in a result's type.
        for size in value.type.symbols:
            use(size)
            if size.type != INDEX:
                raise VerifyError(f"{size} is a dimension, so it must be one i64")
        seen.add(value)
        visible.add(value)

    for param in region.params:
        define(param)
    for op in region.ops:
        for inner in op.regions:
            _verify_region(inner, visible, seen)
        try:
            for value in (*op.operands, *op.sizes):
                use(value)
            if op.regions and op.name not in _REGION_OPS:
                raise VerifyError("takes no region")
            attributes.check(op)
            ops.check(op)
            for result in op.results:
                define(result)
        except VerifyError as error:
            where = f" at {op.location}" if op.location else ""
            raise VerifyError(f"{op.name}{where}: {error}") from None
    for result in region.results:
        use(result)
    visible -= region.defined
