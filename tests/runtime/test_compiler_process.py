"""The process that runs Triton's compiler: shared, replaced when it ends, and never left behind."""

import os
import signal
import sys
import threading

import pytest

from tritongrad.runtime import compiler_process
from tritongrad.runtime.compiler_failures import CompilerFailure

# It speaks as the real one does, and starts at once. A job's source is Python that it runs.
STUB = """
import os, subprocess, sys, time
from multiprocessing.connection import Connection
connection = Connection(int(sys.argv[1]))
while True:
    job, environment, seconds = connection.recv()
    connection.send("started")
    exec(job["source"])
    connection.send(("compiled", (os.getpid(), {})))
"""


@pytest.fixture(autouse=True)
def stub(monkeypatch):
    compiler_process.stop()
    monkeypatch.setattr(compiler_process, "_COMMAND", [sys.executable, "-S", "-c", STUB])
    yield
    compiler_process.stop()


def run(source="", seconds=60):
    """The id of the process that ran `source`."""
    job = compiler_process.Job(source, "", "kernel", [], [], {}, "sm_90", 32)
    return compiler_process.compile(job, {}, seconds).shared_bytes


def is_gone(pid):
    return not os.path.exists(f"/proc/{pid}")


def test_one_process_serves_every_job_until_it_exits():
    first = run()
    assert run() == first != os.getpid()
    os.kill(first, signal.SIGTERM)  # as if it had been idle
    os.waitid(os.P_PID, first, os.WEXITED | os.WNOWAIT)
    assert run() != first and is_gone(first)


def test_no_job_is_written_to_a_process_that_has_exited():
    """That would end a script that has given SIGPIPE its default action."""
    os.kill(first := run(), signal.SIGTERM)
    os.waitid(os.P_PID, first, os.WEXITED | os.WNOWAIT)
    received = []
    before = signal.signal(signal.SIGPIPE, lambda *args: received.append(args))
    try:
        run()
    finally:
        signal.signal(signal.SIGPIPE, before)
    assert not received


def test_the_process_starts_in_the_environment_of_its_job(monkeypatch):
    """With this variable set at its import, Triton can compile no call of `tl.sum`."""
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    assert run("assert 'TRITON_INTERPRET' not in os.environ")


def test_a_frozen_application_is_not_started_again(monkeypatch):
    monkeypatch.setattr(sys, "frozen", True, raising=False)
    with pytest.raises(compiler_process.CannotCompile, match="no Python interpreter"):
        run()


@pytest.mark.parametrize(("name", "would_recur"), [("SIGHUP", False), ("SIGSEGV", True)])
def test_only_the_compilers_own_crash_would_recur(name, would_recur):
    no_core = "import resource; resource.setrlimit(resource.RLIMIT_CORE, (0, 0))"
    number = int(getattr(signal, name))
    with pytest.raises(CompilerFailure, match="crashes") as failure:
        run(
            f"{no_core}; import signal; signal.signal({number}, signal.SIG_DFL)"
            f"; os.kill(os.getpid(), {number})"
        )
    assert failure.value.would_recur == would_recur


def test_a_job_that_never_ends_is_stopped_with_the_programs_that_it_started(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    reader, first = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), run()
    run(f"subprocess.Popen(['sleep', '600'], stdout=open({str(pipe)!r}, 'w'))")
    with pytest.raises(CompilerFailure, match=r"within 0\.1 s") as failure:
        run("time.sleep(600)", seconds=0.1)
    os.set_blocking(reader, True)
    assert failure.value.is_timeout and is_gone(first)
    assert os.read(reader, 1) == b""  # `sleep` no longer holds the other end
    os.close(reader)


def test_ctrl_c_stops_the_job_and_the_next_gets_its_own_answer(interruptible):
    first = run()
    with pytest.raises(KeyboardInterrupt):
        run("os.kill(os.getppid(), 2); time.sleep(600)")
    assert is_gone(first) and run() != first


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_starts_its_own_and_leaves_the_parents_alone():
    first = run()
    if not (child := os.fork()):
        status = 1
        try:
            status = int(run() == first)
            compiler_process.stop()
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0 and run() == first


def test_the_process_outlives_the_thread_that_started_it():
    found = []
    thread = threading.Thread(target=lambda: found.append(run()))
    thread.start()
    thread.join()
    assert found == [run()]
