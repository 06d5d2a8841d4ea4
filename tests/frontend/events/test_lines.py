"""`print`, a logger and `warnings.warn` show what eager shows, in order, and keep the loop.

PYTEST_DONT_REWRITE, or the messages of eager code would be pytest's.
"""

import contextlib
import io
import logging
import sys
import warnings

import pytest
import torch

import tritongrad
from support import events
from support.events import log, steps
from support.targets import Target

REFERENCE = Target("reference")


@pytest.fixture(autouse=True)
def logging_on():
    log.setLevel(logging.INFO)


def formats(xs):
    print("start", xs.shape, len(xs), sep="|")
    h = xs[0]
    for t, x in enumerate(xs):
        h = h + x
        if t % 5 == 0:
            loss = h.sum().detach()
            print(f"{t}: {loss.item():.3f} {loss:+.1e} {loss} {loss.item()!r:>8}")
            print("%3d %s %.2f" % (t, "and", loss), f"{t:5d}|{loss:8e}")  # noqa: UP031
            print("step " + str(t), t / 4, t > 3, {"loss": float(loss)}, end=";\n")
            print(round(loss.item() / 3, 2), f"{h[0].tolist()}", h.detach().numpy())
    print("done", (xs * 2).tolist())
    return h


def tensors(xs):
    h = xs[0] * 1
    for t, x in enumerate(xs):
        h = h * 0.5 + x
        if h.sum() > 3:
            print(h, x, xs[t], [h.detach(), (h > 0).sum()], h.half().data, file=sys.stderr)
    print(h, xs)
    return h


def written_afterwards(xs):
    h, seen = torch.zeros(2, 3), [0, 0]
    for t in reversed(range(len(xs))):
        seen[1] = t
        print(h, seen)
        h += xs[t].detach()
        seen[0] += 1
    return h


def in_a_while(xs):
    h, k = xs.sum(0), 0
    while h.abs().max() > 0.01:
        h, k = h / 2, k + 1
        sys.stdout.write(f"\r{k} {h.max():.4f}")
        sys.stdout.flush()
    return h


def nested(xs):
    h = xs[0]
    for t, x in enumerate(xs):
        print("outer", t)
        for i, row in enumerate(x):
            if row.sum() > 0.5:
                print(" inner", t, i)
        h, k = h + x * 64, 0
        while h.abs().max() > 1:
            h, k = h / 2, k + 1
            print("  halved", k, h[0, 0].item())
        print("end", t)
    return h


def many_in_a_branch(xs):
    h = xs[0]
    if xs.sum() > 0:
        for k in range((xs > 0).sum()):
            h = h + 1
            print(k)
    return h


def say(message, *values):
    log.info(message, *values, stacklevel=2)


def logged(xs):
    h = xs[0]
    for t, x in enumerate(xs):
        h = h + x
        log.debug(f"never {h}")
        if t % 4 == 0:
            log.info("step %d: %.3f %s", t, h.sum().item(), h.detach())
            message = f"[{t:03d}]"
            say(message + " %s", "by a helper")
        if h.sum() > 6:
            log.log(logging.WARNING, "large: %(sum)s", {"sum": h.sum().item()})
    return h


def warned(xs):
    h = xs[0]
    for t, x in enumerate(xs):
        h = h + x
        if h.sum() > 6:
            warnings.warn("large at iteration %d" % t, RuntimeWarning)  # noqa: B028, UP031
            break
    else:
        warnings.warn(UserWarning(f"still {h.sum():.2f}"), stacklevel=2)
    return h


def put_together(xs):
    total = 0
    for t, x in enumerate(xs):
        line = f"{t} {'up' if x.sum() > 1.5 else 'down'} from {total!r}"
        total = total + x.sum()
        if total > 9:
            line += f", beyond 9 by {total - 9:.2f}"
        print(line, f"{x[0].detach()}" if t % 2 else "even")
    return total


def before_an_error(xs):
    h = xs[0]
    for t, x in enumerate(xs):
        print("before", t)
        if x.isnan().any():
            log.error("NaN in row %d", t)
            raise ValueError("NaN")
        print("after", t)
        h = h + x
    print("never after an error")
    return h


