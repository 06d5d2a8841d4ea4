"""Under mode="reduce-overhead", host loops are replayed as CUDA graphs.

The tests that take `device` run against `support.fake_graphs`, and on a GPU if there is one.
"""

import gc
import threading

import pytest
import torch
import torch.nn.functional as F

import tritongrad
from support import fake_graphs, oracle
from support.targets import NEEDS_GPU, rand
from tritongrad.driver.compiled import CompiledFunction
from tritongrad.options import Options
from tritongrad.passes.lower.scheduling import candidates
from tritongrad.passes.lower.scheduling.host_plan import host_plan
from tritongrad.tuning import Tuning

slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def host_loops(monkeypatch):
    """Loops as small as these would be kernels."""
    monkeypatch.setattr(candidates, "SOURCES", [host_plan])


@pytest.fixture
def driver(audit):
    with fake_graphs.installed() as driver:
        yield driver


@pytest.fixture(params=["fake", pytest.param("cuda", marks=NEEDS_GPU)])
def device(request):
    if request.param == "fake":
        request.getfixturevalue("driver")
    with torch.device("cpu" if request.param == "fake" else "cuda") as device:
        yield device


@pytest.fixture
def replays(device, monkeypatch):
    """A list that gains an item at each replay."""
    graph = fake_graphs.Graph if device.type == "cpu" else torch.cuda.CUDAGraph
    seen, replay = [], graph.replay
    monkeypatch.setattr(graph, "replay", lambda self: seen.append(replay(self)))
    return seen


def compile(fn, target="triton", mode="reduce-overhead", tuning=None, **options):
    tuning = Tuning(**{"gpu_min_graph_launches": 1, **(tuning or {})})
    return CompiledFunction(fn, Options(target, fullgraph=True, mode=mode, **options), tuning)


def cell(xs, w):
    h, hs = torch.zeros_like(xs[0]), []
    for x in xs:
        h = torch.tanh(x + h @ w)
        hs.append(h)
    return torch.stack(hs)


def cell_inputs(steps=5, rows=3):
    return rand(steps, rows, 12), rand(12, 12)


def leapfrog(u, pulse):
    previous = torch.zeros_like(u)
    for x in pulse:
        u, previous = u.roll(1, 0).sin() * x - previous, u
    return u, previous


def swapping(a, b, xs):
    c = a * b
    for x in xs:
        a, b, c = b, a, c.flip(0) * x + a
    return a, b, c


def matrix_of_each_step(h, ws):
    previous = ws[0]
    for t in reversed(range(len(ws))):
        h, previous = torch.tanh(h @ ws[t] + h @ previous.T), ws[t]
    return h


def batch_first(xs, w):
    return cell(xs.transpose(0, 1), w).transpose(0, 1)


def nested(h, xs, w):
    for x in xs:
        for y in x:
            h = torch.tanh(h @ w + y)
        h = h.flip(0)
    return h


def table(rows, xs):
    rows = rows.clone()
    for t, x in enumerate(xs):
        rows[t % 3] = rows[(t + 1) % 3].roll(1) * x
    return rows


def convolving(h, xs, w):
    for x in xs:
        h = torch.tanh(F.conv1d(h, w, padding=1) + x)
    return h


PROGRAMS = {
    leapfrog: lambda: (rand(7, 5), rand(5)),
    swapping: lambda: (rand(6), rand(6), rand(5, 6)),
    matrix_of_each_step: lambda: (rand(12, 12), rand(5, 12, 12)),
    batch_first: lambda: (rand(3, 5, 12), rand(12, 12)),
    nested: lambda: (rand(3, 12), rand(5, 4, 3, 12), rand(12, 12)),
    table: lambda: (rand(3, 6), rand(5, 6)),
    convolving: lambda: (rand(2, 12, 9), rand(5, 2, 12, 9), rand(12, 12, 3)),
}
THREE_LAUNCHES = {"gpu_max_graph_launches": 3}


def test_new_tensors_reach_the_graphs_of_an_earlier_call(device, replays):
    compiled = compile(cell)
    oracle.agree(lambda _: compiled, cell, cell_inputs(), cell_inputs())
    assert len(replays) == 4  # one for each forward and each backward


@slow
@pytest.mark.parametrize("fn", PROGRAMS)
def test_loops_agree_with_eager(fn, device, replays):
    """A graph holds only some of the iterations, so it is replayed at several indices."""
    tuning = {"gpu_max_graph_launches": 32 if fn is nested else 3 if fn is leapfrog else 12}
    oracle.agree(lambda fn: compile(fn, tuning=tuning), fn, PROGRAMS[fn](), PROGRAMS[fn]())
    assert len(replays) >= 4


