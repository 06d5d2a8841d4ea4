"""Lists the GPU check's jobs, the most telling first, in case time runs out."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch
from peers import WHILES

import programs
from harness import gpu_probes
from harness.gpu_device import describe
from harness.gpu_report import COMPILERS, PUBLISHED
from harness.gpu_scheduler import Job, Result
from harness.gpu_values import CASES, ENDLESS_IN_BFLOAT16, PROGRAMS, can_change_type

# Estimates of what a check takes at the "gpu" size, mostly for what eager saves in float64. The
# others take less than 3. A job that runs out of memory is tried again with fewer beside it.
_GIGABYTES = {"lorenz": 19, "spiking": 16, "min_gru": 10, "selective_scan": 9, "gated_norm": 8}
_GIGABYTES |= {"delta_rule": 8, "n_body": 8, "headed_lstm": 5, "rwkv": 5, "wave": 4, "heat": 4}


def _gigabytes(name: str, size: str) -> int:
    return _GIGABYTES.get(name, 3) if size == "gpu" else 1


def _programs(device: str, size: str, dtype: str) -> Iterator[Job]:
    for name, (_, _, sizes) in PROGRAMS.items():
        is_endless = dtype == "bfloat16" and name in ENDLESS_IN_BFLOAT16
        if size in sizes and not is_endless:
            key, args = ("program", name, f"{size}, {dtype}"), (device, name, size, dtype)
            yield Job(key, "harness.gpu_values.program", args, _gigabytes(name, size))


def _probes(device: str) -> Iterator[Job]:
    for name in gpu_probes.NAMES:
        key = "probe", name, ""
        if device == "cpu" and name in gpu_probes.NEED_A_GPU:
            yield Job(key, "harness.gpu_device.skipped", ("it needs a GPU",))
        else:  # an endless kernel would slow every other job
            is_alone = name in ("ctrl_c", "grid_barrier")
            yield Job(key, f"harness.gpu_probes.{name}", (device,), 2, alone=is_alone)


def _cases(device: str) -> Iterator[Job]:
    for name in CASES:
        yield Job(("case", name, "as written"), "harness.gpu_values.case", (device, name))


def _cases_in_bfloat16(device: str) -> Iterator[Job]:
    for name in filter(can_change_type, CASES):
        yield Job(("case", name, "bfloat16"), "harness.gpu_values.case_in_bfloat16", (device, name))


def _raced(contender: str) -> list[str]:
    """The programs that a contender has."""
    if contender == "nn.LSTM":
        return ["lstm"]
    return [*programs.SIZES, *([] if contender in COMPILERS else PUBLISHED)]


def _compiling(device: str, size: str, contender: str) -> Iterator[Job]:
    for name in _raced(contender):
        key, args = ("compile", name, contender), (device, name, size, contender)
        yield Job(key, "harness.gpu_peers.prepare", args, _gigabytes(name, size))


def _timing(device: str, size: str, peers: Sequence[str]) -> Iterator[Job]:
    graphed = ["tritongrad, graphed", "eager, graphed"] if device != "cpu" else []
    for contender in ["tritongrad", "eager", "nn.LSTM", *peers, *graphed]:
        for name in _raced(contender):
            if contender in graphed and name in WHILES:  # these read the device
                continue
            key, args = ("time", name, contender), (device, name, size, contender)
            after = "compile", name, contender if contender in peers else "tritongrad"
            yield Job(key, "harness.gpu_peers.measure", args, alone=True, after=after)


def _name(job: Job) -> str:
    return job.key[1].partition(":")[0]


def jobs(device: str, size: str, names: Sequence[str], peers: Sequence[str]) -> list[Job]:
    """`size` is the full one. With no `names`, everything runs."""
    sizes = dict.fromkeys(["tiny", size])
    planned = [
        *_probes(device),
        *(job for each in sizes for job in _programs(device, each, "float32")),
        *_cases(device),
        *(job for each in sizes for job in _programs(device, each, "bfloat16")),
        *_compiling(device, size, "tritongrad"),
        *_cases_in_bfloat16(device),
        *(job for peer in reversed(peers) for job in _compiling(device, size, peer)),
        *_timing(device, size, peers),
    ]
    if unknown := set(names) - {_name(job) for job in planned}:
        raise ValueError(f"no program, case or probe is called {', '.join(sorted(unknown))}")
    return [job for job in planned if not names or _name(job) in names]


def survey(
    device: str | None, size: str | None, names: Sequence[str], peers: Sequence[str]
) -> Result:
    """The machine and the jobs. This is a job itself, since even asking for a GPU can hang."""
    device = device or ("cuda" if torch.cuda.is_available() else "cpu")
    size = size or ("tiny" if device == "cpu" else "gpu")
    return {"machine": describe(device), "size": size, "jobs": jobs(device, size, names, peers)}
