"""The tables of passes, and the manager that runs them."""

import dataclasses

import pytest

from support.ir_text import PASSES, assert_same_text, parse, run
from tritongrad import ir
from tritongrad.ir.ops import Stage
from tritongrad.passes import pipeline
from tritongrad.passes.pipeline import Group, Pass

TABLES = [
    getattr(pipeline, name) for name, type in pipeline.__annotations__.items() if type == "Pipeline"
]
CELL = """func @f(%h0: f32[2, 3], %w: f32[3, 3]) {
  %last = scan %t in 9 carries(%h = %h0) {
    %a = stop_gradient %w : f32[3, 3]
    %h1 = dot %h, %a : f32[2, 3]
    yield carries(%h1)
  } : f32[2, 3]
  return %last
}"""


def recording():
    stages = {}
    return dataclasses.replace(PASSES, observe=stages.__setitem__), stages


def test_the_names_of_the_first_release_are_still_there():
    released = """apply_checkpoints expand_gradients simplify dead_code hoist scan_indexed linearize
        forward backward strip_markers sink_sums legalize restructure"""
    assert {*released.split()} <= {*pipeline.NAMES}


def test_each_pass_of_each_table_is_found_by_its_name():
    steps = [step for table in TABLES for step in table if not isinstance(step, Stage)]
    passes = [each for step in steps for each in step.passes]
    assert len(passes) > 15 and all([*pipeline.PASSES[x.name]] == [x] for x in passes)


def test_each_stage_of_a_report_can_be_made_by_name():
    passes, stages = recording()
    linearized = passes.differentiate(passes.prepare(parse(CELL)), [0, 1])
    passes.optimize(passes.backward(linearized, [True])[0])
    assert {name.rpartition(".")[2] for name in stages} - {*pipeline.NAMES} == {"capture"}
    assert "dot" not in ir.to_text(stages["reshape_dots"])
    for name, before in [("reshape_dots", "scan_indexed"), ("linear", "capture")]:
        assert_same_text(run(name, stages[before]), ir.to_text(stages[name]).partition("\n")[2])


def test_a_step_is_skipped_shown_or_hidden():
    passes, stages = recording()
    calls = []

    def step(name, **options):
        return Pass(
            name, lambda function, *needs: calls.append((name, *needs)) or function, **options
        )

    table = [
        step("skipped", when=lambda function: False),
        step("shown", needs=["tuning", "extra"]),
        Group(None, [step("hidden")]),
        Group("both", [step("first"), step("neither", when=lambda function: False), step("last")]),
    ]
    passes.run(table, parse(CELL), "f.", extra=7)
    assert calls == [("shown", passes.tuning, 7), ("hidden",), ("first",), ("last",)]
    assert [*stages] == ["f.shown", "f.both"]


def test_a_fault_is_blamed_on_its_pass_although_the_next_would_hide_it():
    def lose_the_ops(function):
        return ir.Function(function.params, [], function.results)

    group = Group("both", [Pass("faulty", lose_the_ops), Pass("mends", lambda _: parse(CELL))])
    with pytest.raises(ir.VerifyError, match="The faulty pass made this IR"):
        PASSES.run([group], parse(CELL))


def test_an_op_that_outlives_its_stage_is_a_fault():
    keeps_markers = Pass("lazy", lambda _: parse(CELL))
    PASSES.run([Stage.EXPANDED, keeps_markers], parse(CELL))
    with pytest.raises(ir.VerifyError, match="stop_gradient"):
        PASSES.run([Stage.OPTIMIZED, keeps_markers], parse(CELL))