@slow
def test_second_derivatives(device, replays):
    oracle.agree(compile, cell, cell_inputs(), cell_inputs(), order=2)
    assert len(replays) > 4


@slow
def test_half_types_and_checkpoints(device, replays):
    calls = [[x.detach().bfloat16().requires_grad_() for x in PROGRAMS[swapping]()] for _ in "ab"]
    oracle.agree(compile, swapping, *calls)
    assert len(replays) == 4
    oracle.agree(lambda fn: compile(fn, checkpoint="sqrt"), cell, cell_inputs(10), cell_inputs(10))
    assert len(replays) >= 8


def with_gradients(fn, args):
    y = fn(*args)
    return y, *torch.autograd.grad(y.sum(), args)


def test_calls_from_python_do_not_grow_with_the_length(driver, audit):
    calls = []
    for steps in 4, 21:
        compiled, args = compile(cell), cell_inputs(steps)
        with_gradients(compiled, args)
        before = driver.launches + driver.replays + audit.torch_ops.total(), driver.captures
        with_gradients(compiled, args)
        calls.append(driver.launches + driver.replays + audit.torch_ops.total() - before[0])
        assert driver.captures == before[1]
    assert calls[0] == calls[1]
    assert not audit.syncs


@slow
@pytest.mark.parametrize("fn", [cell, batch_first])
def test_a_few_graphs_serve_every_length(fn, driver):
    """`batch_first` has the length in its strides."""
    compiled = compile(fn, dynamic=True)
    shapes = [(n, 9, 12) if fn is cell else (9, n, 12) for n in (7, 2, 3, 4, 5, 6)]
    oracle.agree(lambda _: compiled, fn, *((rand(*shape), rand(12, 12)) for shape in shapes))
    assert driver.captures == 2 * 3  # of 1, 2 and 4 iterations, in each direction


@slow
def test_a_symbolic_length_of_zero_or_one(device, replays):
    def repeated(u, xs):
        for _ in range(len(xs) - 2):
            u = u.flip(0).sin()
        return u

    compiled, u = compile(repeated, dynamic=True), torch.randn(6)
    for xs in map(torch.empty, (5, 2, 3)):
        torch.testing.assert_close(compiled(u, xs), repeated(u, xs))
    assert len(replays) == 3


def test_two_calls_before_one_backward(device, replays):
    (xs, w), (ys, _) = cell_inputs(), cell_inputs()

    def twice(fn):
        return lambda xs, ys, w: fn(xs, w) * fn(ys, w)

    actual = with_gradients(twice(compile(cell)), (xs, ys, w))
    torch.testing.assert_close(actual, with_gradients(twice(cell), (xs, ys, w)))
    assert len(replays) == 4


def test_results_outlive_the_next_call_and_inference_mode(device, replays):
    compiled, calls = compile(leapfrog), [PROGRAMS[leapfrog]() for _ in range(2)]
    with torch.inference_mode():
        first = compiled(*calls[0])
    with torch.no_grad():
        later = [compiled(*args) for args in calls]
        torch.testing.assert_close([first, *later], [leapfrog(*x) for x in (calls[0], *calls)])
    assert len(replays) == 3


@slow
def test_each_replay_draws_anew(device, replays):
    def noisy(u):
        for _ in range(9):
            u = u.roll(1) + torch.rand_like(u)
        return u

    compiled, plain, u = compile(noisy), compile(noisy, mode=None), torch.zeros(8)
    draws = []
    for fn in compiled, plain:
        torch.manual_seed(0)
        draws.append([fn(u), fn(u)])
    torch.testing.assert_close(*draws)
    assert len(replays) == 2
    assert not torch.equal(*draws[0])


@torch.no_grad()
def test_each_stream_has_its_own_graphs(device, replays):
    compiled, args = compile(cell), cell_inputs()
    expected = cell(*args).cpu()
    for stream in 2 * [torch.cuda.Stream(), torch.cuda.Stream()]:
        with torch.cuda.stream(stream):
            torch.testing.assert_close(compiled(*args).cpu(), expected)
    assert len(replays) == 4


def test_another_thread_calls_between_two_replays(driver):
    compiled, results = compile(cell, tuning=THREE_LAUNCHES), []
    ours, theirs = ([x.detach() for x in cell_inputs()] for _ in range(2))

    def interfere():
        if driver.replays == start + 1:
            del driver.before_replay
            thread = threading.Thread(target=lambda: results.append(compiled(*theirs)))
            thread.start()
            thread.join()

    compiled(*ours)
    start, driver.before_replay = driver.replays, interfere
    results.append(compiled(*ours))
    torch.testing.assert_close(results, [cell(*theirs), cell(*ours)])


