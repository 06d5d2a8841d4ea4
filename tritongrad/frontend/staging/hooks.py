"""Everything that rewritten code calls."""

from tritongrad.frontend.handlers import managed
from tritongrad.frontend.staging.calls import callee, header
from tritongrad.frontend.staging.expressions import (
    both,
    choose,
    either,
    identical,
    indexed,
    read,
    subject,
    truth,
)
from tritongrad.frontend.staging.lists import whole
from tritongrad.frontend.staging.numbers import negate
from tritongrad.frontend.staging.statements import Flow, collect

__all__ = [
    "Flow",
    "both",
    "callee",
    "choose",
    "collect",
    "either",
    "header",
    "identical",
    "indexed",
    "managed",
    "negate",
    "read",
    "subject",
    "truth",
    "whole",
]
