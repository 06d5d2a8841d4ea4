"""Guards the Python state that custom backwards read.

A custom backward is traced at `apply`, but in eager mode it runs later, and sees later changes:

    y = compiled(x)
    Reverse.gain = 0.25     # Reverse.backward reads this
    y.backward()

A change that the call itself makes after `apply` is refused. For changes after the call, these
reads get a guard of their own, which is tested when backward runs (driver/autograd/revisions.py).
If that guard fails, backward_retracing.py traces them again. To allow this, each `apply` leaves a
template of its `ctx`. The template's holes are values of the IR, and the *roots*: objects that
existed before the call, which the guard fetches anew each time.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritongrad.errors import CaptureError
from tritongrad.frontend.custom_gradients.custom_backward import Application, backward_of
from tritongrad.frontend.scalars.symbolic_scalars import SymbolicScalar
from tritongrad.frontend.state import templates
from tritongrad.frontend.state.contents import same_value
from tritongrad.frontend.state.paths import ARGUMENTS, AccessPath, GuardTest
from tritongrad.frontend.state.snapshot import Snapshot
from tritongrad.frontend.state.value_kinds import is_a
from tritongrad.frontend.trace.aliasing import Storage
from tritongrad.frontend.trace.sizes import SYMBOLIC
from tritongrad.frontend.trace.tracer import Tracer
from tritongrad.ir import Op, Value
from tritongrad.ir.nodes import walk
from tritongrad.ir.rewrite import Rewriter


class Hole(NamedTuple):
    """A gap in the template of a `ctx`, and what to fill it with."""

    kind: type  # Tensor, SymbolicScalar, torch.SymInt, torch.Size, or object for a root
    content: Any
    device: torch.device | None = None


@dataclass
class ApplySite:
    """What is kept of one `apply`. It holds no tensor or object of the captured call."""

    name: str
    positions: Sequence[int]  # of the inputs that need a gradient
    tracked: Sequence[int]
    template: templates.Template | None = None  # of the class or rule, `ctx` and the outputs
    holes: Sequence[Hole] = ()


class BackwardReads(NamedTuple):
    """All that the custom backwards of one captured call read."""

    paths: Sequence[AccessPath]
    roots: Sequence[int]  # where the paths start, as positions in `Captured.objects`
    kept: Sequence[int]  # the inputs that a backward reads with no version check
    found: int  # how many of `kept`, from the first on, are reached by `paths`
    sites: Mapping[Op, ApplySite]
    renamed: Rewriter  # from the values in the holes to those of the function


@dataclass
class Recorder:
    """Collects the `BackwardReads` during capture."""

    snapshot: Snapshot | None = None
    roots: list[Any] = field(default_factory=list)
    # By the first result of each `custom_gradient` op.
    sites: dict[Value, tuple[ApplySite, Application]] = field(default_factory=dict)

    @contextlib.contextmanager
    def recording(self, applied: Application, cls: type) -> Iterator[ApplySite]:
        """Record the reads of the backward that is traced in this block."""
        self.snapshot = self.snapshot or Snapshot([])
        site = ApplySite(applied.name, [*applied.inputs], applied.tracked)
        given = applied.tracer.call.snapshot

        def is_hole(x: Any) -> bool:
            if is_a(x, (SymbolicScalar, *SYMBOLIC, torch.Size, Tensor)):
                return True
            return bool(given and not isinstance(x, tuple) and given.label_of(x) is not None)

        # An existing class may be given another `backward` later, so keep the class itself.
        rule = cls if is_hole(cls) else applied.rule
        # If `ctx` cannot be copied there is no template. That is an error only if we must retrace.
        with contextlib.suppress(CaptureError):
            parts = rule, vars(applied.ctx), applied.outputs
            leaves, template = templates.flatten(parts, is_hole)
            site.holes = [self._hole(applied.tracer, x) for x in leaves]
            # Once a selection has been padded, no backward can be traced on it again.
            site.template = None if applied.tracer.selections.sizes else template
        with self.snapshot.recording():
            backward_of(cls)
            yield site

    def _hole(self, tracer: Tracer, x: Any) -> Hole:
        if type(x) is torch.Size:
            return Hole(torch.Size, [*map(tracer.sizes.dim, x)])
        if is_a(x, torch.SymInt):
            return Hole(torch.SymInt, tracer.sizes.dim(x))
        if is_a(x, (SymbolicScalar, *SYMBOLIC)):
            return Hole(SymbolicScalar, SymbolicScalar.lift(x).value)
        if isinstance(x, Tensor) and not _has_attributes(tracer, x):
            return Hole(Tensor, tracer.read(x), x.device)
        assert self.snapshot and tracer.call.snapshot
        if not any(x is root for root in self.roots):
            self.roots.append(x)
            self.snapshot.add_root(len(self.roots) - 1, tracer.call.snapshot.label_of(x) or "", x)
        return Hole(object, next(i for i, root in enumerate(self.roots) if root is x))

    def refuse_changes(self, ops: Sequence[Op]) -> None:
        """Refuse the call if it changed, after an `apply`, something that the backward reads.

        This must run after the function has returned, and before its changes are undone.
        """
        live = {x for op in walk(ops if self.sites else ()) for x in op.results}
        self.sites = {x: site for x, site in self.sites.items() if x in live}
        for result, (site, applied) in self.sites.items():
            for snapshot in applied.snapshots:
                if (label := _stale_read(snapshot.paths)) is not None and result.op:
                    raise CaptureError(
                        f"{site.name}.backward reads `{label}`, which changes after this line",
                        "Pass it to the function, and keep it in `ctx`.",
                        result.op.location,
                    )

    def summary(
        self, tracer: Tracer, objects: list[int], renamed: Rewriter
    ) -> BackwardReads | None:
        """The final record. The roots are appended to `objects`, which the call's guard fetches."""
        if not self.sites or not self.snapshot or not (given := tracer.call.snapshot):
            return None
        roots = range(len(objects), len(objects) + len(self.roots))
        objects += (i for x in self.roots if (i := given.position_of(x)) is not None)
        sites = {op: site for x, (site, _) in self.sites.items() if (op := renamed[x].op)}
        unchecked: set[Storage] = set()
        for _, applied in self.sites.values():
            unchecked.update(
                x for s in applied.read - applied.saved for x in s.detached_aliases or [s]
            )
        for x in filter(tracer.is_traced, self.snapshot.tensors):
            what = f"backward runs forward again, to read `{self.snapshot.label_of(x)}` afresh"
            tracer.downgrades.others[next(iter(sites)).location, what] = None
        inputs = list(tracer.inputs.values())
        kept = [i for i, x in enumerate(inputs) if tracer.storage(x.fake) in unchecked]
        kept = [i for i in kept if id(inputs[i].real) not in tracer.literals]
        found = [i for i in kept if self.snapshot.label_of(inputs[i].real) is not None]
        kept = [*dict.fromkeys([*found, *kept])]
        return BackwardReads(self.snapshot.paths, roots, kept, len(found), sites, renamed)


def _has_attributes(tracer: Tracer, x: Tensor) -> bool:
    """Whether `x` is one of the caller's tensors, with attributes that a backward could read."""
    is_given = tracer.call.snapshot and tracer.call.snapshot.label_of(x) is not None
    return bool(is_given and vars(x)) and id(x) not in tracer.shapes.axes


def _stale_read(paths: Sequence[AccessPath]) -> str | None:
    """The label of a read that would find something else now."""
    now: dict[AccessPath, Any] = {}
    for path in paths:
        now[path] = value = path.value
        if not path.getter or path.parent is ARGUMENTS or path.test is GuardTest.SETTING:
            continue
        if not path.is_internal:
            operands = (now[x] if isinstance(x, AccessPath) else x for x in path.operands)
            now[path] = value = path.getter(*operands)
        if path.test is GuardTest.TYPE and not isinstance(value, Tensor):
            is_same = type(value) is type(path.value)
        else:
            is_same = (
                same_value(value, path.value)
                if path.test is GuardTest.EQUAL
                else value is path.value
            )
        if not is_same and path.test is not GuardTest.NONE:
            return path.label
    return None
