"""Runs the GPU check's jobs in worker processes, so that no crash or hang ends the run.

It imports nothing that touches a GPU, and never waits for a worker without a time limit.
"""

from __future__ import annotations

import contextlib
import math
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from multiprocessing.connection import Pipe, wait
from pathlib import Path
from typing import Any

Key = tuple[str, str, str]  # the kind of job, what it runs, and in which way
Result = dict[str, Any]  # a "status", and whatever else the job found

_HEALTHY = "ok", "undecided", "skipped"  # after any other status the worker is replaced
_TURN_SECONDS = 6  # kept back for each job that runs alone
_EXIT_SECONDS = 5  # for killed workers to let go of the GPU


@dataclass(frozen=True)
class Job:
    key: Key
    function: str  # as "module.name"
    args: tuple[Any, ...] = ()
    gigabytes: float = 1  # of the GPU's memory, estimated
    alone: bool = False  # whether nothing else may run meanwhile
    after: Key | None = None  # for a job that runs alone: the job whose worker it takes over


class _Worker:
    """A process of gpu_worker.py. It leads a group, so that its compilers are killed with it."""

    job: Job
    began: float
    due: float

    def __init__(self, log: Path) -> None:
        self.pipe, theirs = Pipe()
        script = Path(__file__).with_name("gpu_worker.py")
        with theirs, log.open("a") as output:
            self.process = subprocess.Popen(
                [sys.executable, "-u", script, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[theirs.fileno()],
                process_group=0,
            )
        self.pipe.send(sys.path)

    def begin(self, job: Job, seconds: float) -> None:
        self.job, self.began = job, time.monotonic()
        self.due = self.began + seconds
        with contextlib.suppress(OSError):  # if it has died, `result` says so
            self.pipe.send((job.key, job.function, job.args, seconds))

    def result(self) -> Result | None:
        """None while the job is running and has time left."""
        try:
            if self.pipe.poll():
                found = self.pipe.recv()
            elif time.monotonic() >= self.due:
                found = {"status": "timed out"}
            else:
                return None
        except (EOFError, OSError):
            found = {"status": "crashed"}
        return found | {"seconds": round(time.monotonic() - self.began, 1)}

    def kill(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.pipe.close()


@dataclass
class Scheduler:
    log: Path  # takes whatever the workers print
    deadline: float  # by `time.monotonic`
    limit: float  # the seconds that one job may take
    workers: int = 1
    gigabytes: float = math.inf  # that the running jobs may take together

    def run(self, jobs: Sequence[Job]) -> Iterator[tuple[Job, Result]]:
        """One result for each job, as it comes. Earlier jobs start first, and those that run alone
        wait for the others, unless that would leave them no time."""
        self._shared = [job for job in jobs if not job.alone]
        self._alone = [job for job in jobs if job.alone]
        self._statuses: dict[Key, str] = {}
        self._kept: dict[Key | None, _Worker] = {}
        self._idle: list[_Worker] = []
        self._living: list[_Worker] = []
        self._dying: list[_Worker] = []
        try:
            while (self._shared or self._ready()) and self._left() > 0:
                yield from self._share()
                yield from self._take_turns()
        finally:
            for worker in [*self._living]:
                self._kill(worker)
            self._bury()
        for job in self._shared + self._alone:
            yield job, {"status": "out of time"}

    def _left(self) -> float:
        return self.deadline - time.monotonic()

    def _ready(self) -> list[Job]:
        return [job for job in self._alone if job.after is None or job.after in self._statuses]

    def _share(self) -> Iterator[tuple[Job, Result]]:
        """Run jobs side by side. Those that are cut short go back to the head of the queue."""
        reserve = min(self._left() / 3, _TURN_SECONDS * len(self._alone))
        running: list[_Worker] = []
        while self._shared or running:
            if (left := self._left() - reserve * bool(self._ready())) <= 0:
                break
            for job in [*self._shared]:
                taken = sum(worker.job.gigabytes for worker in running)
                fits = len(running) < self.workers and taken + job.gigabytes <= self.gigabytes
                if fits or not running:
                    self._shared.remove(job)
                    running.append(self._free_worker())
                    running[-1].begin(job, self.limit)
            soonest = min(worker.due for worker in running) - time.monotonic()
            wait([worker.pipe for worker in running], max(min(soonest, left), 0))
            for worker in [*running]:
                if (result := worker.result()) is not None:
                    running.remove(worker)
                    yield from self._settle(worker, result)
        for worker in reversed(running):
            self._kill(worker)
            self._shared.insert(0, worker.job)

    def _settle(self, worker: _Worker, result: Result) -> Iterator[tuple[Job, Result]]:
        job, status = worker.job, result["status"]
        if status not in _HEALTHY:
            self._kill(worker)
        elif status != "skipped" and any(other.after == job.key for other in self._alone):
            self._kept[job.key] = worker
        else:
            self._idle.append(worker)
        if status == "out of memory" and job.gigabytes < self.gigabytes < math.inf:
            # Its neighbours may be to blame, so it is tried again with fewer, and at last none.
            self._shared.insert(0, replace(job, gigabytes=job.gigabytes + self.gigabytes / 3))
        else:
            self._statuses[job.key] = status
            yield job, result

    def _take_turns(self) -> Iterator[tuple[Job, Result]]:
        for job in self._ready():
            self._bury()
            if (left := self._left()) <= 0:
                return
            self._alone.remove(job)
            before = self._statuses[job.after] if job.after else "ok"
            if before not in ("ok", "undecided"):
                status = "skipped" if before == "skipped" else "not run"
                yield job, {"status": status, "detail": f"the job before it ended as: {before}"}
                continue
            worker = self._kept.pop(job.after, None) or self._free_worker()
            # One hang must leave time for the jobs that follow.
            share = left / min(len(self._alone) + 1, 4)
            worker.begin(job, min(self.limit, share))
            while (result := worker.result()) is None:
                worker.pipe.poll(max(worker.due - time.monotonic(), 0))
            if result["status"] == "timed out" and share < _TURN_SECONDS:
                result["status"] = "out of time"  # that is no sign of a hang
            if result["status"] in _HEALTHY:
                self._kept[job.after] = worker
            else:
                self._kill(worker)
            yield job, result
        for key in self._kept.keys() - {job.after for job in self._alone}:
            self._kill(self._kept.pop(key))

    def _free_worker(self) -> _Worker:
        if self._idle:
            return self._idle.pop()
        self._living.append(_Worker(self.log))
        return self._living[-1]

    def _kill(self, worker: _Worker) -> None:
        worker.kill()
        self._living.remove(worker)
        self._dying.append(worker)

    def _bury(self) -> None:
        """Wait for killed workers to end, but not for one that is stuck in the driver."""
        end = time.monotonic() + _EXIT_SECONDS
        while self._dying:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._dying.pop().process.wait(max(end - time.monotonic(), 0))
