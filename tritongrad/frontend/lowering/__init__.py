"""ATen operators as IR. One with neither a rule nor a decomposition becomes an `extern`."""

from tritongrad.frontend.lowering import (  # noqa: F401  (importing them fills the table)
    activations,
    elementwise,
    indexing,
    prefixes,
    random,
    reductions,
    shapes,
    windows,
)
from tritongrad.frontend.lowering.cells import REPLACEMENTS
from tritongrad.frontend.lowering.decompositions import decomposition_for
from tritongrad.frontend.lowering.table import RULES

__all__ = ["REPLACEMENTS", "RULES", "decomposition_for"]
