"""A report on one screen: each loop, and then the totals. The page shows the same rows."""

from __future__ import annotations

import os
import shutil
import textwrap
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from tritongrad import source
from tritongrad.frontend.trace.unrolled_loops import UnrolledLoop
from tritongrad.inspection.findings import Findings
from tritongrad.inspection.memory import Recomputed, Saved
from tritongrad.inspection.waits import Wait
from tritongrad.ir import Location, Loop, Op
from tritongrad.ir.ops import Trait, has_trait

_LISTED = 6  # items to show of a long list. The rest are counted.
_LABEL_WIDTH = 15


class SummaryRow(NamedTuple):
    label: str
    headline: str  # a schedule or a total
    details: Sequence[str] = ()


class Section(NamedTuple):
    """The loops or branches of one line."""

    location: Location | None
    place: str
    code: str
    note: str
    rows: Sequence[SummaryRow]


class Summary:
    def __init__(self, report: Findings) -> None:
        self.report, self.compilation = report, report._compilation
        self.files = {x.file: file_name(x.file) for x in self.compilation.locations}
        function = self.compilation.differentiable.function
        tensors = function.params[len(self.compilation.sizes) :]
        sizes = {x: f"n{i or ''}" for i, x in enumerate(function.params)}
        types = [f"{x.label}: {x.type.to_text(sizes.__getitem__)}" for x in tensors]
        self.name, self.target = report.name, report.target
        self.parameters = ", ".join(_some(types))
        self.sections = list(self._sections())
        self.totals = [*self._totals(), *self._autotuning()]

    def text(self, width: int | None = None) -> str:
        width = width or text_width()
        head = source.printable(f"{self.name}({self.parameters}) for {self.target}")
        blocks = [textwrap.wrap(head, width, subsequent_indent="    ")]
        blocks += (section_lines(section, width) for section in self.sections)
        blocks.append([line for row in self.totals for line in _wrap(row, "", ": ", width)])
        return "\n\n".join(map("\n".join, blocks))

    def place(self, location: Location | None) -> str:
        if location is None:
            return "(no source)"
        return f"{self.files.get(location.file) or file_name(location.file)}:{location.line}"

    def _nearby(self, location: Location | None, near: Location | None = None) -> str:
        """A place, without its file where that is clear."""
        if location and [location.file] == ([near.file] if near else [*self.files]):
            return f"line {location.line}"
        return self.place(location)

    def _sections(self) -> Iterator[Section]:
        report = self.report
        written: dict[Location | None, list[Op]] = {}
        for op, around in _control_flow(self.compilation.differentiable.function.ops):
            if all(outer.location != op.location for outer in around):
                written.setdefault(op.location, []).append(op)
        # Where each loop that survived is, and whether it is in another loop or a branch.
        nested = {
            (direction, op.location): bool(around)
            for direction, program in self.compilation.programs.items()
            for op, around in _control_flow(program.function.ops)
            if isinstance(op, Loop)
        }
        locations = {location for _, location in nested} | {s.location for s in report.schedules}
        locations |= {location for location, _ in report.unrolled}
        files = list(self.files)
        for at in sorted(locations, key=lambda x: (files.index(x.file), x.line) if x else (-1, 0)):
            unrolled = self.compilation.notes.unrolled.get(at) if at else None
            rows = [*self._unrolled(unrolled, at)] if unrolled else []
            for direction in self.compilation.programs:
                rows += self._schedule(at, direction, nested.get((direction, at)))
                rows += self._rejected(at, direction)
                rows += self._replays(at, direction)
            if ("backward", at) in nested:
                rows += self._memory(at)
            code = source.quote(at) if at else ""
            note = _trip_counts(written.get(at, []))
            note = note or (f"{unrolled.iterations:,} iterations" if unrolled else "")
            distinct = [row for i, row in enumerate(rows) if row not in rows[:i]]
            yield Section(at, self.place(at), code, note, distinct)

    def _unrolled(self, loop: UnrolledLoop, at: Location | None) -> Iterator[SummaryRow]:
        """Only a loop that could have stayed one gets the line that is at fault, and a remedy."""
        use, remedy = loop.reason.use, loop.reason.remedy
        headline = "over layers" if loop.is_over_layers else "over time" if loop.is_lost else ""
        yield SummaryRow("unrolled", headline, [f"as {loop.cause}"])
        if use and use != at and not loop.is_over_layers:
            yield SummaryRow("caused by", "", [f"{self._nearby(use, at)}: {source.quote(use)}"])
        if loop.is_lost or (use and not loop.is_over_layers):
            yield SummaryRow("remedy", "", [remedy])

    def _schedule(
        self, at: Location | None, direction: str, is_nested: bool | None
    ) -> list[SummaryRow]:
        own = [
            s for s in self.compilation.programs[direction].lowered.schedules if s.location == at
        ]
        if own or is_nested is None:
            # Details matter only in order to tell the plan from those that were rejected.
            has_rivals = any(self._rejected(at, direction))
            rows = []
            for s in own:
                details = [s.details] if has_rivals and s.details else []
                reason = f"as {self._shortened(s.reason)}"
                rows.append(SummaryRow(direction, s.schedule, [*details, reason]))
            return rows
        if not self.compilation.target.has_kernels:
            return [SummaryRow(direction, "interpreted")]
        return [
            SummaryRow(
                direction, "", ["inside the kernel around it" if is_nested else "needs no loop"]
            )
        ]

    def _rejected(self, at: Location | None, direction: str) -> Iterator[SummaryRow]:
        """One row for the plans of a line's loops that were rejected for the same reason."""
        by_reason: dict[str, dict[str, None]] = {}
        for x in self.report.rejected:
            if x.kind != "fused" and (x.location, x.direction) == (at, direction):
                by_reason.setdefault(x.reason, {})[x.plan] = None
        for reason, (first, *others) in by_reason.items():
            plans = f"{first} and {len(others)} more" if others else first
            yield SummaryRow(
                "rejected", "", [f"{direction} {plans}", f"as {self._shortened(reason)}"]
            )

    def _replays(self, at: Location | None, direction: str) -> Iterator[SummaryRow]:
        for location, obstacle in self.compilation.programs[direction].lowered.replay_notes:
            if location == at and obstacle:
                yield SummaryRow(
                    "CUDA graph", "", [f"{direction} is not replayed", f"as {obstacle}"]
                )
            elif location == at:
                yield SummaryRow("CUDA graph", "", [f"{direction} is replayed"])

    def _shortened(self, text: str) -> str:
        for file, name in self.files.items():
            text = text.replace(f" {file}:", f" {name}:")
        return text

    def _memory(self, loop: Location | None) -> Iterator[SummaryRow]:
        taped = [x for x in self.report.saved if loop and x.loop == loop]
        yield SummaryRow("taped", "", self._sizes(taped, loop) or ["nothing"])
        if again := [x for x in self.report.recomputed if loop and x.loop == loop]:
            yield SummaryRow("recomputed", "", self._names(again, loop))

    def _sizes(self, saved: Iterable[Saved], near: Location | None) -> list[str]:
        """Names and sizes, the largest first. Equal values from a model's layers are added up."""
        sizes: Counter[tuple[str, bool]] = Counter()
        for x in saved:
            sizes[self._describe(x, near), x.per_trip] += x.nbytes
        return _some([f"{name} {in_bytes(n, per)}" for (name, per), n in sizes.most_common()])

    def _names(self, values: Iterable[Recomputed], near: Location | None) -> list[str]:
        return _some([self._describe(x, near) for x in values])

    def _describe(self, value: Saved | Recomputed, near: Location | None) -> str:
        is_obvious = value.location in (None, near)
        return value.name if is_obvious else f"{value.name} ({self._nearby(value.location, near)})"

    def _totals(self) -> Iterator[SummaryRow]:
        report = self.report
        kernels = [_repeated(x.name, x.in_host_loop) for x in report.launches]
        if len(kernels) > _LISTED:
            kinds = Counter(_repeated(x.direction, x.in_host_loop) for x in report.launches)
            kernels = [f"{count} {kind}" for kind, count in kinds.items()]
        yield SummaryRow("launches", str(len(report.launches)), kernels)
        yield SummaryRow(
            "library calls", str(len(report.library_calls)), _tally(report.library_calls)
        )
        yield SummaryRow(
            "host reads", str(report.host_reads), _tally(map(self._wait, report._reads))
        )
        if others := report._other_waits:
            yield SummaryRow("other waits", str(len(others)), _tally(map(self._wait, others)))
        externs = [f"{op.attrs['target']} at {self._nearby(op.location)}" for op in report._externs]
        yield SummaryRow("extern ops", str(len(externs)), _tally(externs))
        if lesser := [f"{self._nearby(at)}: {what}" for at, what in report.downgrades]:
            yield SummaryRow("downgrades", str(len(lesser)), lesser)
        for x in report.rejected:
            if x.kind == "fused":
                details = [x.plan, self._nearby(x.location), f"as {x.reason}"]
                yield SummaryRow("rejected", "", details)
        if "backward" not in self.compilation.programs:
            yield SummaryRow(
                "saved", "nothing", ["no result requires grad, so there is no backward"]
            )
            return
        fixed, growing = (sum(x.nbytes for x in report.saved if x.per_trip == b) for b in (0, 1))
        parts = [in_bytes(n, grows) for n, grows in ((fixed, False), (growing, True)) if n]
        shown = {s.location for s in self.sections if any(row.label == "taped" for row in s.rows)}
        shown -= {None}
        rest = self._sizes((x for x in report.saved if x.loop not in shown), None)
        is_taping = any(x.loop in shown for x in report.saved)
        yield SummaryRow(
            "saved",
            " + ".join(parts) or "nothing",
            ["the loops' tapes", *rest] if is_taping else rest,
        )
        if again := [x for x in report.recomputed if x.loop not in shown]:
            yield SummaryRow("recomputed", "", self._names(again, None))

    def _autotuning(self) -> Iterator[SummaryRow]:
        if not (outcome := self.compilation.notes.autotuning):
            return
        yield SummaryRow("autotuning", "", [str(outcome)])
        for x in outcome.tried:
            yield SummaryRow(f"  {x.verdict}", "", [f"{x.change}: {x.finding}"])

    def _wait(self, wait: Wait) -> str:
        place = f" at {self._nearby(wait.location)}" if wait.location else ""
        return _repeated(wait.what + place, wait.in_host_loop)


