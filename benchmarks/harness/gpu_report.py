"""Makes the tables and the chart from the GPU check's data file. It needs no GPU, and no torch."""

from __future__ import annotations

import html
import math
import re
import statistics
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

Data = Mapping[str, Any]  # the whole file
Row = Mapping[str, Any]  # one of its "results"

COMPILERS = "JAX", "Inductor"
_CONTENDERS = "tritongrad", "tritongrad, graphed", "eager", "eager, graphed", "nn.LSTM", *COMPILERS
# Milliseconds for FlashRNN's Triton LSTM, forward plus backward on an H100, by our label for its
# sizes. They are read from head_dim--lstm.svg in github.com/NX-AI/flashrnn.
PUBLISHED = {"block_lstm:1024x16x24x32:bf16": 4.1, "block_lstm:1024x16x12x64:bf16": 18.9}
_GOALS = {"eager": (["eager"], 100), "the best compiler": (COMPILERS, 5)}  # the peers, the speed-up
_CHECKS = {"program": "Programs", "case": "Cases", "probe": "Probes"}
_PASSING = "ok", "skipped"


def escaped(text: Any) -> str:
    """As one line of Markdown that shows just this text."""
    return re.sub(r"[\\`*_\[\]|~$#]", r"\\\g<0>", html.escape(" ".join(str(text).split()), False))


def table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    cells = [[escaped(x) for x in row] for row in (header, *rows)]
    cells.insert(1, ["---", *["--:"] * (len(header) - 1)])
    return "\n".join(f"| {' | '.join(row)} |" for row in cells)


def title(data: Data) -> str:
    machine = data["machine"]
    where = machine["gpu"] or "No GPU: the kernels ran as PTX on a CPU, and nothing was timed"
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    return f'{where}. {versions}. Full size "{data["size"]}". {data["date"]}.'


def line(row: Row) -> str:
    what = " ".join(filter(None, [row["kind"], row["name"], row["way"] and f"({row['way']})"]))
    notes = [row["status"], row.get("detail")]
    if "shortened" in row:
        notes.append(f"decided at the shorter size {tuple(row['shortened'])}")
    if "milliseconds" in row:
        notes.append(f"{number(row['milliseconds'])} ms")
    return f"{what}: {', '.join(filter(None, notes))}"


def failures(data: Data) -> list[Row]:
    """The jobs of tritongrad's that did not pass. A peer's failure is not one of them."""
    ours = (x for x in data["results"] if x["kind"] in _CHECKS or x["way"].startswith("tritongrad"))
    return [row for row in ours if row["status"] not in _PASSING]


def number(x: float) -> str:
    return f"{x:.3g}" if x < 100 else f"{x:,.0f}"


def _timed(data: Data) -> dict[str, dict[str, Row]]:
    """By program, and then by contender. It is empty unless the results came from a GPU."""
    programs: dict[str, dict[str, Row]] = {}
    for row in data["results"]:
        if row["kind"] == "time" and data["machine"]["gpu"]:
            programs.setdefault(row["name"], {})[row["way"]] = row
    return programs


def _milliseconds(row: Row | None) -> float | None:
    """Only a result that is known to be right has a time."""
    return row["milliseconds"] if row and row["status"] == "ok" else None


def _speed_up(rows: Mapping[str, Row], peers: Sequence[str]) -> float | None:
    """Over the fastest of `peers`."""
    ours = _milliseconds(rows.get("tritongrad"))
    times = [time for peer in peers if (time := _milliseconds(rows.get(peer)))]
    return min(times) / ours if ours and times else None


def _cell(row: Row | None) -> str:
    if time := _milliseconds(row):
        return number(time)
    return row["status"] if row and row["status"] != "skipped" else ""


def _times(data: Data) -> str:
    lines = []
    for name, rows in _timed(data).items():
        ratios = (_speed_up(rows, peers) for peers, _ in _GOALS.values())
        cells = [_cell(rows.get(contender)) for contender in _CONTENDERS]
        lines.append([name, *cells, *(number(x) if x else "" for x in ratios)])
    return table(["Program (ms)", *_CONTENDERS, "Over eager", "Over compilers"], lines)


