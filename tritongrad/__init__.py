"""Write the loop in PyTorch; get one kernel each way, and the right gradient."""

from tritongrad.api import compile
from tritongrad.control_flow import cond, recompute, scan, while_loop
from tritongrad.errors import (
    CaptureError,
    FallbackWarning,
    InputError,
    OptionError,
    RecompileWarning,
)
from tritongrad.explanation import explain
from tritongrad.ir.errors import ParseError, TritongradError, VerifyError
from tritongrad.report import Report

__version__ = "0.1.0"

__all__ = [
    "CaptureError",
    "FallbackWarning",
    "InputError",
    "OptionError",
    "ParseError",
    "RecompileWarning",
    "Report",
    "TritongradError",
    "VerifyError",
    "compile",
    "cond",
    "explain",
    "recompute",
    "scan",
    "while_loop",
]
