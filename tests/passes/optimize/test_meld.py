import math

import pytest
import torch
from torch import nn

import tritongrad
from support.ir_text import assert_same_meaning, check_pass, op_names, parse, run, the_loop
from support.oracle import agree


def program(if_true, if_false):
    return f"""func @f(%flip: bool, %h0: f32[2, 4], %w: f32[4, 4], %v: f32[4, 4], %s: f32[2, 4]) {{
      %last = scan %t in 3 carries(%h = %h0) {{
        %h1 = cond %flip {{
          {if_true}
          yield %a
        }} {{
          {if_false}
          yield %b
        }} : f32[2, 4]
        yield carries(%h1)
      }} : f32[2, 4]
      return %last
    }}""".replace(";", " : f32[2, 4]\n")


PLAIN = "%b = dot %h, %w;"


@pytest.mark.parametrize("flip", [True, False])
@pytest.mark.parametrize(
    ("if_true", "if_false", "branches"),
    [
        ("%x = neg %h; %y = dot %x, %w; %a = neg %y;", PLAIN, 0),
        ("%x = log %s; %y = mul %x, %h; %a = dot %y, %w;", PLAIN, 1),
        ("%x = exp %h; %y = dot %h, %w; %a = mul %x, %y;", "%z = dot %h, %w; %b = sin %z;", 2),
        ("%x = dot %h, %w; %a = tanh %x;", "%y = sub %h, %s; %z = dot %y, %w; %b = tanh %z;", 0),
    ],
)
def test_one_matmul_is_left_and_it_is_in_no_branch(if_true, if_false, branches, flip):
    before = parse(program(if_true, if_false))
    after = run("meld", before)
    names = [op.name for op in the_loop(after).body.ops]
    assert op_names(after.ops).count("dot") == names.count("dot") == 1
    assert names.count("cond") == branches
    # Where its arm is not taken, the slope of the logarithm at zero must reach no gradient.
    assert_same_meaning(after, before, flip=flip, s=1.5 if flip else 0.0)


@pytest.mark.parametrize(
    "if_true", ["%a = dot %h, %v;", "%a = sin %h;", "%x = dot %h, %w; %a = dot %x, %w;"]
)
def test_arms_with_other_matmuls_are_left_alone(if_true):
    check_pass("meld", program(if_true, PLAIN))


class Flow(nn.Module):
    """Integrates forwards or backwards in time, as the order of `ts` says."""

    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(17, 32), nn.Tanh(), nn.Linear(32, 16))

    def field(self, t, y):
        return self.net(torch.cat([y, t.sqrt().expand(len(y), 1)], 1))

    def forward(self, y, ts):
        field = self.field
        if ts[0] > ts[1]:
            ts, field = -ts, lambda t, y: -self.field(-t, y)
        for t, dt in zip(ts[:-1], ts.diff(), strict=True):
            y = y + dt * field(t, y)
        return y


@pytest.mark.slow
def test_a_wrapped_function_costs_no_second_copy(target):
    y, ts = torch.randn(4, 16, requires_grad=True), torch.linspace(0.1, math.pi, 10)
    calls = [(y, times.requires_grad_()) for times in (ts.flip(0), ts)]
    agree(target.compile, Flow(), *calls)
    report = tritongrad.explain(tritongrad.compile(Flow(), target="triton:sm_90"), y, ts)
    assert str(report.stages["meld"]).count(" dot ") == 2
    assert "stepped" not in {x.schedule for x in report.schedules}