def _goals(data: Data) -> Iterator[str]:
    timed = _timed(data)
    programs = [rows for name, rows in timed.items() if name not in PUBLISHED]
    for what, (peers, goal) in _GOALS.items():
        if ratios := [x for rows in programs if (x := _speed_up(rows, peers))]:
            yield (
                f"- The goal is {goal} times as fast as {what}. Of {len(ratios)} programs timed"
                f" beside it, {sum(x >= goal for x in ratios)} reached that, and the geometric mean"
                f" is {number(statistics.geometric_mean(ratios))}."
            )
    for label, published in PUBLISHED.items():
        if data["size"] == "gpu" and (
            ours := _milliseconds(timed.get(label, {}).get("tritongrad"))
        ):
            yield (
                f"- {escaped(label)} took {number(ours)} ms. FlashRNN's Triton LSTM is published at"
                f" {published} ms on an H100, which is {number(published / ours)} times that."
            )


def _checks(data: Data) -> str:
    groups: dict[str, Counter[str]] = {}
    for row in data["results"]:
        if row["kind"] in _CHECKS:
            label = ", ".join(filter(None, [_CHECKS[row["kind"]], row["way"]]))
            status = row["status"] if row["status"] in _PASSING else "other"
            groups.setdefault(label, Counter())["shortened" if "shortened" in row else status] += 1
    columns = "ok", "shortened", "skipped", "other"
    return table(
        ["Checks", "Passed", "Passed with a shorter loop", "Skipped", "Did not pass"],
        ([label, *(counts[column] for column in columns)] for label, counts in groups.items()),
    )


def markdown(data: Data) -> str:
    parts = [escaped(title(data)), _checks(data)]
    if notable := [x for x in data["results"] if x["status"] not in _PASSING or "shortened" in x]:
        untimed = ({k: v for k, v in row.items() if k != "milliseconds"} for row in notable)
        parts.append("\n".join(f"- {escaped(line(row))}" for row in untimed))
    if _timed(data):
        parts += [_times(data), "\n".join(_goals(data))]
        parts.append("![Speed-ups over eager and over compilers](gpu-check.svg)")
    return "\n\n".join(filter(None, parts)) + "\n"


def chart(data: Data) -> str:
    """Bars on a logarithmic scale, as SVG: a plotting library may not be installed."""
    series = {"eager": (["eager"], "#4477aa"), "the best compiler": (COMPILERS, "#ee7733")}
    programs = {name: rows for name, rows in _timed(data).items() if name not in PUBLISHED}

    def x(ratio: float) -> float:
        return 340 + 100 * min(max(math.log10(ratio), -2), 3)

    def text(left: float, top: float, words: str, more: str = "") -> str:
        return f'<text x="{left:.0f}" y="{top}" {more}>{html.escape(words)}</text>'

    height = 90 + 36 * len(programs)
    heading = f'{data["machine"]["gpu"]}: forward plus backward, float32, size "{data["size"]}"'
    parts = ['<rect width="100%" height="100%" fill="white"/>', text(10, 20, heading)]
    for ratio in (0.01, 0.1, 1, 10, 100, 1000):
        parts.append(f'<path d="M{x(ratio):.0f} 50V{height - 30}" stroke="#ccc"/>')
        parts.append(text(x(ratio), height - 14, f"{ratio:g}x", 'text-anchor="middle"'))
    parts += [text(10, 76 + 36 * place, name) for place, name in enumerate(programs)]
    for i, (label, (peers, colour)) in enumerate(series.items()):
        parts.append(text(140 + 160 * i, 42, f"Speed-up over {label}", f'fill="{colour}"'))
        for place, rows in enumerate(programs.values()):
            if ratio := _speed_up(rows, peers):
                top, (left, right) = 58 + 36 * place + 14 * i, sorted([x(1), x(ratio)])
                bar = f'x="{left:.0f}" y="{top}" width="{right - left:.0f}" height="12"'
                parts.append(f'<rect {bar} fill="{colour}"/>')
                parts.append(text(right + 4, top + 10, number(ratio)))
    frame = f'width="700" height="{height}" font-family="sans-serif" font-size="12"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {frame}>', *parts, "</svg>\n"])
