"""A report as HTML: its summary for a notebook, and one self-contained page.

Text from the user's program reaches the page in two ways only: through a template that escapes
everything, or as JSON that the script puts into text nodes. The page's policy then allows just
that one script, and no request of any kind.
"""

from __future__ import annotations

import base64
import functools
import hashlib
import html
import re
from collections.abc import Hashable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jinja2

from tritongrad import source
from tritongrad.driver.critical_section import compiling
from tritongrad.inspection import diff, listings
from tritongrad.inspection.diff import Line
from tritongrad.inspection.excerpts import excerpt
from tritongrad.inspection.findings import Findings
from tritongrad.inspection.summary import Section, Summary, file_name, in_bytes
from tritongrad.ir import Location, host
from tritongrad.ir.kernel import Kernel
from tritongrad.ir.kernel import to_text as kernel_to_text
from tritongrad.targets.triton import compile_for

_ASSETS = Path(__file__).with_name("assets")
# The stages that start a new function, and are not made from the stage just before them.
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


def render_summary(report: Findings) -> str:
    return _templates().get_template("notebook.html").render(summary=Summary(report), ids={})


def render_text(text: str) -> str:
    return f'<meta charset="utf-8"><pre>{html.escape(text)}</pre>'


def render(
    reports: Sequence[Findings], labels: Sequence[str] = (), sections: Sequence[Section] = ()
) -> str:
    """The page. `reports` describe one call, each on a different target.

    Or else they are its separately compiled loops, which have `labels`. Each summary then starts
    with the call's own `sections`.
    """
    page = _Page([x for report in reports for x in report._compilation.locations])
    targets = [page.target(report) for report in reports]
    summaries = [*map(Summary, reports)]
    for summary, target, label in zip(summaries, targets, labels, strict=False):
        summary.target = target["name"] = label
        summary.sections[:0] = sections
    digest = hashlib.sha256(_asset("page.js").encode()).digest()
    return (
        _templates()
        .get_template("page.html")
        .render(
            summaries=summaries,
            ids=page.ids,
            data={"files": page.files, "listings": list(page.listings), "targets": targets},
            script_hash=base64.b64encode(digest).decode(),
        )
    )


class _Lowered(NamedTuple):
    name: str  # of the kernel that was compiled
    code: dict[str, int]  # a listing for each language
    facts: dict[str, str]


class _Page:
    """Collects what the script shows. A row of a listing is (mark, text, line's id, old text)."""

    def __init__(self, locations: Sequence[Location]) -> None:
        self.comments = listings.SourceComments(locations)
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
        self.lowered: dict[Hashable, _Lowered] = {}

    def target(self, report: Findings) -> dict[str, Any]:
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

    def kernels(self, report: Findings) -> Iterator[dict[str, Any]]:
        launches = {launch.name: launch for launch in report.launches}
        for direction in report.host:
            program = report._compilation.programs[direction]
            code = {"Python": self.plain(self.comments.host(report.host[direction]))}
            if loops := program.sources.host_loops.values():
                code["C"] = self.plain(self.comments.host("\n".join(loops)))
            code["Host IR"] = self.plain(self.comments.host(host.to_text(program.lowered)))
            yield {"name": f"{direction} host code", "group": direction, "code": code, "facts": {}}
            for kernel in program.lowered.kernels:
                launch = launches[kernel.name]
                lines = self.comments.kernel(launch.source)
                language, lowered = "C", _Lowered(kernel.name, {}, {})
                if report.target != "cpu":
                    language, lowered = "Triton", self.lower(kernel, lines, report.target)
                kernel_ir = self.plain(self.comments.kernel(kernel_to_text(kernel)))
                often = "every iteration" if launch.in_host_loop else "once"
                yield {
                    "name": kernel.name,
                    "group": direction,
                    "code": {language: self.plain(lines), "Kernel IR": kernel_ir, **lowered.code},
                    "facts": {"programs": f"{launch.grid[0]:,}", "launched": often} | lowered.facts,
                    "compiledAs": lowered.name,
                }

    def lower(self, kernel: Kernel, lines: Sequence[Line], target: str) -> _Lowered:
        """Compile a kernel. The layers of a model have kernels that differ only in names, and share
        the result.
        """
        key = listings.anonymous(lines), kernel.warps, *(x.dtype for x in kernel.buffers)
        if key not in self.lowered:
            code, facts = _compile(kernel, lines, target.partition(":")[2])
            ids = {language: self.plain(text) for language, text in code.items()}
            self.lowered[key] = _Lowered(kernel.name, ids, facts)
        return self.lowered[key]


def _compile(
    kernel: Kernel, lines: Sequence[Line], arch: str
) -> tuple[dict[str, list[Line]], dict[str, str]]:
    """The kernel at each stage of Triton's compiler, and what it needs of the GPU."""
    try:
        with compiling():
            binary = compile_for(kernel, arch)
    except Exception as error:  # this is when the rest of the page is needed most
        message = f"{type(error).__name__}: {error}".splitlines()
        return {"Error": [Line(text, None) for text in message]}, {"compiles": "no"}
    registers, stack = binary.registers_and_stack
    return dict(listings.lowered(binary.asm, lines)), {
        "warps": str(kernel.warps),
        "registers": str(registers),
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
