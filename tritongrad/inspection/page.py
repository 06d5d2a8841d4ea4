"""A report as HTML: its summary for a notebook, and one self-contained page.

Text from the user's program reaches the page in two ways only: through a template that escapes
everything, or as JSON that the script puts into text nodes. The page's policy then allows just
that one script, and no request of any kind.
"""

from __future__ import annotations

import base64
import functools
import hashlib
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jinja2
import torch

from tritongrad import source, triton_internals
from tritongrad.inspection import diff, listings
from tritongrad.inspection.diff import Line
from tritongrad.inspection.excerpts import excerpt
from tritongrad.inspection.summary import Summary, file_name, in_bytes
from tritongrad.ir import Location, dims
from tritongrad.ir.kernel import Kernel
from tritongrad.runtime.launch import Launcher

if TYPE_CHECKING:
    from tritongrad.inspection.report import Report

_ASSETS = Path(__file__).with_name("assets")
# The stages that start a function of their own, other than from the stage just before them.
_MADE_FROM = {"linear": "insert_accumulators", "transpose": "linear"}


@functools.cache
def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_ASSETS),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda x: source.printable(x) if type(x) is str else x,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    templates.filters["bytes"] = in_bytes
    templates.globals["asset"] = _asset
    return templates


def _asset(name: str) -> str:
    return (_ASSETS / name).read_text(encoding="utf-8")


def render_summary(report: Report) -> str:
    return _templates().get_template("notebook.html").render(summary=Summary(report), ids={})


def render(reports: Sequence[Report]) -> str:
    """`reports` are of one call, on different targets."""
    page = _Page([x for report in reports for x in report._compilation.locations])
    targets = [page.target(report) for report in reports]
    digest = hashlib.sha256(_asset("page.js").encode()).digest()
    return (
        _templates()
        .get_template("page.html")
        .render(
            summaries=[*map(Summary, reports)],
            ids=page.ids,
            data={"files": page.files, "listings": list(page.listings), "targets": targets},
            script_hash=base64.b64encode(digest).decode(),
        )
    )


class _Page:
    """Collects what the script shows. A row of a listing is (mark, text, line's id, old text)."""

    def __init__(self, locations: Sequence[Location]) -> None:
        self.citations = listings.Citations(locations)
        self.ids: dict[Location | None, int] = {}
        self.listings: dict[tuple[Any, ...], int] = {}  # targets have most stages in common
        self.files = []
        for file in dict.fromkeys(x.file for x in locations):
            lines = excerpt(file, {x.line for x in locations if x.file == file})
            rows = [
                (n, text, self.ids.setdefault(Location(file, n), len(self.ids) + 1))
                for n, text in lines.items()
            ]
            self.files.append({"name": file_name(file), "lines": rows})
        self.compare = functools.cache(self._compare)
        self.binaries: dict[tuple[str, int], triton_internals.Compiled] = {}

    def target(self, report: Report) -> dict[str, Any]:
        stages = [
            {"name": name, "parent": parent}
            | self.compare(report.stages.get(parent), report.stages[name])
            for name, parent in _parents(report.stages)
        ]
        return {"name": report.target, "passes": stages, "kernels": list(self.kernels(report))}

    def add(self, changes: Sequence[diff.Change]) -> int:
        rows = tuple(
            (x.mark, x.line.text, self.ids.get(x.line.location, 0), x.before) for x in changes
        )
        return self.listings.setdefault(rows, len(self.listings))

    def plain(self, lines: Sequence[Line]) -> int:
        return self.add([diff.Change(" ", line) for line in lines])

    def _compare(self, old: str | None, new: str) -> dict[str, int]:
        lines = diff.lines_of(new)
        if old is None:
            return {"listing": self.plain(lines)}
        return {"listing": self.add(diff.compare(diff.lines_of(old), lines))}

    def kernels(self, report: Report) -> Iterator[dict[str, Any]]:
        launches = {launch.name: launch for launch in report.launches}
        for way, program in report._compilation.programs.items():
            code = {"Python": self.plain(self.citations.host(report.host[way]))}
            yield {"name": f"{way} host code", "group": way, "code": code, "facts": {}}
            for kernel in program.kernels:
                launch = launches[kernel.name]
                lines = self.citations.kernel(launch.source)
                facts: dict[str, Any] = {"programs": f"{launch.grid[0]:,}"}
                facts["launched"] = "every trip" if launch.in_host_loop else "once"
                if report.target == "cpu":
                    code = {"C": self.plain(lines)}
                else:
                    binary = self.binary(kernel, launch.source, report.target.partition(":")[2])
                    lowered = [("Triton", lines), *listings.lowered(binary.asm, lines)]
                    code = {
                        language: self.plain([_rename(x, binary.name, kernel.name) for x in text])
                        for language, text in lowered
                    }
                    facts |= _resources(kernel, binary)
                yield {"name": kernel.name, "group": way, "code": code, "facts": facts}

    def binary(self, kernel: Kernel, text: str, arch: str) -> triton_internals.Compiled:
        """The layers of a model have the same kernels, which are compiled once."""
        key = re.sub(rf"\b{kernel.name}\b", "", text), kernel.warps
        if key not in self.binaries:
            launcher = Launcher(kernel, torch.device("cpu"))
            buffers = [torch.empty(0, dtype=x.dtype, device="cpu") for x in kernel.buffers]
            args = [*buffers, *map(dims.estimate, kernel.scalars.values())]
            job = triton_internals.Specialization(launcher.function, args, launcher.options)
            self.binaries[key] = job.compile(arch)
        return self.binaries[key]


def _rename(line: Line, old: str, new: str) -> Line:
    return line if old == new else Line(re.sub(rf"\b{old}(?!\d)", new, line.text), line.location)


def _resources(kernel: Kernel, binary: triton_internals.Compiled) -> dict[str, Any]:
    registers, stack = binary.registers_and_stack
    return {
        "warps": kernel.warps,
        "registers": registers,
        "spills": in_bytes(stack) if stack else "none",
        "shared memory": in_bytes(binary.shared_bytes),
        "tensor cores": "yes" if binary.tensor_cores else "no",
    }


def _parents(stages: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    """Each stage, and the one that it was made from. Forward's and backward's interleave."""
    latest: dict[str, str] = {}  # by the name of the function
    previous = ""
    for name, text in stages.items():
        function = re.findall(r"^func @(\w+)", text, re.MULTILINE)[0]
        yield name, _MADE_FROM.get(name) or latest.get(function, previous)
        latest[function] = previous = name
