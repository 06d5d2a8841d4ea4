"""A program makes the host wait for the device only where eager would, and `explain` says where."""

import random

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import tritongrad
from support import kernel_audit, oracle
from support.samples import programs
from support.targets import NEEDS_GPU, TRITON, Target, rand
from tritongrad.ir.splitmix import hash_integers, hash_tensors

STEPS = [n / 100 for n in range(1, 18)]


def waits(fn, *args, **options):
    report = tritongrad.explain(TRITON.compile(fn, **options), *args)
    return [(x.what, x.direction, x.in_host_loop) for x in report.waits]


def stepped(test):
    """An extern keeps the loop on the host."""

    def fn(xs):
        h = xs[0]
        for t in range(len(xs)):
            h = torch.lgamma(h.square() + 2) + xs[t]
            if test(t, h):
                h = torch.digamma(h.square() + 1)
        return h

    return fn


TESTS_OF_THE_COUNTER = {
    "parity": lambda t, h: t % 2 == 0,
    "below zero": lambda t, h: (t - 7) // 3 % 2 != 0,
    "a range": lambda t, h: 2 < t <= 9 and not abs(t - 5) < 2,
    "a float": lambda t, h: t * 0.1 > 0.45,
    "a remainder": lambda t, h: t > 4 and t % 3 == 0,
    "a size": lambda t, h: t >= len(h) * 2,
}


@pytest.mark.parametrize("name", TESTS_OF_THE_COUNTER)
def test_the_host_decides_a_branch_on_its_own_counter(name):
    fn, xs, dynamic = stepped(TESTS_OF_THE_COUNTER[name]), rand(20, 3), name == "a size"
    report = tritongrad.explain(TRITON.compile(fn, dynamic=dynamic), xs)
    assert [s.kind for s in report.schedules if s.schedule == "stepped"].count("cond") == 2
    assert not report.waits
    with kernel_audit.interpreting() as audit:
        y = TRITON.compile(fn, dynamic=dynamic)(xs)
        actual = y, *torch.autograd.grad(y.sum(), xs)
    assert audit.syncs == 0
    torch.testing.assert_close(actual, (y := fn(xs), *torch.autograd.grad(y.sum(), xs)))


def test_a_branch_on_a_tensor_is_listed():
    found = waits(stepped(lambda t, h: h.sum() > 0), rand(20, 3))
    assert found == [("the condition", "forward", True), ("the condition", "backward", True)]


def sample(logits, w):
    tokens = []
    for _ in range(20):
        tokens.append(logits.softmax(1).multinomial(1)[:, 0])
        logits = logits + w[tokens[-1]]
    return torch.stack(tokens), logits


def test_a_random_extern_is_seeded_without_a_wait():
    args = rand(3, 5), rand(5, 5)
    assert not waits(sample, *args)
    torch.manual_seed(0)
    expected = Target("reference").compile(sample)(*args)
    torch.manual_seed(0)
    with kernel_audit.watch() as audit:
        actual = (compiled := TRITON.compile(sample))(*args)
        actual[1].sum().backward()
        assert not torch.equal(compiled(*args)[0], actual[0])
    assert audit.syncs == 0
    torch.testing.assert_close(actual, expected)


def test_the_hosts_hash_is_the_kernels():
    draw = random.Random(0)
    pairs = [(draw.getrandbits(64) - 2**63, draw.getrandbits(20)) for _ in range(50)]
    assert [hash_integers(*pair) for pair in pairs] == hash_tensors(*torch.tensor(pairs).T).tolist()


def test_a_while_is_waited_for_once():
    args = programs.arguments(programs.newton, 5, 4, 6)
    assert waits(programs.newton, *args) == [("the trip count", "forward", False)]
    with torch.no_grad():
        assert waits(programs.newton, *args) == [("the end of the while", "forward", False)]
        text = str(TRITON.explain(programs.newton, *args))
    assert "other waits    1: the end of the while at " in text


@pytest.mark.parametrize("policy", ["auto", "sqrt", 3])
def test_a_counted_loop_is_never_waited_for(policy):
    args = programs.arguments(programs.gated, 20, 4, 6)
    assert not waits(programs.gated, *args, checkpoint=policy)


def test_what_goes_back_to_the_host_is_listed():
    def fn(x, scale, calls):
        count = 0
        for row in x:
            count += 1 if row.sum() > 0 else 0
        calls += 1
        return x * scale, scale * 2, count

    args = torch.ones(20, 3, device="meta"), torch.ones((), requires_grad=True), torch.zeros(())
    assert [what for what, *_ in waits(fn, *args)] == [
        *("a result on the CPU", "a Python number"),
        *("a write to a CPU tensor", "the gradient of a CPU tensor"),
    ]


def over_python_numbers(x, scale):
    for dt in STEPS:
        x = x + scale * dt * x.sin()
    return x


class Copies(TorchDispatchMode):
    """Counts the copies from the CPU to another device."""

    count = 0

    @classmethod
    def ignore_compile_internals(cls):
        return True  # or else the original function would run

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func is torch.ops.aten._to_copy.default:
            self.count += args[0].is_cpu and not result.is_cpu
        return result


def test_tables_move_once_and_scalars_go_by_value(monkeypatch):
    """The meta device stands in for a GPU, on which each such copy would wait."""
    monkeypatch.setattr("tritongrad.runtime.launch.Launcher._launch", lambda *args: None)
    compiled = TRITON.compile(over_python_numbers)
    args = torch.ones(8, device="meta"), torch.tensor(0.5)
    compiled(*args)
    with Copies() as copies:
        assert compiled(*args).is_meta and copies.count == 0
        args[1].to("meta")
    assert copies.count == 1


def over_a_cpu_tensor(x, dts):
    for dt in dts:
        x = x + dt * x.sin()
    return x


ON_CUDA = {  # a function, and what makes its arguments
    "numbers": (over_python_numbers, lambda: (rand(8).cuda(), torch.tensor(0.5))),
    "a CPU tensor": (over_a_cpu_tensor, lambda: (rand(8).cuda(), torch.tensor(STEPS))),
    "a branch": (stepped(TESTS_OF_THE_COUNTER["parity"]), lambda: (rand(20, 3).cuda(),)),
    "draws": (lambda *args: sample(*args)[1], lambda: (rand(3, 5).cuda(), rand(5, 5).cuda())),
}


@NEEDS_GPU
@pytest.mark.parametrize("name", ON_CUDA)
def test_torch_sees_no_wait_on_cuda(name):
    fn, args = ON_CUDA[name][0], ON_CUDA[name][1]()
    compiled = TRITON.compile(fn)
    torch.autograd.grad(compiled(*args).sum(), args[0])
    torch.cuda.set_sync_debug_mode("error")
    try:
        torch.autograd.grad(compiled(*args).sum(), args[0])
    finally:
        torch.cuda.set_sync_debug_mode("default")


@NEEDS_GPU
@pytest.mark.parametrize("name", [name for name in ON_CUDA if name != "draws"])
def test_a_counted_loop_fits_a_cuda_graph(name):
    fn, args = ON_CUDA[name][0], [x.detach() for x in ON_CUDA[name][1]()]
    compiled = TRITON.compile(fn)
    compiled(*args)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = compiled(*args)
    args[0].mul_(0.5)
    graph.replay()
    oracle.assert_same(y, fn(*args), "the replay")
