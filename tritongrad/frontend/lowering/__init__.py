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
from tritongrad.frontend.lowering.attention import ATTENTION_FORMULAS
from tritongrad.frontend.lowering.decompositions import decomposition_for
from tritongrad.frontend.lowering.replacements import REPLACEMENTS
from tritongrad.frontend.lowering.table import RULES
from tritongrad.frontend.lowering.wide_matmuls import WIDE_FORMULAS

# By overload: what autograd differentiates in the place of an extern that has no gradient in torch.
FORMULAS = ATTENTION_FORMULAS | WIDE_FORMULAS

__all__ = ["FORMULAS", "REPLACEMENTS", "RULES", "decomposition_for"]
