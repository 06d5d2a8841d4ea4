"""The Python state that custom backwards read. They are traced at `apply`, but eagerly run later.

    y = compiled(x)
    Reverse.gain = 0.25     # which Reverse.backward reads
    y.backward()

A change that the call itself makes after `apply` is refused. For later ones, the reads get a guard
of their own, which is tested when backward runs (runtime/revisions.py). If it fails, retracing.py
traces the backwards again. For that each `apply` leaves a template of its context, whose holes are
values of the IR, and the objects that each call finds.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritongrad.errors import CaptureError
from tritongrad.frontend import templates
from tritongrad.frontend.containers import same_value
from tritongrad.frontend.custom_backward import Application, backward_of
from tritongrad.frontend.memory import Storage
from tritongrad.frontend.paths import ARGUMENTS, Path, Test
from tritongrad.frontend.python_state import Snapshot
from tritongrad.frontend.sizes import SYMBOLIC
from tritongrad.frontend.staging.numbers import Number
from tritongrad.frontend.tracer import Tracer
from tritongrad.frontend.value_kinds import is_a
from tritongrad.ir import Op, Value
from tritongrad.ir.nodes import walk
from tritongrad.ir.rewrite import Rewriter


class Hole(NamedTuple):
    kind: type  # Tensor, Number, torch.SymInt, torch.Size, or object for one of the roots
    content: Any
    device: torch.device | None = None


@dataclass
class Site:
    """One `apply`, with nothing in it that belongs to one call."""

    name: str
    positions: Sequence[int]  # of the inputs that need a gradient
    tracked: Sequence[int]
    template: templates.Template | None = None  # of the class or rule, `ctx` and the outputs
    holes: Sequence[Hole] = ()


class BackwardReads(NamedTuple):
    facts: Sequence[Path]
    roots: Sequence[int]  # of the facts, as positions in `Captured.objects`
    kept: Sequence[int]  # the inputs that a backward reads, and autograd does not check
    found: int  # how many of those, from the first on, the facts lead to
    sites: Mapping[Op, Site]
    renamed: Rewriter  # from the values in the holes to those of the function


@dataclass
class Recorder:
    snapshot: Snapshot | None = None
    roots: list[Any] = field(default_factory=list)
    sites: dict[Value, tuple[Site, Application]] = field(default_factory=dict)  # by first result

    @contextlib.contextmanager
    def recording(self, applied: Application, cls: type) -> Iterator[Site]:
        """Trace the backward in this block, and then add the site to `sites`."""
        self.snapshot = self.snapshot or Snapshot([])
        site = Site(applied.name, [*applied.inputs], applied.tracked)
        given = applied.tracer.staging.given

        def is_hole(x: Any) -> bool:
            if is_a(x, (Number, *SYMBOLIC, torch.Size, Tensor)):
                return True
            return bool(given and not isinstance(x, tuple) and given.label_of(x) is not None)

        # A class that was there before may get another backward.
        rule = cls if is_hole(cls) else applied.rule
        # Without a template only a change of what backward reads is an error.
        with contextlib.suppress(CaptureError):
            parts = rule, vars(applied.ctx), applied.outputs
            leaves, template = templates.flatten(parts, is_hole)
            site.holes = [self._hole(applied.tracer, x) for x in leaves]
            site.template = template
        with self.snapshot.recording():
            backward_of(cls)
            yield site

    def _hole(self, tracer: Tracer, x: Any) -> Hole:
        if type(x) is torch.Size:
            return Hole(torch.Size, [*map(tracer.sizes.dim, x)])
        if is_a(x, torch.SymInt):
            return Hole(torch.SymInt, tracer.sizes.dim(x))
        if is_a(x, (Number, *SYMBOLIC)):
            return Hole(Number, Number.held(x).value)
        if isinstance(x, Tensor) and not _has_attributes(tracer, x):
            return Hole(Tensor, tracer.read(x), x.device)
        assert self.snapshot and tracer.staging.given
        if not any(x is root for root in self.roots):
            self.roots.append(x)
            self.snapshot.add_root(len(self.roots) - 1, tracer.staging.given.label_of(x) or "", x)
        return Hole(object, next(i for i, root in enumerate(self.roots) if root is x))

    def refuse_changes(self, ops: Sequence[Op]) -> None:
        """Call it when the function has returned, before its changes are undone."""
        live = {x for op in walk(ops if self.sites else ()) for x in op.results}
        self.sites = {x: site for x, site in self.sites.items() if x in live}
        for result, (site, applied) in self.sites.items():
            for snapshot in applied.snapshots:
                if (label := _stale_read(snapshot.facts)) is not None and result.op:
                    raise CaptureError(
                        f"{site.name}.backward reads `{label}`, which changes after this line",
                        "Pass it to the function, and keep it in `ctx`.",
                        result.op.location,
                    )

    def summary(
        self, tracer: Tracer, objects: list[int], renamed: Rewriter
    ) -> BackwardReads | None:
        """It adds the roots to `objects`, which are what the call's guard fetches."""
        if not self.sites or not self.snapshot or not (given := tracer.staging.given):
            return None
        roots = range(len(objects), len(objects) + len(self.roots))
        objects += (i for x in self.roots if (i := given.position_of(x)) is not None)
        sites = {op: site for x, (site, _) in self.sites.items() if (op := renamed[x].op)}
        unchecked: set[Storage] = set()
        for _, applied in self.sites.values():
            unchecked.update(x for s in applied.read - applied.saved for x in s.histories or [s])
        for x in filter(tracer.is_traced, self.snapshot.tensors):
            what = f"backward runs forward again, to read `{self.snapshot.label_of(x)}` afresh"
            tracer.staging.downgrades[next(iter(sites)).location, what] = None
        inputs = list(tracer.inputs.values())
        kept = [i for i, x in enumerate(inputs) if tracer.storage(x.fake) in unchecked]
        kept = [i for i in kept if id(inputs[i].real) not in tracer.literals]
        found = [i for i in kept if self.snapshot.label_of(inputs[i].real) is not None]
        kept = [*dict.fromkeys([*found, *kept])]
        return BackwardReads(self.snapshot.facts, roots, kept, len(found), sites, renamed)


def _has_attributes(tracer: Tracer, x: Tensor) -> bool:
    """Whether it is one of the caller's tensors, with attributes that a backward could read."""
    is_given = tracer.staging.given and tracer.staging.given.label_of(x) is not None
    return bool(is_given and vars(x)) and id(x) not in tracer.shapes.axes


def _stale_read(facts: Sequence[Path]) -> str | None:
    """The label of a read that would find something else now."""
    now: dict[Path, Any] = {}
    for path in facts:
        now[path] = value = path.value
        if not path.getter or path.parent is ARGUMENTS or path.test is Test.SETTING:
            continue
        if not path.is_internal:
            operands = (now[x] if isinstance(x, Path) else x for x in path.operands)
            now[path] = value = path.getter(*operands)
        if path.test is Test.TYPE and not isinstance(value, Tensor):
            is_same = type(value) is type(path.value)
        else:
            is_same = (
                same_value(value, path.value) if path.test is Test.EQUAL else value is path.value
            )
        if not is_same and path.test is not Test.NONE:
            return path.label
    return None
