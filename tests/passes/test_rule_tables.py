"""Each transform has one table of rules, which must cover the ops' definitions."""

from tritongrad.ir.ops import DEFINITIONS, Stage, Trait, legal_at, names_with
from tritongrad.passes.autodiff.derivative_rules import DERIVATIVE_RULES
from tritongrad.passes.autodiff.linearize import SPECIAL_CASES
from tritongrad.passes.autodiff.transpose_rules import TRANSPOSE_RULES
from tritongrad.passes.loops.batching import BATCHING_RULES


def test_every_op_that_autodiff_can_meet_has_a_derivative_rule():
    assert DERIVATIVE_RULES.keys() | SPECIAL_CASES == legal_at(Stage.EXPANDED)
    assert SPECIAL_CASES.isdisjoint(DERIVATIVE_RULES)


def test_every_op_that_can_be_linear_has_a_transpose_rule():
    sometimes = {name for name, op in DEFINITIONS.items() if Trait.LINEAR in op.conditional_traits}
    linear = names_with(Trait.LINEAR, Trait.BILINEAR) | sometimes
    assert TRANSPOSE_RULES.keys() == linear | {"div"}


def test_every_op_has_a_batching_rule_or_is_known_to_have_none():
    assert BATCHING_RULES.keys() == {name for name, op in DEFINITIONS.items() if op.stages}
