"""Ctrl-C stops a `while` that never ends, in a compiled kernel."""

import contextlib
import itertools
import signal
import subprocess
import sys
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import ptx_run
from support import kernel_audit
from support.targets import NEEDS_GPU, TRITON
from tritongrad.runtime import host_code, interrupts
from tritongrad.runtime.launch import Launcher


def settle(x):
    """After a NaN this never ends."""
    while not (x.abs().sum() < 1):
        x = x * 0.995
    return x


def settle_each(xs):
    h = xs[0]
    for x in xs:
        h = settle(h + x)
    return h


@pytest.fixture
def gpu(monkeypatch, interruptible):
    """A thread that executes PTX stands in for a stream. The host's own code is as on a GPU.

    At its third look at a running kernel, the host receives SIGINT.
    """
    thread, launched, looks = ThreadPoolExecutor(1), [], itertools.count(1)

    def is_done():
        if not launched[-1].done() and next(looks) == 3:
            signal.raise_signal(signal.SIGINT)
        return launched[-1].done() and launched[-1].result() is None  # which raises its faults

    stream = types.SimpleNamespace(
        synchronize=lambda: launched[-1].result(),
        record_event=lambda: types.SimpleNamespace(query=is_done),
    )
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: stream)
    monkeypatch.setattr(torch.cuda, "Stream", lambda *args, **kwargs: object())
    monkeypatch.setattr(torch.cuda, "stream", contextlib.nullcontext)
    monkeypatch.setattr(torch.Tensor, "pin_memory", torch.Tensor.clone)
    monkeypatch.setattr(host_code, "interruptible", interrupts.watching)
    monkeypatch.setattr(interrupts, "_flags", interrupts._OwnFlags())

    def launch(launcher, *args):
        launched.append(thread.submit(launcher.dispatch, *args))
        if not launcher.source.stop_flag:
            launched[-1].result()

    with thread, ptx_run.executing(schedules=ptx_run.SCHEDULES[:1]):
        monkeypatch.setattr(Launcher, "interpret", launch)
        yield


@pytest.mark.parametrize("fn", [settle, settle_each])
def test_sigint_stops_the_kernel_and_the_next_call_is_right(fn, gpu):
    compiled, x = TRITON.compile(fn), torch.ones(20, 64)
    with pytest.raises(KeyboardInterrupt):
        compiled(x * torch.nan)
    torch.testing.assert_close(compiled(x), fn(x))


def test_a_handler_that_does_not_raise_leaves_the_loop_running(gpu):
    received, x = [], torch.ones(20, 64)
    before = signal.signal(signal.SIGINT, lambda *args: received.append(args))
    try:
        y = TRITON.compile(settle)(x)  # 1,428 iterations, so it looks at its flag
    finally:
        signal.signal(signal.SIGINT, before)
    assert len(received) == 1
    torch.testing.assert_close(y, settle(x))


def test_a_kernel_seldom_looks_at_its_flag():
    with kernel_audit.watch() as audit:
        TRITON.compile(settle)(torch.full((20, 64), 30.0))  # 2,106 iterations
    assert sum(x.longest_warp.atomics for x in audit.launches) == 2


@NEEDS_GPU
def test_sigint_on_cuda():
    script = """if True:
        import os, signal, threading, torch, tritongrad
        from test_interrupts import settle
        signal.signal(signal.SIGINT, signal.default_int_handler)
        compiled, x = tritongrad.compile(settle, fullgraph=True), torch.ones(20, 64, device="cuda")
        compiled(x)
        threading.Timer(1, os.kill, (os.getpid(), signal.SIGINT)).start()
        try:
            compiled(x * torch.nan).cpu()
        except KeyboardInterrupt:
            torch.testing.assert_close(compiled(x), settle(x))
            print("stopped")
    """
    command = [sys.executable, "-c", f"import sys; sys.path[:0] = {sys.path!r}\n{script}"]
    assert subprocess.check_output(command, text=True, timeout=120) == "stopped\n"
