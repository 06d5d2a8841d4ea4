"""Training habits and Python's semantics, in which compiled code could silently differ from eager.

Each case runs its scenario eagerly and compiled, and compares what a user would see.
"""

import pytest
from fuzz.captures import watching

import tritongrad
from support.samples import boundaries, python_semantics
from support.targets import NEEDS_TORCHSCRIPT

CASES = {
    name.removeprefix("case_"): case
    for module in (boundaries, python_semantics)
    for name, case in vars(module).items()
    if name.startswith("case_")
}
RUN_EAGERLY = "fresh_numpy_generator_draws_on_each_call", "handler_around_cholesky_runs"
MARKS = {"tracing_a_compiled_function_records_it_or_refuses": NEEDS_TORCHSCRIPT}
KEEP_THEIR_LOOPS = (
    "stateful_module_that_detaches_its_state_trains",
    "attribute_overwritten_in_a_loop_trains",
    "attribute_overwritten_in_a_loop_frees_earlier_calls",
    "carry_is_compared_by_identity_on_each_trip",
    "requires_grad_of_a_carry_is_read_on_each_trip",
    "running_best_survives_continue",
    "number_is_a_scalar_on_the_first_trip",
)


@pytest.mark.slow_kernels
@pytest.mark.parametrize("target", ["reference", "cpu"], indirect=True)
@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=MARKS.get(x, ())) for x in CASES if x not in RUN_EAGERLY]
)
def test_case(target, name):
    with watching() as seen:
        CASES[name](target.compile)
    assert not seen.bugs
    if name in KEEP_THEIR_LOOPS:
        assert seen.loops and all(seen.loops) and not seen.unrolled


@pytest.mark.parametrize("name", RUN_EAGERLY)
def test_case_that_warns_and_runs_eagerly(name):
    with pytest.warns(tritongrad.FallbackWarning):
        CASES[name](tritongrad.compile)
