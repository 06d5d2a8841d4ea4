"""Run PyTorch's own operator samples (OpInfo) through tritongrad, and tabulate what happens.

Exits with 1 if any entry is wrong or crashes. `--page` writes the table of docs/operators.md.
"""

import argparse
import collections
import multiprocessing
import sys
import textwrap
import warnings
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree

import tritongrad
from support.oracle import assert_same
from tritongrad.ir import extern

# From best to worst. An entry gets the worst outcome among its samples.
OUTCOMES = {
    "compiled": "matches eager, with no `extern` in either direction",
    "extern": "matches eager, and leaves some op to torch",
    "refused": "raises `CaptureError` for some sample, and matches eager on the others",
    "wrong": "a value or a gradient differs from eager's",
    "crashed": "raises something else",
}
TABLE_STARTS = "## Coverage\n"

ENTRIES = {
    op.full_name: op
    for op in op_db
    if op.supports_autograd and torch.float32 in op.supported_backward_dtypes("cpu")
}


class Verdict(NamedTuple):
    outcome: str
    reason: str = ""


def observe(fn, arguments):
    """The outputs, then the gradients of fixed random cotangents."""
    leaves = [x for x in pytree.tree_leaves(arguments) if torch.is_tensor(x) and x.requires_grad]
    outputs = pytree.tree_leaves(fn(*arguments))
    seen = {f"output {i}": y for i, y in enumerate(outputs)}
    live = [y for y in outputs if torch.is_tensor(y) and y.requires_grad]
    if live and leaves:
        generator = torch.Generator().manual_seed(0)
        seeds = [cotangent(y, generator) for y in live]
        gradients = torch.autograd.grad(live, leaves, seeds, materialize_grads=True)
        seen |= {f"gradient {i}": g for i, g in enumerate(gradients)}
    return pytree.tree_map_only(torch.Tensor, as_real, seen)


def cotangent(y, generator):
    dtype = torch.complex64 if y.is_complex() else torch.float32  # the same at any precision
    return torch.randn(y.shape, dtype=dtype, generator=generator).to(y.dtype)


def as_real(x):
    x = x.detach().to_dense()
    return torch.view_as_real(x.resolve_conj()) if x.is_complex() else x


def copied(x):
    """Some operators write to their arguments. This keeps strides and the memory around a view."""
    if x.layout != torch.strided:
        return x
    copy = x.new_empty(0).set_(x.untyped_storage().clone(), x.storage_offset(), x.shape, x.stride())
    return copy.requires_grad_(x.requires_grad)


def doubled(x):
    return x.detach().double().requires_grad_(x.requires_grad) if x.is_floating_point() else x


def compare(actual, expected, what, in_float64):
    """Where terms cancel, as in a norm of two numbers, eager's float32 is mostly rounding too."""
    try:
        assert_same(actual, expected, what)
    except AssertionError:
        if getattr(actual, "dtype", None) != torch.float32 or actual.shape != expected.shape:
            raise
        exact = in_float64()
        ours, eagers = ((x - exact).abs().max() for x in (actual, expected))
        if not (ours <= 4 * eagers + 1e-5 and eagers.isfinite()):
            raise


def judge_sample(op, sample, target):
    """None if eager PyTorch itself fails on the sample."""

    def run(call, prepare=copied):
        def fn(x, args, kwargs):
            # This keeps what has a gradient: eigenvectors, say, are known only up to sign.
            return sample.output_process_fn_grad(call(x, *args, **kwargs))

        arguments = sample.input, sample.args, sample.kwargs
        return observe(fn, pytree.tree_map_only(torch.Tensor, prepare, arguments))

    try:
        expected = run(op.op)
    except RuntimeError:
        return None
    try:
        with mock.patch.object(extern, "emit", wraps=extern.emit) as emit:
            actual = run(tritongrad.compile(op.op, target=target, fullgraph=True))
    except tritongrad.CaptureError as error:
        return Verdict("refused", cause_of(error))
    except Exception as error:
        return Verdict("crashed", f"{error!r:.300} on {sample.summary()}")
    try:
        assert actual.keys() == expected.keys(), f"{list(actual)} != {list(expected)}"
        for name, value in expected.items():
            compare(actual[name], value, name, lambda name=name: run(op.op, doubled)[name])
    except AssertionError as error:
        return Verdict("wrong", f"{error!r:.300} on {sample.summary()}")
    externs = sorted({call.args[0].split(".")[1] for call in emit.call_args_list})
    return Verdict("extern", ", ".join(externs)) if externs else Verdict("compiled")


