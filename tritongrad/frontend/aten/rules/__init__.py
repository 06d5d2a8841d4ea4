"""How each ATen operator becomes IR. An operator that is in none of these tables is an `extern`.

- `RULES` emit IR directly. `table.py` says how to write one.
- `decomposition_for` gives a function that computes the operator from other ATen calls.
- `REPLACEMENTS` are decompositions that also skip the operator's fake kernel.
- `FORMULAS` give a gradient to an extern that has none in torch.
"""

from tritongrad.frontend.aten.rules import (  # noqa: F401  (importing them fills the table)
    activations,
    elementwise,
    indexing,
    prefixes,
    random,
    reductions,
    shapes,
    windows,
)
from tritongrad.frontend.aten.rules.attention import ATTENTION_FORMULAS
from tritongrad.frontend.aten.rules.decompositions import decomposition_for
from tritongrad.frontend.aten.rules.replacements import REPLACEMENTS
from tritongrad.frontend.aten.rules.table import RULES
from tritongrad.frontend.aten.rules.wide_matmuls import WIDE_FORMULAS

# By overload: a differentiable function that autograd traces instead of the operator.
FORMULAS = ATTENTION_FORMULAS | WIDE_FORMULAS

__all__ = ["FORMULAS", "REPLACEMENTS", "RULES", "decomposition_for"]
