"""The report on a call that runs in Python: its breaks, and the sum of its compiled loops."""

from __future__ import annotations

import os
import textwrap
from collections.abc import Iterator
from pathlib import Path

from tritongrad import source
from tritongrad.inspection import page
from tritongrad.inspection.findings import Findings
from tritongrad.inspection.report import Report
from tritongrad.inspection.summary import (
    Section,
    Summary,
    SummaryRow,
    file_name,
    section_lines,
    text_width,
)
from tritongrad.inspection.survey import Survey
from tritongrad.ir import Location

_LISTS = (
    *("schedules", "rejected", "unrolled", "downgrades", "tried", "library_calls", "externs"),
    *("waits", "saved", "recomputed"),
)


class PartialReport(Report):
    """The names of the second loop's passes and kernels end in ".2", and so on."""

    def __init__(self, name: str, target: str, survey: Survey) -> None:
        self._parts = parts = [Findings(x) for _, x in survey.parts.values()]
        self._places = [_place(location) for location, _ in survey.parts.values()]
        self._in_python, self._shared = survey.in_python, survey.shared
        self.name, self.target = name, parts[0].target if parts else target
        self.breaks = survey.breaks
        for field in _LISTS:
            setattr(self, field, [x for part in parts for x in getattr(part, field)])
        self.unrolled[:0] = survey.in_python.items()
        self.host_reads = sum(x.host_reads for x in parts)
        self.saved_bytes = sum(x.saved_bytes for x in parts)
        self.stages, self.host, self.launches = {}, {}, []
        for number, part in enumerate(parts, 1):
            suffix = f".{number}" if number > 1 else ""
            self.stages |= {name + suffix: text for name, text in part.stages.items()}
            self.host |= {name + suffix: text for name, text in part.host.items()}
            self.launches += (x._replace(name=x.name + suffix) for x in part.launches)
        self.kernels = {launch.name: launch.source for launch in self.launches}

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one self-contained HTML page, which shows each compiled loop for its own target."""
        labels = [f"{i}: {place}" for i, place in enumerate(self._places, 1)]
        text = (
            page.render(self._parts, labels, [*self._sections()])
            if self._parts
            else self._repr_html_()
        )
        Path(path).write_text(text, encoding="utf-8")

    def __repr__(self) -> str:
        width = text_width()
        blocks = ["\n".join(section_lines(x, width)) for x in self._sections()]
        for place, part in zip(self._places, self._parts, strict=True):
            text = textwrap.indent(Summary(part).text(width - 2), "  ")
            blocks.append(f"Compiled at {place}:\n{text}")
        return "\n\n".join([textwrap.fill(self._headline(), width), *blocks])

    def _repr_html_(self) -> str:
        return page.render_text(repr(self))

    def _headline(self) -> str:
        breaks, loops = _count(len(self.breaks), "break"), _count(len(self._parts), "compiled loop")
        if self._shared:
            return (
                f"{self.name} runs in Python. Only its first break is known. To find its loops "
                f"would take a run of it, and its `{self._shared}` object cannot be copied."
            )
        return source.printable(f"{self.name} runs in Python, with {breaks} and {loops}.")

    def _sections(self) -> Iterator[Section]:
        for label, lines in (("break", self.breaks), ("in Python", self._in_python.items())):
            for at, cause in lines:
                rows = [SummaryRow(label, "", [f"as {cause}"])]
                yield Section(at, _place(at), source.quote(at) if at else "", "", rows)


def _place(location: Location | None) -> str:
    return f"{file_name(location.file)}:{location.line}" if location else "(no source)"


def _count(n: int, noun: str) -> str:
    return f"{n or 'no'} {noun}{'s' * (n > 1)}"
