"""Everything that rewritten code calls."""

from tritongrad.frontend.caught_errors import note_error
from tritongrad.frontend.handlers import managed
from tritongrad.frontend.staging.attributes import (
    assigned_to,
    attributes,
    class_attribute,
    noted,
    tested,
    variable,
)
from tritongrad.frontend.staging.calls import callee, header
from tritongrad.frontend.staging.comprehensions import Clause, Filter, collect, consume, unrolled
from tritongrad.frontend.staging.expressions import (
    both,
    choose,
    either,
    identical,
    read,
    read_or_none,
    read_result,
    subject,
    truth,
)
from tritongrad.frontend.staging.lists import whole
from tritongrad.frontend.staging.native_loops import note_iteration
from tritongrad.frontend.staging.numbers import negate
from tritongrad.frontend.staging.operators import (
    binary,
    class_body,
    contains,
    each_unpacked,
    entered,
    escaped,
    formatted,
    hashed,
    imported,
    items,
    iterated,
    mapping,
    matched,
    unary,
    unpacked,
)
from tritongrad.frontend.staging.statements import Flow

__all__ = [
    "Clause",
    "Filter",
    "Flow",
    "assigned_to",
    "attributes",
    "binary",
    "both",
    "callee",
    "choose",
    "class_attribute",
    "class_body",
    "collect",
    "consume",
    "contains",
    "each_unpacked",
    "either",
    "entered",
    "escaped",
    "formatted",
    "hashed",
    "header",
    "identical",
    "imported",
    "items",
    "iterated",
    "managed",
    "mapping",
    "matched",
    "negate",
    "note_error",
    "note_iteration",
    "noted",
    "read",
    "read_or_none",
    "read_result",
    "subject",
    "tested",
    "truth",
    "unary",
    "unpacked",
    "unrolled",
    "variable",
    "whole",
]