@torch.no_grad()
def test_inside_a_graph_of_the_users(device, replays):
    compiled, (xs, w) = compile(cell), cell_inputs()
    compiled(xs, w).cpu()
    graph = torch.cuda.CUDAGraph()
    side, main = torch.cuda.Stream(), torch.cuda.current_stream()
    side.wait_stream(main)
    with torch.cuda.stream(side):
        graph.capture_begin()
        y = compiled(xs, w)
        graph.capture_end()
    main.wait_stream(side)
    compiled(*cell_inputs())
    xs.normal_()
    graph.replay()
    torch.testing.assert_close(y, cell(xs, w))
    assert len(replays) == 3


@pytest.mark.parametrize("during", ["capture", "replay"])
@torch.no_grad()
def test_ctrl_c_leaves_nothing_behind(during, driver):
    compiled, args = compile(cell, tuning=THREE_LAUNCHES), cell_inputs()

    def interrupt():
        if torch.cuda.is_current_stream_capturing() if during == "capture" else driver.replays:
            del driver.before_launch, driver.before_replay
            raise KeyboardInterrupt

    driver.before_launch = driver.before_replay = interrupt
    with pytest.raises(KeyboardInterrupt):
        compiled(*args)
    torch.testing.assert_close(compiled(*args), cell(*args))


@slow
@torch.no_grad()
def test_kept_graphs_are_bounded(driver):
    tuning = {"gpu_kept_graph_shapes": 2, "gpu_max_graph_bytes": 20_000}
    compiled = compile(cell, tuning=tuning, dynamic=True)

    def graphs_after(*sizes):
        for rows in sizes:
            args = cell_inputs(4, rows)
            torch.testing.assert_close(compiled(*args), cell(*args))
        return len(driver.graphs)

    assert graphs_after(3, 5, 6, 7) == 2
    assert graphs_after(40, 41) == 1  # two of these would hold too much
    replays = driver.replays
    assert graphs_after(200) == 1
    assert driver.replays == replays
    graphs_after(3, 5)
    compiled = None
    gc.collect()
    assert len(driver.graphs) == 1  # it keeps the stream's pool


@slow
def test_an_unaligned_tensor_is_not_replayed(device, replays):
    compiled, (u, pulse) = compile(leapfrog), (torch.randn(7, 5), torch.randn(6))
    for x in pulse[:5], pulse[1:], pulse[:5]:
        torch.testing.assert_close(compiled(u, x), leapfrog(u, x))
    assert len(replays) == 2


@slow
def test_cpu_tensors_take_the_same_steps_in_the_interpreter():
    oracle.agree(compile, cell, cell_inputs())


def settling(h, w):
    while h.sum() > 1:
        h = h @ w
    return h


def branching(h, w):
    for _ in range(9):
        h = h @ w if h.sum() > 0 else h
    return h


def alternating(h, w):
    for t in range(9):
        h = h @ w if t % 2 else h
    return h


def inverting(h, w):
    for _ in range(9):
        h = torch.linalg.inv(h @ w)
    return h


def sampling(h, w):
    for _ in range(9):
        h = torch.poisson(h @ w)
    return h


def powers(h, w):
    for _ in range(9):
        h = h @ w
    return h


@pytest.mark.parametrize(
    ("fn", "options", "phrase"),
    [
        (powers, {}, "forward is replayed"),
        (settling, {}, "waits for its condition in every iteration"),
        (branching, {}, "waits for a condition in every iteration"),
        (alternating, {}, "needs the iteration's number"),
        (inverting, {}, "may wait for the device"),
        (sampling, {}, "seeds aten.poisson"),
        (powers, {"target": "triton:gfx942"}, "only NVIDIA's"),
        (powers, {"tuning": {"gpu_min_graph_launches": 10}}, "too few launches"),
        (powers, {"tuning": {"gpu_max_graph_bytes": 100}}, "its graph would hold"),
    ],
)
def test_explain_says_why(fn, options, phrase):
    report = tritongrad.explain(compile(fn, **options), torch.ones(12, 12), torch.ones(12, 12))
    assert phrase in " ".join(str(report).split())
    assert ("replay_0(" in report.host["forward"]) == ("is replayed" in phrase)


@pytest.mark.parametrize("mode", [None, "max-autotune-no-cudagraphs"])
def test_no_graph_unless_the_mode_allows_it(mode):
    report = tritongrad.explain(compile(powers, mode=mode), torch.ones(12, 12), torch.ones(12, 12))
    assert "CUDA graph" not in str(report)
    assert "replay_0" not in report.host["forward"]
