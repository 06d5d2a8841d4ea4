"""The candidate plans of a loop, and the search through them, on IR text."""

import dataclasses
import re
from pathlib import Path

import pytest

from support.ir_text import MACHINE, PASSES, assert_same_meaning, op_names, parse, the_loop
from tritongrad import ir
from tritongrad.passes.lower.lowering import lower
from tritongrad.passes.lower.scheduling import candidates, plan_to_kernel, search, variants
from tritongrad.passes.lower.scheduling.plan import Defect, Plan, Rejection, Rewrite, Tiles
from tritongrad.passes.lower.scheduling.variants import Variant


def cells(width, count=1):
    """`count` loops in a row, each `h = tanh(x + h @ w)`."""
    state = f"f32[64, {width}]"
    loop = """%h{next} = scan %t{i} in 9 carries(%c{i} = %h{i}) xs(%x{i} = %xs) {{
      %hw{i} = dot %c{i}, %w : {state}
      %sum{i} = add %x{i}, %hw{i} : {state}
      %new{i} = tanh %sum{i} : {state}
      yield carries(%new{i})
    }} : {state}"""
    loops = "\n".join(loop.format(i=i, next=i + 1, state=state) for i in range(count))
    params = f"%xs: f32[9, 64, {width}], %w: f32[{width}, {width}], %h0: {state}"
    return parse(f"func @f({params}) {{ {loops} return %h{count} }}")


# The total is no part of the recurrence, and its terms are stacked anyway.
ACCUMULATING = """func @f(%h0: f32[300, 8], %zero: f32[300, 8]) {
  %last, %total, %hs = scan %t in 9 carries(%h = %h0, %s = %zero) {
    %next = sin %h : f32[300, 8]
    %sum = add %s, %next : f32[300, 8]
    yield carries(%next, %sum) ys(%next)
  } : f32[300, 8], f32[300, 8], f32[9, 300, 8]
  return %last, %total, %hs
}"""
NESTED = """func @f(%h0: f32[4]) {
  %last = scan %t in 3 carries(%h = %h0) {
    %inner = scan %u in 5 carries(%g = %h) {
      %next = sin %g : f32[4]
      yield carries(%next)
    } : f32[4]
    yield carries(%inner)
  } : f32[4]
  return %last
}"""


def plans(function):
    return list(candidates.candidates(Variant.of(the_loop(function), MACHINE)))


def lowered(function, reject=lambda name, attempt: None):
    """The program, and the IR that it was built from. `reject` gives a kernel's defect, if any."""
    attempts, stages = [], []

    def check(program):
        attempts.append(program)
        for kernel in program.kernels:
            if defect := reject(kernel.name, len(attempts)):
                yield Rejection(kernel.name, defect, f"attempt {len(attempts)}")

    def after(name, function):
        stages.append(function)
        return PASSES.after(name, function)

    program = lower(function, ["dense"] * len(function.params), MACHINE, after, check=check)
    assert program is attempts[-1]
    (stage,) = stages
    return program, stage


def schedules(program):
    return [x.schedule for x in program.schedules]


@pytest.fixture
def builds(monkeypatch):
    """The name of each loop kernel that is built."""
    names, real = [], plan_to_kernel.loop_kernel
    monkeypatch.setattr(plan_to_kernel, "loop_kernel", lambda *a: names.append(a[0]) or real(*a))
    return names


def test_a_cell_holds_its_weights_or_streams_them_or_is_a_host_loop():
    assert [*map(str, plans(cells(64)))] == [
        "resident (blocks of 1; reductions within threads)",
        "resident (blocks of 1)",
        "resident (blocks of 1; weights streamed 32 rows at a time)",
        "resident (blocks of 1; weights streamed 16 rows at a time)",
        "resident (blocks of 16)",
        "stepped",
    ]


def test_a_loop_that_no_kernel_can_run_has_only_its_host_loop():
    (plan,) = plans(cells(2048))
    assert plan.kind == "stepped" and "16,777,216 bytes of weights" in plan.reason


def test_a_plan_is_a_value_that_does_not_depend_on_the_loops_identity():
    first, second = plans(parse(ACCUMULATING)), plans(parse(ACCUMULATING))
    assert first == second and len({*first, *second}) == len(first) == 3
    with pytest.raises(dataclasses.FrozenInstanceError):
        first[0].tiles = None


def test_each_loops_kernel_is_built_once(builds):
    program, _ = lowered(cells(64, count=3))
    assert builds == [x.name for x in program.kernels] and not program.rejected


