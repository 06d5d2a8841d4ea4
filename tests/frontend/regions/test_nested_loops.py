"""The innermost body of a nest of loops is traced as often at any depth."""

import inspect
import textwrap

import pytest
import torch
from fuzz.captures import watching
from torch import nn

import tritongrad
from support.oracle import agree
from tritongrad.frontend.regions.loops import LoopCapture

# Each kind has what comes before the nest, one level of it, the innermost body, and the result.
# In a level, `N` stands for its number, and `...` for the next level.
KINDS = {
    "for": ("h = w", "for iN in range(len(xs)):\n    ...", "h = torch.tanh(h + xs[i0])", "h"),
    "temporaries": (
        "h = w",
        "for xN in xs:\n    tN = h * xN\n    ...\n    h = h - 0.1 * tN",
        "h = torch.tanh(h + x0)",
        "h",
    ),
    "while": (
        "h = w",
        "kN = xs.new_zeros(())\nwhile kN < 2:\n    ...\n    kN = kN + 1",
        "h = torch.tanh(h + xs[0])",
        "h",
    ),
    "counters": (
        "h, n, total = w, 0, 0",
        "for xN in xs:\n    n += 1\n    ...",
        "h = torch.tanh(h + x0)\ntotal = total + h / n",
        "total",
    ),
    "break": (
        "h = w",
        "for xN in xs:\n    ...\n    if h.sum() > xN.sum():\n        break",
        "h = torch.tanh(h + x0)",
        "h",
    ),
    "branches": (
        "h = w",
        "for xN in xs:\n    if xN.sum() > -1:\n        ...",
        "h = torch.tanh(h + x0)",
        "h",
    ),
    "in place": ("h = w * 1", "for xN in xs:\n    ...", "h += 0.1 * x0", "h"),
    "attribute": (
        "box = Box()\nbox.h = w",
        "for xN in xs:\n    ...",
        "box.h = torch.tanh(box.h + x0)",
        "box.h",
    ),
    "one list": (
        "h, hs = w, []",
        "for xN in xs:\n    ...",
        "h = torch.tanh(h + x0)\nhs.append(h)",
        "torch.stack(hs)",
    ),
    "a list at each level": (
        "h = w",
        "hsN = []\nfor xN in xs:\n    ...\n    hsN.append(h * xN)\nh = torch.stack(hsN).mean(0)",
        "h = torch.tanh(h + x0)",
        "h",
    ),
    "calls": (
        "h = w",
        "def fN(h):\n    for xN in xs:\n        ...\n    return h\nh = fN(h)",
        "h = torch.tanh(h + x0)",
        "h",
    ),
    "scan": (
        "h, count = w, xs.new_zeros(())",
        "def fN(h, xN):\n    ...\n    return h, xN\nh, _ = tritongrad.scan(fN, h, xs)",
        "h = torch.tanh(h + x0)\ncount.add_(1)",
        "h * count",
    ),
}
# State that an inner loop cannot find again by name costs two traces for each level.
UNNAMED = {
    "deep attribute": (
        "box = Box()\nbox.inner = Box()\nbox.inner.h = w",
        "for xN in xs:\n    ...",
        "box.inner.h = torch.tanh(box.inner.h + x0)",
        "box.inner.h",
    ),
    "a buffer at each level": (
        "h = w",
        "sN = w * 0\nfor xN in xs:\n    ...\n    sN += h * xN\nh = torch.tanh(sN)",
        "h = torch.tanh(h + x0)",
        "h",
    ),
}


def nest(kind, depth, folder):
    start, level, body, result = (KINDS | UNNAMED)[kind]
    for number in reversed(range(depth)):
        lines = level.replace("N", str(number)).splitlines()
        body = "\n".join(
            textwrap.indent(body, line[:-3]) if line.endswith("...") else line for line in lines
        )
    body = textwrap.indent(f"{start}\n{body}\nreturn {result}", "    ")
    path = folder / f"nest{depth}.py"
    path.write_text(f"class Box:\n    pass\n\n\ndef fn(xs, w):\n{body}\n")
    members = {"torch": torch, "tritongrad": tritongrad, "__name__": path.stem}
    exec(compile(path.read_text(), str(path), "exec"), members)
    return members["fn"]


def compiled(fn):
    return tritongrad.compile(fn, target="reference", fullgraph=True)


def traces_of_the_innermost(kind, depth, folder):
    """Checks on the way that the nest agrees with eager, and that its loops stay loops."""
    depths, attempt = [], LoopCapture.attempt

    def counted(self, go):
        depths.extend([len(self.tracer.scope.indices) + 1] * (not self.traces.needs_stub))
        return attempt(self, go)

    with pytest.MonkeyPatch.context() as patch, watching() as seen:
        patch.setattr(LoopCapture, "attempt", counted)
        agree(compiled, nest(kind, depth, folder), (torch.randn(2, 3), nn.Parameter(torch.rand(3))))
    assert not seen.unrolled and not seen.downgrades and max(depths) == depth
    return depths.count(depth) / len(seen.made)


@pytest.mark.parametrize("kind", KINDS)
def test_the_innermost_body_is_traced_a_bounded_number_of_times(kind, tmp_path):
    assert traces_of_the_innermost(kind, 5, tmp_path) <= 4


@pytest.mark.parametrize("kind", UNNAMED)
def test_state_without_a_name_costs_traces_in_proportion_to_the_depth(kind, tmp_path):
    assert traces_of_the_innermost(kind, 5, tmp_path) <= 2 * 5 + 1


def inner_loop_changes_a_shape(xs, w):
    h = w.repeat(16)
    for x in xs:
        for _ in range(len(xs) - 4):
            h = h.view(2, -1).sum(0)
        h = torch.tanh(h + x).repeat(16)
    return h


def inner_loop_indexes_a_list(xs, w):
    h, layers = w, [torch.tanh, torch.sin] * 4
    for x in xs:
        k = 0
        for y in xs:
            h = layers[k](h + x * y)
            k = k + 1
    return h


def inner_state_is_none_at_first(xs, w):
    h = w
    for x in xs:
        g = None
        for y in xs:
            g = y * h if g is None else torch.tanh(g + y)
        h = g * x
    return h


def outer_loop_replaces_what_the_inner_writes(xs, w):
    first = w * 1
    h = first
    for x in xs:
        for y in xs:
            h += 0.1 * x * y
        h = 0.5 * h
    return h + first


def outer_body_reads_an_attribute_of_the_result(xs, w):
    h = w * 1
    for x in xs:
        for y in xs:
            h = torch.tanh(h + y)
            h.gain = 0.5
        h = h * h.gain + x
    return h


@pytest.mark.parametrize(
    "fn",
    [
        inner_loop_changes_a_shape,
        inner_loop_indexes_a_list,
        inner_state_is_none_at_first,
        outer_loop_replaces_what_the_inner_writes,
        outer_body_reads_an_attribute_of_the_result,
    ],
)
def test_a_stub_that_misleads_does_not_cost_the_outer_loop(fn):
    with watching() as seen:
        agree(compiled, fn, (torch.randn(8, 3), nn.Parameter(torch.rand(3))))
    lines, first = inspect.getsourcelines(fn)
    outer_line = first + lines.index("    for x in xs:\n")
    assert all(seen.loops) and outer_line not in seen.unrolled
