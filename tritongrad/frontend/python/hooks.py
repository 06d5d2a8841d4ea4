"""Every function that rewritten code can call. frontend/syntax emits the calls, by these names."""

from tritongrad.frontend.checks.handlers import managed
from tritongrad.frontend.python.calls.callees import callee, header, inside
from tritongrad.frontend.python.calls.formatting import field, joined
from tritongrad.frontend.python.calls.operators import (
    binary,
    class_body,
    contains,
    each_unpacked,
    entered,
    escaped,
    hashed,
    imported,
    items,
    iterated,
    mapping,
    matched,
    unary,
    unpacked,
)
from tritongrad.frontend.python.comprehensions import Clause, Filter, collect, consume, unrolled
from tritongrad.frontend.python.control.expressions import (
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
from tritongrad.frontend.python.control.statements import Flow
from tritongrad.frontend.python.histories.list_functions import rows_for_zip
from tritongrad.frontend.python.objects.attributes import (
    assigned_to,
    attributes,
    class_attribute,
    noted,
    tested,
    variable,
)
from tritongrad.frontend.python.values.lists import whole
from tritongrad.frontend.python.values.unrolling import note_iteration
from tritongrad.frontend.scalars.symbolic_scalars import negate
from tritongrad.frontend.trace.caught_errors import note_error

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
    "field",
    "hashed",
    "header",
    "identical",
    "imported",
    "inside",
    "items",
    "iterated",
    "joined",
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
    "rows_for_zip",
    "subject",
    "tested",
    "truth",
    "unary",
    "unpacked",
    "unrolled",
    "variable",
    "whole",
]
