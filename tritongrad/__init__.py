"""Write the loop in PyTorch; get one kernel each way, and the right gradient."""

from tritongrad import released_paths as _released_paths  # noqa: F401
from tritongrad.api import compile
from tritongrad.control_flow import cond, recompute, scan, while_loop
from tritongrad.differentiation import gradients
from tritongrad.disabling import disable
from tritongrad.errors import (
    CaptureError,
    FallbackWarning,
    InputError,
    InternalError,
    OptionError,
    RecompileWarning,
    UnrollWarning,
)
from tritongrad.inspection.comparison import Comparison, compare
from tritongrad.inspection.explanation import compilations, explain
from tritongrad.inspection.report import Report
from tritongrad.ir.errors import (
    NoDerivativeError,
    ParseError,
    TapeLimitError,
    TritongradError,
    VerifyError,
)
from tritongrad.recurrence import recurrent
from tritongrad.tensor_array import TensorArray

__version__ = "0.1.0"

__all__ = [
    "CaptureError",
    "Comparison",
    "FallbackWarning",
    "InputError",
    "InternalError",
    "NoDerivativeError",
    "OptionError",
    "ParseError",
    "RecompileWarning",
    "Report",
    "TapeLimitError",
    "TensorArray",
    "TritongradError",
    "UnrollWarning",
    "VerifyError",
    "compare",
    "compilations",
    "compile",
    "cond",
    "disable",
    "explain",
    "gradients",
    "recompute",
    "recurrent",
    "scan",
    "while_loop",
]
