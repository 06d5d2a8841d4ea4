"""The CPU target beside its peers. It writes a table and a chart, which docs/cpu.md shows."""

from __future__ import annotations

import argparse
import ctypes
import importlib.metadata
import importlib.util
import itertools
import multiprocessing
import os
import re
import statistics
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from cpu_peers import check, contenders, our_step, race
from peers import Step, table, torch_step

import programs
import tritongrad
from tritongrad.runtime import buffers

# Which of a program's sizes is its length. `sinkhorn` runs until it settles.
_LENGTHS = {name: 0 for name in programs.SIZES if name not in ("sinkhorn", "gated_norm")}
_LENGTHS["adaptive_ode"] = 1
_PARTS = "speed", "latency", "overhead", "model"


def fastest_peer(times: Mapping[str, float]) -> str:
    return min((name for name in times if name != "tritongrad"), key=times.__getitem__)


def speed(names: Sequence[str], size: str, chart: Path) -> Iterator[str]:
    times = {name: race(contenders(name, size)) for name in names}
    ratios = {name: t[fastest_peer(t)] / t["tritongrad"] for name, t in times.items()}
    rows = [
        [
            f"`{name}`",
            *(f"{t[x] * 1e3:.2f}" if x in t else "" for x in ("eager", "JAX")),
            ", ".join(f"{t[x] * 1e3:.2f} {x}" for x in ("nn.LSTM", "Inductor") if x in t),
            f"{t['tritongrad'] * 1e3:.2f}",
            f"{ratios[name]:.1f}",
        ]
        for name, t in times.items()
    ]
    yield table(["Program (ms)", "Eager", "JAX", "Other", "tritongrad", "Speed-up"], rows)
    mean = statistics.geometric_mean(ratios.values())
    yield f"Geometric mean of the speed-ups over the fastest peer: **{mean:.1f}**."
    draw({f"{name} ({fastest_peer(times[name])})": r for name, r in ratios.items()}, mean, chart)


def draw(ratios: Mapping[str, float], mean: float, path: Path) -> None:
    from matplotlib import figure, rcParams

    rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.family": "sans-serif"})
    axes = figure.Figure(figsize=(7.5, 3.8), layout="constrained").subplots()
    names = sorted(ratios, key=ratios.__getitem__)
    axes.bar_label(axes.barh(names, [ratios[x] for x in names]), fmt="%.1f", padding=3)
    axes.axvline(1, color="black", linewidth=1)
    axes.set_title(f"CPU, {torch.get_num_threads()} threads: geometric mean {mean:.1f}")
    axes.set_xlabel("Speed-up of forward plus backward over the fastest peer (in brackets)")
    axes.spines[["top", "right"]].set_visible(False)
    axes.figure.savefig(path, metadata={"Date": None, "Creator": None})


def stretched(name: str, size: str, factor: int) -> Step:
    """Our step on a program that runs `factor` times as long."""
    sizes = [
        n * factor if i == _LENGTHS.get(name) else n
        for i, n in enumerate(programs.SIZES[name][size])
    ]
    torch.manual_seed(0)
    fn = getattr(programs, name)
    args = programs.ARGUMENTS[fn](*sizes)
    with torch.no_grad():
        cotangent = torch.randn_like(fn(*args))
    return our_step(fn, args, cotangent)


def first_calls(names: Sequence[str], size: str, factor: int, cache: str) -> list[float]:
    """Runs in a new process."""
    os.environ["TRITONGRAD_CACHE_DIR"] = cache
    x = torch.ones(2, requires_grad=True)  # this call pays for torch's one-time tracing set-up
    tritongrad.compile(torch.sin, target="reference")(x).backward(x.detach())
    seconds = []
    for name in names:
        step, start = stretched(name, size, factor), time.perf_counter()
        step()
        seconds.append(time.perf_counter() - start)
    return seconds