def text_width() -> int:
    return min(max(shutil.get_terminal_size((100, 0)).columns, 60), 120)


def section_lines(section: Section, width: int) -> list[str]:
    note = f"  [{section.note}]" if section.note else ""
    room = max(width - len(section.place + note) - 2, 20)
    code = section.code if len(section.code) <= room else f"{section.code[: room - 3]}..."
    rows = [line for row in section.rows for line in _wrap(row, "  ", ", ", width)]
    return [f"{section.place}  {code}".rstrip() + note, *rows]


def _repeated(what: str, in_host_loop: bool) -> str:
    return f"{what} (every iteration)" if in_host_loop else what


def _control_flow(
    ops: Sequence[Op], around: Sequence[Op] = ()
) -> Iterator[tuple[Op, Sequence[Op]]]:
    for op in ops:
        if is_control := has_trait(op, Trait.CONTROL_FLOW):
            yield op, around
        for region in op.regions:
            yield from _control_flow(region.ops, [*around, op] if is_control else around)


def _trip_counts(ops: Sequence[Op]) -> str:
    def describe(loop: Loop) -> str:
        if isinstance(loop.trips, int):
            return "1 iteration" if loop.trips == 1 else f"{loop.trips:,} iterations"
        return "the data decides its trip count" if loop.count else "any number of iterations"

    loops = Counter(describe(op) for op in ops if isinstance(op, Loop))
    return ", ".join(_some([f"{n} loops: {text}" if n > 1 else text for text, n in loops.items()]))


