"""The kinds of fault that users report against other compilers, and the ten benchmark programs."""

import pytest

import programs
import tritongrad
from support.samples import cases

CASES = {name.removeprefix("case_"): fn for name, fn in vars(cases).items() if "case_" in name}
RUN_EAGERLY = ("carry_grows_on_every_trip", "arguments_start_to_alias_on_a_later_call")


@pytest.mark.parametrize("name", [name for name in CASES if name not in RUN_EAGERLY])
def test_case(target, name):
    CASES[name](target.compile)


@pytest.mark.parametrize("name", RUN_EAGERLY)
def test_case_that_warns_and_runs_eagerly(target, name):
    with pytest.warns(tritongrad.FallbackWarning):
        CASES[name](lambda fn: tritongrad.compile(fn, target=target.name))


@pytest.mark.parametrize("name", programs.SIZES)
def test_program_compiles_unchanged(target, name):
    target.agree(*programs.make(name, "tiny"))


@pytest.mark.parametrize(
    "name", ["lstm", "norm_gru", "spiking", "selective_scan", "crf", "token_rnn", "wave"]
)
def test_the_ir_does_not_grow_with_the_length(name):
    def lines(steps):
        fn = getattr(programs, name)
        args = programs.ARGUMENTS[fn](steps, *programs.SIZES[name]["tiny"][1:])
        report = tritongrad.explain(tritongrad.compile(fn, target="reference"), *args)
        return [text.count("\n") for text in report.stages.values()]

    assert lines(16) == lines(4096)