def cause_of(error):
    return str(error).splitlines()[0].removeprefix(f"{error.location}: ")


def judge(job):
    name, target, limit = job
    torch.manual_seed(0)
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    op = ENTRIES[name]
    samples = list(op.sample_inputs("cpu", torch.float32, requires_grad=True))
    if limit and len(samples) > limit:
        samples = [samples[i] for i in torch.randperm(len(samples))[:limit]]
    verdicts = [v for sample in samples if (v := judge_sample(op, sample, target))]
    return name, len(verdicts), max(verdicts, key=severity, default=None)


def severity(verdict):
    return list(OUTCOMES).index(verdict.outcome)


def table(verdicts, samples, target):
    names = collections.defaultdict(list)
    for name, verdict in verdicts.items():
        names[verdict.outcome].append(name)
    method = (
        f"`make coverage` writes this section. It runs {samples:,} samples of the {len(verdicts)} "
        f"entries of PyTorch's `OpInfo` suite that have a float32 gradient, on the `{target}` "
        f"target, against torch {torch.__version__.partition('+')[0]} on CPU."
    )
    lines = [textwrap.fill(method, 100), "", "| Outcome | Entries | Share | Meaning |"]
    lines.append("|---|--:|--:|---|")
    for outcome, meaning in OUTCOMES.items():
        count = len(names[outcome])
        lines.append(f"| {outcome} | {count} | {count / len(verdicts):.1%} | {meaning} |")
    lines += ["", "### Compiled", "", textwrap.fill(listing(names["compiled"]), 100)]
    lines += ["", "### Left to torch", "", textwrap.fill(listing(names["extern"]), 100)]
    lines += ["", "### Refused", "", "| Entries | Cause |", "|---|---|"]
    causes = collections.defaultdict(list)
    for name in names["refused"]:
        causes[verdicts[name].reason].append(name)
    lines += [f"| {listing(refused)} | {cause} |" for cause, refused in causes.items()]
    return "\n".join(lines) + "\n"


def listing(names):
    return ", ".join(f"`{name.replace('nn.functional', 'F')}`" for name in names)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("entries", nargs="*", help="OpInfo names; all of them by default")
    parser.add_argument("--target", default="reference")
    parser.add_argument("--samples", type=int, help="at most this many of each entry")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--page", type=Path, help="the manual page whose table to rewrite")
    options = parser.parse_args()
    if unknown := set(options.entries) - ENTRIES.keys():
        parser.error(f"no such entries: {', '.join(sorted(unknown))}")

    jobs = [(name, options.target, options.samples) for name in options.entries or sorted(ENTRIES)]
    verdicts, samples = {}, 0
    with multiprocessing.get_context("fork").Pool(options.jobs) as pool:
        for name, count, verdict in pool.imap(judge, jobs):
            print(name, *verdict or ["has no sample that eager runs"], sep="\t", flush=True)
            samples += count
            if verdict:
                verdicts[name] = verdict
    counts = collections.Counter(verdict.outcome for verdict in verdicts.values())
    print(", ".join(f"{counts[outcome]} {outcome}" for outcome in OUTCOMES))
    if options.page:
        prose = options.page.read_text().partition(TABLE_STARTS)[0]
        options.page.write_text(
            f"{prose}{TABLE_STARTS}\n{table(verdicts, samples, options.target)}"
        )
    sys.exit(bool(counts["wrong"] or counts["crashed"]))


if __name__ == "__main__":
    main()
