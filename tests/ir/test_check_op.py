"""The IR's `check`: it raises on every target, wherever it stands, and no pass loses it."""

import pytest
import torch

from support.raising import WITHOUT_A_GPU, raises
from tritongrad import targets
from tritongrad.driver.executable import Executable
from tritongrad.driver.program_store import Compiler
from tritongrad.ir import host, parse, to_text, verify
from tritongrad.tuning import Tuning

CHECK = 'check %ok <error = "ValueError", message = "not positive"> loc(#0:3)'


def program(body):
    head = 'tritongrad.ir version 1\n#0 = "model.py"\nfunc @f(%n: i64, %xs: f32[%n, 5]) {\n'
    zeros = "%zeros = constant <value = 0.0> : f32[5]\n%zero = constant <value = 0.0> : f32\n"
    return parse(head + zeros + body.replace("CHECK", CHECK) + "\n}")


PLACES = {
    "alone": """
        %all = broadcast %zero <axes = []> : f32[%n, 5]
        %ok = lt %all, %xs : bool[%n, 5]
        CHECK
        return""",
    "on a reduction": """
        %least = reduce %xs <kind = "min", axes = [0, 1]> : f32
        %ok = lt %zero, %least : bool
        CHECK
        %y = log %xs : f32[%n, 5]
        return %y""",
    "in a scan": """
        %last = scan %t in %n carries(%h = %zeros) xs(%x = %xs) {
          %next = add %h, %x : f32[5]
          %ok = lt %h, %next : bool[5]
          CHECK
          yield carries(%next)
        } : f32[5]
        return %last""",
    "in a scan that nothing reads": """
        scan %t in %n xs(%x = %xs) {
          %ok = lt %zeros, %x : bool[5]
          CHECK
          yield
        }
        return""",
    "on a sum across a scan's state": """
        %last = scan %t in %n carries(%h = %zeros) xs(%x = %xs) {
          %next = add %h, %x : f32[5]
          %step = sub %next, %h : f32[5]
          %least = reduce %step <kind = "min", axes = [0]> : f32
          %ok = lt %zero, %least : bool
          CHECK
          yield carries(%next)
        } : f32[5]
        return %last""",
    "in a branch": """
        %least = reduce %xs <kind = "min", axes = [0, 1]> : f32
        %bad = lt %least, %zero : bool
        %ok = not %bad : bool
        cond %bad { CHECK yield } { yield }
        return""",
    "in a while that only the check would end": """
        %least = reduce %xs <kind = "min", axes = [0, 1]> : f32
        %go = constant <value = true> : bool
        %ten = constant <value = 10.0> : f32
        %trips, %ended, %total = while %t carries(%running = %go, %sum = %zero) {
          %next = add %sum, %least : f32
          %ok = lt %sum, %next : bool
          CHECK
          %again = lt %next, %ten : bool
          yield carries(%again, %next)
        } : i64, bool, f32
        return %total""",
}


def executable(function, target, device="cpu"):
    device = torch.device(device)
    compiler = Compiler(function, targets.choose(target, device, Tuning()), device)
    return Executable(compiler.passes.prepare(function), compiler)


@WITHOUT_A_GPU
@pytest.mark.parametrize("place", PLACES)
def test_a_check_raises_only_if_an_element_is_false(target, place):
    function, xs = program(PLACES[place]), torch.ones(7, 5)
    verify(function)
    assert to_text(parse(to_text(function))) == to_text(function)
    run = executable(function, target.name, xs.device)
    run([7, xs])
    xs[6, 4] = -1
    with raises(ValueError, "not positive at model.py:3"):
        run([7, xs])


@pytest.mark.parametrize("place", [place for place in PLACES if "scan" in place])
def test_a_loop_with_a_check_is_one_kernel_and_the_host_does_not_wait(place):
    planned = (
        executable(program(PLACES[place]), "triton:sm_90")
        .program(["int", "dense"], [7])
        .program.lowered
    )
    kinds = [type(statement) for statement, _ in host.walk(planned.body)]
    assert kinds.count(host.Launch) == 1
    assert set(kinds) <= {host.Allocate, host.Launch, host.Free}


def test_the_host_checks_sizes_itself(target):
    body = """
        %three = constant <value = 3> : i64
        %ok = lt %three, %n : bool
        CHECK
        return"""
    xs = torch.ones(4, 5)
    run = executable(program(body), target.name, xs.device)
    run([4, xs])
    with pytest.raises(ValueError, match="not positive"):
        run([3, xs[:3]])
