"""Checks that a function is well formed: its scoping here, and each op against its definition."""

from __future__ import annotations

from typing import Any

from tritongrad.ir.errors import VerifyError
from tritongrad.ir.nodes import Function, Op, Region, Value
from tritongrad.ir.ops import DEFINITIONS, OpDef, OperandRef, Stage
from tritongrad.ir.ops.type_checks import require_types
from tritongrad.ir.types import INDEX, TensorType


def verify(function: Function, stage: Stage | None = None) -> None:
    """Raise VerifyError unless `function` is well formed.

    Every value must be defined once, before its uses, by the op that it belongs to. Every op must
    have the operands, attributes, regions and types that its definition asks for. If `stage` is
    given, every op must also be legal at that stage of compilation.
    """
    _Verifier(stage).region(function)


class _Verifier:
    def __init__(self, stage: Stage | None) -> None:
        self.stage = stage
        self.visible: set[Value] = set()
        self.seen: set[Value] = set()

    def use(self, value: Value) -> None:
        if value not in self.visible:
            raise VerifyError(f"{value} is used where it is not defined")

    def define(self, value: Value, op: Op | None) -> None:
        if value in self.seen:
            raise VerifyError(f"{value} is defined twice")
        if value.op is not op:
            raise VerifyError(f"{value} is defined here, but belongs to {value.op or 'no op'}")
        # This also keeps a size that is defined inside a region from escaping in a result's type.
        for size in value.type.symbols:
            self.use(size)
            if size.type != INDEX:
                raise VerifyError(f"{size} is a dimension, so it must be one i64")
        self.seen.add(value)
        self.visible.add(value)

    def region(self, region: Region) -> None:
        for param in region.params:
            self.define(param, None)
        for op in region.ops:
            for inner in op.regions:
                self.region(inner)
            try:
                self.op(op)
            except VerifyError as error:
                where = f" at {op.location}" if op.location else ""
                raise VerifyError(f"{op.name}{where}: {error}") from None
        for result in region.results:
            self.use(result)
        self.visible -= region.defined

    def op(self, op: Op) -> None:
        for value in (*op.operands, *op.sizes):
            self.use(value)
        if (definition := DEFINITIONS.get(op.name)) is None:
            raise VerifyError("there is no such op")
        _check_stage(definition, self.stage)
        _check_counts(op, definition)
        _check_attributes(op, definition)
        _check_types(op, definition)
        for result in op.results:
            self.define(result, op)


def _check_stage(definition: OpDef, stage: Stage | None) -> None:
    if not definition.stages:
        raise VerifyError("this op is private to one pass, and no function may hold it")
    if stage is not None and stage not in definition.stages:
        legal = " or ".join(x for x in Stage if x in definition.stages)
        raise VerifyError(f"this op is legal only in IR that is {legal}, and this IR is {stage}")


def _check_counts(op: Op, definition: OpDef) -> None:
    if definition.operands not in (None, len(op.operands)):
        found = len(op.operands)
        raise VerifyError(f"the number of operands must be {definition.operands}, not {found}")
    if len(op.regions) not in definition.regions:
        expected = " or ".join(map(str, definition.regions))
        raise VerifyError(f"the number of regions must be {expected}, not {len(op.regions)}")


def _check_attributes(op: Op, definition: OpDef) -> None:
    known = definition.attributes
    for name, value in op.attrs.items():
        if name not in known:
            takes = ", ".join(known) or "none"
            raise VerifyError(f"there is no attribute `{name}`. This op takes {takes}.")
        type = known[name].type
        if not type.accepts(value):
            raise VerifyError(f"`{name}` must be {type.description}")
        if type.may_name_operands and not _operands_exist(value, len(op.operands)):
            raise VerifyError(f"`{name}` names an operand that the op does not have")
    for name, attribute in known.items():
        if attribute.is_required and name not in op.attrs:
            raise VerifyError(f"the attribute `{name}` is missing")


def _operands_exist(value: Any, operand_count: int) -> bool:
    if type(value) is tuple:
        return all(_operands_exist(item, operand_count) for item in value)
    return type(value) is not OperandRef or 0 <= value.position < operand_count


def _check_types(op: Op, definition: OpDef) -> None:
    try:
        expected = definition.type_rule(op)
    except (IndexError, ValueError) as error:  # a rule indexes and unpacks what it is given
        raise VerifyError(
            f"an operand, a result or an axis is missing or extra ({error})"
        ) from None
    types = [expected] if isinstance(expected, TensorType) else expected
    require_types("results", op.results, types)