QUICK = formats, logged, warned, before_an_error
SLOW = [*(tensors, written_afterwards, in_a_while, nested, many_in_a_branch), *(put_together,)]


@pytest.mark.parametrize("fn", events.cases(QUICK, SLOW))
def test_lines_are_those_of_eager(fn):
    calls = steps(nan_at=7 if fn is before_an_error else None), steps(3), (steps(21)[0].detach(),)
    assert all(text for text, _ in events.agree(REFERENCE, fn, *calls, loops=1))


@pytest.mark.slow_kernels
@pytest.mark.parametrize("fn", [tensors, nested])
def test_kernels_return_what_the_lines_show(target, fn):
    events.agree(target, fn, steps(), loops=1)


@pytest.mark.slow
@pytest.mark.parametrize("checkpoint", ["sqrt", "state", 3])
def test_recomputation_prints_nothing(checkpoint):
    for fn in (logged, in_a_while):
        events.agree(REFERENCE, fn, steps(), checkpoint=checkpoint)


def test_a_line_under_a_condition_keeps_the_rows_of_a_kernel_independent():
    def fn(xs, w):
        h = xs[0]
        for t in range(len(xs)):
            h = torch.tanh(h @ w + xs[t])
            if t % 100 == 0:
                print(f"{t}: {(h - xs[t]).norm().item():.3f}")
            if h.isnan().any():
                warnings.warn("NaN", stacklevel=1)
        return h

    args = torch.empty(200, 2048, 32), torch.empty(32, 32, requires_grad=True)
    report = tritongrad.explain(
        tritongrad.compile(fn, target="triton:sm_90", fullgraph=True), *args
    )
    assert [x.schedule for x in report.schedules] == ["resident"] * 2


def test_explain_and_retries_print_nothing(capsys):
    def unrolls(xs):
        print("once")
        for t in range(len(xs)):
            xs = xs * {"1": 2}.get(f"{t}", 1)
        return xs

    assert REFERENCE.explain(unrolls, *steps()).unrolled
    assert not capsys.readouterr().out
    events.agree(REFERENCE, unrolls, steps())


def test_a_logger_that_is_switched_on_later_logs():
    compiled = REFERENCE.compile(logged)
    for level in (logging.ERROR, logging.INFO, logging.ERROR, logging.DEBUG):
        log.setLevel(level)
        assert events.outcome(compiled, steps())[0] == events.outcome(logged, steps())[0]


def test_only_a_line_with_values_or_conditions_makes_the_host_wait():
    def waits(fn):
        compiled = tritongrad.compile(fn, target="triton:sm_90", fullgraph=True)
        return [x.what for x in tritongrad.explain(compiled, *steps()).waits]

    assert waits(logged) == ["the lines to show"]
    log.setLevel(logging.ERROR)
    assert waits(logged) == waits(lambda xs: print("fixed") or xs * 2) == []


def test_each_call_prints_to_the_file_that_it_is_given():
    compiled = REFERENCE.compile(lambda x, file: print(x.sum().item(), file=file))
    for value in (1.0, 2.0):
        compiled(torch.tensor([value]), file := io.StringIO())
        assert file.getvalue() == f"{value}\n"
    assert compiled._compiles == 1


def reads_back(x, file):
    print("line", file=file)
    return x * len(file.getvalue())


def redirects(x, file):
    with contextlib.redirect_stdout(file):
        print(x)
    return x


@pytest.mark.parametrize("fn", [reads_back, redirects])
def test_a_line_that_cannot_wait_is_refused(fn):
    with pytest.raises(tritongrad.CaptureError):
        REFERENCE.compile(fn)(torch.ones(2), io.StringIO())


def test_a_warning_that_is_an_error_reaches_its_handler():
    def careful(xs):
        try:
            return warned(xs)
        except RuntimeWarning:
            return xs[1]

    with warnings.catch_warnings(action="ignore"):
        warnings.simplefilter("error", RuntimeWarning)
        with pytest.raises(RuntimeWarning, match="large at"):
            REFERENCE.compile(warned)(*steps())
        assert torch.equal(tritongrad.compile(careful, target="reference")(*steps()), steps()[0][1])