def peak_bytes(step: Step) -> int:
    """How far one step raises the resident memory, with no buffer left to reuse."""

    def status(field: str) -> int:
        return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])

    buffers.release()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, results = status("VmRSS"), step()
    peak = status("VmHWM")
    del results
    return max(peak - before, 1) * 1024


def latency(names: Sequence[str], size: str) -> Iterator[str]:
    columns = []
    with tempfile.TemporaryDirectory() as cache:
        for factor, folder in ((1, "short"), (10, "long"), (1, "short")):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                task = process.submit(first_calls, names, size, factor, f"{cache}/{folder}")
                columns.append([f"{seconds:.2f} s" for seconds in task.result()])
    rows = []
    for name, *cells in zip(names, *columns, strict=True):
        growth = ["", ""]
        if name in _LENGTHS:
            steps = {"short": stretched(name, size, 1), "long": stretched(name, size, 10)}
            times, peaks = race(steps, 5), {x: peak_bytes(step) for x, step in steps.items()}
            growth = [f"{x['long'] / x['short']:.1f}" for x in (times, peaks)]
        rows.append([f"`{name}`", *cells, *growth])
    calls = ["First call", "At 10 times the length", "With a warm cache"]
    yield table(["Program", *calls, "Time at 10 times", "Memory at 10 times"], rows)


def overhead() -> Iterator[str]:
    def tiny(x: torch.Tensor) -> torch.Tensor:
        return x * 2 + 1

    compiled, plain = tritongrad.compile(tiny, target="cpu", fullgraph=True), torch.ones(4)
    x = torch.ones(4, requires_grad=True)
    rows = []
    for name, fn in (("Eager", tiny), ("tritongrad", compiled)):
        calls = {
            "plain": lambda fn=fn: fn(plain),
            "tracked": lambda fn=fn: fn(x),
            "both": torch_step(fn, [x], plain),
        }
        rows.append([name, *(f"{seconds * 1e6:.0f}" for seconds in race(calls, 3).values())])
    header = ["`x * 2 + 1` on 4 numbers (µs)", "No gradient", "Forward", "Forward and backward"]
    yield table(header, rows)


def language_model() -> Iterator[str]:
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval()
    tokens = torch.randint(model.config.vocab_size, (4, 128))

    def loss(*parameters: torch.Tensor) -> torch.Tensor:
        return model(tokens, labels=tokens, use_cache=False).loss

    args, one = [*model.parameters()], torch.ones(())
    steps = {"eager": torch_step(loss, args, one), "tritongrad": our_step(loss, args, one)}
    check("distilgpt2", steps)
    times = race(steps, 5)
    yield (
        f"`distilgpt2` on 4 x 128 tokens, forward plus backward: {times['tritongrad']:.2f} s, "
        f"against eager's {times['eager']:.2f} s."
    )


def machine() -> Iterator[str]:
    (model, *_) = [*re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()), "CPU"]
    found = (x for x in ("torch", "jax") if importlib.util.find_spec(x))
    versions = ", ".join(f"{x} {importlib.metadata.version(x)}" for x in found)
    vectors = torch.backends.cpu.get_cpu_capability()
    yield f"{model} ({vectors}), {torch.get_num_threads()} threads, {versions}."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=[*programs.SIZES], help="programs to run")
    parser.add_argument("--size", default="cpu", choices=["tiny", "cpu"])
    parser.add_argument("--output", default=Path("build/bench"), type=Path)
    parser.add_argument("--parts", nargs="+", default=_PARTS, choices=_PARTS)
    options = parser.parse_args()
    options.output.mkdir(parents=True, exist_ok=True)
    parts = {
        "speed": speed(options.names, options.size, options.output / "cpu-speed.svg"),
        "latency": latency(options.names, options.size),
        "overhead": overhead(),
        "model": language_model(),
    }
    with (options.output / "cpu-speed.md").open("w", encoding="utf-8") as report:
        for text in itertools.chain(machine(), *map(parts.get, options.parts)):
            for file in (report, None):
                print(text, end="\n\n", file=file, flush=True)


if __name__ == "__main__":
    main()
