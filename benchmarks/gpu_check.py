"""Check every program against eager on a GPU, time it beside its peers, and write a table and a
chart. It runs from a checkout, on the installed torch and triton.

Contenders run one at a time in a child process, so that a crash or a hang does not end the run.
"""

from __future__ import annotations

import argparse
import itertools
import math
import multiprocessing
import sys
import time
import traceback
from collections.abc import Iterator, Mapping, Sequence
from multiprocessing.connection import Connection
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import torch
import triton
from gpu_peers import CONTENDERS, Result, Unavailable, measure
from peers import table

import programs

Task = tuple[str, str]  # a program and a contender
Outcome = Result | str  # or why there is none

TOLERANCE = {"tiny": 1e-4, "cpu": 1e-2, "gpu": 1e-2}
# Groups of contenders, and the share of the time by which each must have finished.
_ROUNDS = [
    (["tritongrad", "eager", "tritongrad, graphed", "eager, graphed", "nn.LSTM"], 0.65),
    (["JAX"], 0.8),
    (["Inductor"], 1.0),
]
_COMPILERS = "JAX", "Inductor"
_START_SECONDS = 10  # of a child, which imports torch


def _work(pipe: Connection, tasks: Sequence[Task], size: str, device: str) -> None:
    for name, contender in tasks:
        try:
            pipe.send(measure(contender, name, size, device))
        except Unavailable:
            pipe.send("")
        except Exception:
            traceback.print_exc()
            return  # the device may be in no state to go on


def run(tasks: list[Task], size: str, device: str, deadline: float) -> Iterator[Outcome]:
    """An outcome for each task, in order. None may take over half the time that is left."""
    context = multiprocessing.get_context("spawn")
    while tasks and deadline - time.monotonic() > _START_SECONDS:
        ours, theirs = context.Pipe(duplex=False)
        child = context.Process(target=_work, args=(theirs, tasks, size, device))
        child.start()
        theirs.close()
        try:
            while tasks:
                allowed, tasks = (deadline - time.monotonic()) / min(len(tasks), 2), tasks[1:]
                if not ours.poll(max(allowed, 0)):
                    yield "out of time"
                    break
                yield ours.recv()
        except EOFError:
            yield "failed"
        finally:
            child.kill()
            child.join()
    yield from ["out of time"] * len(tasks)


def _cell(outcome: Outcome) -> str:
    return outcome if isinstance(outcome, str) else f"{outcome.milliseconds:.3g}"


def speed_up(outcomes: Mapping[Task, Outcome], name: str, peers: Sequence[str]) -> float | None:
    """Over the fastest of `peers`."""
    ours, theirs = outcomes[name, "tritongrad"], [outcomes[name, peer] for peer in peers]
    times = [x.milliseconds for x in theirs if isinstance(x, Result)]
    return min(times) / ours.milliseconds if times and isinstance(ours, Result) else None


def report(outcomes: Mapping[Task, Outcome], names: Sequence[str]) -> str:
    rows = []
    for name in names:
        ours = outcomes[name, "tritongrad"]
        ratios = (speed_up(outcomes, name, peers) for peers in (["eager"], _COMPILERS))
        rows.append(
            [
                f"`{name}`",
                f"{ours.error:.0e}" if isinstance(ours, Result) else "",
                *(_cell(outcomes[name, contender]) for contender in CONTENDERS),
                *("" if ratio is None else f"{ratio:.3g}" for ratio in ratios),
            ]
        )
    return table(["Program (ms)", "Error", *CONTENDERS, "Over eager", "Over compilers"], rows)


def chart(outcomes: Mapping[Task, Outcome], names: Sequence[str], title: str) -> str:
    """Bars on a logarithmic scale, as SVG: a plotting library may not be installed."""
    series = {"eager": (["eager"], "#4477aa"), "the best compiler": (_COMPILERS, "#ee7733")}

    def x(ratio: float) -> float:
        return 340 + 100 * min(max(math.log10(ratio), -2), 3)

    def text(left: float, top: float, words: str, more: str = "") -> str:
        return f'<text x="{left:.0f}" y="{top}" {more}>{words}</text>'

    height = 90 + 36 * len(names)
    parts = ['<rect width="100%" height="100%" fill="white"/>', text(10, 20, title)]
    for ratio in (0.01, 0.1, 1, 10, 100, 1000):
        parts.append(f'<path d="M{x(ratio):.0f} 50V{height - 30}" stroke="#ccc"/>')
        parts.append(text(x(ratio), height - 14, f"{ratio:g}x", 'text-anchor="middle"'))
    parts += [text(10, 76 + 36 * row, name) for row, name in enumerate(names)]
    for i, (label, (peers, colour)) in enumerate(series.items()):
        parts.append(text(140 + 160 * i, 42, f"Speed-up over {label}", f'fill="{colour}"'))
        for row, name in enumerate(names):
            if ratio := speed_up(outcomes, name, peers):
                top, (left, right) = 58 + 36 * row + 14 * i, sorted([x(1), x(ratio)])
                bar = f'x="{left:.0f}" y="{top}" width="{right - left:.0f}" height="12"'
                parts += [
                    f'<rect {bar} fill="{colour}"/>',
                    text(right + 4, top + 10, f"{ratio:.3g}"),
                ]
    frame = f'width="700" height="{height}" font-family="sans-serif" font-size="12"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {frame}>', *parts, "</svg>\n"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=[*programs.SIZES], help="programs to run")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--size", choices=TOLERANCE, help='"gpu" on a GPU, and else "tiny"')
    parser.add_argument("--skip", nargs="*", default=[], choices=_COMPILERS)
    parser.add_argument("--seconds", default=440, type=float, help="the time allowed, in all")
    parser.add_argument("--output", default=Path("build/bench"), type=Path)
    options, start = parser.parse_args(), time.monotonic()
    names, device = options.names, options.device
    size = options.size or ("tiny" if device == "cpu" else "gpu")
    where = "No GPU: Triton's interpreter, whose times mean nothing"
    if device != "cpu":
        where = torch.cuda.get_device_name(device)
    title = (
        f"{where}. Size {size}, float32, torch {torch.__version__}, Triton {triton.__version__}."
    )
    print(title, flush=True)

    outcomes: dict[Task, Outcome] = dict.fromkeys(itertools.product(names, CONTENDERS), "")
    for contenders, share in _ROUNDS:
        tasks = [(name, x) for name in names for x in contenders if x not in options.skip]
        found = run(tasks, size, device, start + share * options.seconds)
        for task, outcome in zip(tasks, found, strict=True):
            if isinstance(outcome, Result) and not outcome.error <= TOLERANCE[size]:
                outcome = f"wrong by {outcome.error:.0e}"
            outcomes[task] = outcome
            if outcome:
                print(f"{', '.join(task)}: {_cell(outcome)}", flush=True)

    text = f"{title}\n\n{report(outcomes, names)}\n"
    print(f"\n{text}")
    options.output.mkdir(parents=True, exist_ok=True)
    (options.output / "gpu-check.md").write_text(text)
    (options.output / "gpu-check.svg").write_text(chart(outcomes, names, title))
    ours = {task: x for task, x in outcomes.items() if task[1].startswith("tritongrad")}
    failures = [f"{', '.join(task)}: {x}" for task, x in ours.items() if x and isinstance(x, str)]
    if failures:
        sys.exit("\n".join(failures))


if __name__ == "__main__":
    main()