def test_a_kernel_that_the_model_rejects_gives_way_to_other_tiles(builds, monkeypatch):
    verdicts = iter(["planted", None])
    monkeypatch.setattr(type(MACHINE), "exceeded_limit", lambda self, body: next(verdicts))
    monkeypatch.setattr(variants, "thread_tiles", lambda *args: None)
    program, _ = lowered(cells(64))
    assert schedules(program) == ["resident"] and len(builds) == 2
    assert [x.plan for x in program.rejected] == ["resident (blocks of 1)"]


def test_many_loops_that_do_not_fit_take_no_more_attempts_than_one(monkeypatch):
    monkeypatch.setattr(type(MACHINE), "exceeded_limit", lambda self, body: "planted")
    attempts, apply = [], search.PlanSearch.apply
    monkeypatch.setattr(search.PlanSearch, "apply", lambda x: attempts.append(x) or apply(x))
    program, _ = lowered(cells(16, count=4))
    assert len(attempts) == 2
    assert [(x.schedule, x.reason) for x in program.schedules] == [("stepped", "planted")] * 4


@pytest.mark.parametrize(("rejections", "carries"), [(0, 2), (1, 1), (2, 1)])
def test_a_rejected_plan_gives_way_to_one_with_other_rewrites(rejections, carries):
    function, expected = parse(ACCUMULATING), [*map(str, plans(parse(ACCUMULATING)))]
    text = ir.to_text(function)
    program, stage = lowered(function, lambda name, n: n <= rejections and Defect.UNUSABLE)
    assert [x.plan for x in program.rejected] == expected[:rejections]
    assert len(the_loop(stage).carries) == carries and ir.to_text(function) == text
    assert_same_meaning(stage, function, gradients=False)


def test_only_the_rejected_loop_changes_its_plan():
    program, _ = lowered(cells(16, count=3), lambda name, n: name == "f_scan_1" and Defect.SLOW)
    assert schedules(program) == ["resident", "stepped", "resident"]


def test_the_loops_inside_a_host_loop_get_plans_of_their_own():
    assert schedules(lowered(parse(NESTED))[0]) == ["resident"]
    program, _ = lowered(parse(NESTED), lambda name, n: n == 1 and Defect.UNUSABLE)
    assert schedules(program) == ["stepped", "resident"]


@pytest.mark.parametrize(
    ("defect", "tried"), [(Defect.UNUSABLE, 5), (Defect.TIMEOUT, 2), (Defect.TOO_LONG, 1)]
)
def test_plans_that_would_fail_in_the_same_way_are_skipped(defect, tried):
    program, _ = lowered(cells(64), lambda name, n: "scan" in name and defect)
    assert len(program.rejected) == tried and program.schedules[0].reason == f"attempt {tried}"


def with_source(monkeypatch, source):
    monkeypatch.setattr(candidates, "SOURCES", (source, *candidates.SOURCES))


def test_the_manuals_new_plan_is_taken_and_can_be_rejected(monkeypatch):
    page = (Path(__file__).parents[3] / "docs" / "extending.md").read_text()
    example = re.search(r"## Adding a plan.*?```python\n(.*?)```", page, re.DOTALL)[1]
    exec(example, names := {})
    with_source(monkeypatch, names["halved_plans"])
    function = parse("""func @f(%h0: i64[4], %xs: i64[151, 4]) {
      %last, %ys = scan %t in 151 carries(%h = %h0) xs(%x = %xs) {
        %step = broadcast %t <axes = []> : i64[4]
        %sum = add %x, %h : i64[4]
        %next = sub %step, %sum : i64[4]
        yield carries(%next) ys(%sum)
      } : i64[4], i64[151, 4]
      return %last, %ys
    }""")
    program, stage = lowered(function)
    assert schedules(program) == ["resident"] * 2
    assert program.schedules[0].reason == "it is long"
    assert_same_meaning(stage, function, gradients=False)
    program, stage = lowered(function, lambda name, n: n == 1 and Defect.UNUSABLE)
    assert op_names(stage.ops).count("scan") == 1
    assert [x.plan for x in program.rejected] == ["resident (in two halves)"]


def test_a_bug_in_a_rewrite_is_not_taken_for_a_plan_that_does_not_fit(monkeypatch):
    def broken(loop, machine):
        ir.build.insert(loop)
        return [ir.build.one("neg", [x], x.type.with_shape([7])) for x in loop.results]

    plan = Plan("resident", (Rewrite("broken", broken),), Tiles(()), "")
    with_source(monkeypatch, lambda original: [plan])
    monkeypatch.setattr(type(MACHINE), "exceeded_limit", lambda self, body: "planted")
    with pytest.raises(ir.VerifyError):
        lowered(cells(16))