def file_name(file: str) -> str:
    """A short name for `file`: its path from the current folder if possible, so a terminal opens
    it.
    """
    try:
        name = str(Path(file).relative_to(os.getcwd()))
    except (OSError, ValueError):
        name = ""
    return source.printable(name) if os.sep in name and len(name) <= 40 else source.short_name(file)


def in_bytes(count: int, per_iteration: bool = False) -> str:
    power = min(max(count.bit_length() - 1, 0) // 10, 4)
    number = f"{count / 1024**power:.1f}".removesuffix(".0")
    size = f"{number} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"
    return f"{size} per iteration" if per_iteration else size


def _some(items: Sequence[str]) -> list[str]:
    if len(items) > _LISTED + 1:
        return [*items[:_LISTED], f"and {len(items) - _LISTED} more"]
    return list(items)


def _tally(items: Iterable[str]) -> list[str]:
    counts = Counter(items).most_common()
    return _some([f"{n} x {item}" if n > 1 and counts[1:] else item for item, n in counts])


def _wrap(row: SummaryRow, indent: str, separator: str, width: int) -> list[str]:
    """The lines of `row`. They break between its details, and inside only a long one."""
    details = map(source.printable, row.details)
    text = ", ".join(x.replace(" ", "\0") if len(x) < width // 2 else x for x in details)
    lines = textwrap.wrap(
        separator.join(filter(None, [row.headline, text])),
        width,
        initial_indent=(indent + row.label).ljust(_LABEL_WIDTH),
        subsequent_indent=" " * _LABEL_WIDTH,
        break_long_words=False,
        break_on_hyphens=False,
    )
    return [line.replace("\0", " ") for line in lines]
