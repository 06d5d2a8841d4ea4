"""Makes the summary of `make gpu-tune` from its data file. It needs no GPU, and no torch."""

from __future__ import annotations

import statistics
from collections import Counter
from collections.abc import Iterator
from typing import Any

from harness.gpu_report import Data, Row, escaped, line, number, table, title
from harness.tune_plan import AGAIN, CUSTOM, DEFAULT, distinct, plans, way

_NOISE = 0.03  # a smaller change of time is no reason to change a default
_HARMLESS = "ok", "skipped", "undecided", "out of time"


def failures(data: Data) -> list[Row]:
    """A variant may be left undecided or out of time, and so untimed. A default may not."""

    def has_failed(row: Row) -> bool:
        is_needed = row["kind"] in ("plan", "time") and row["way"] == DEFAULT
        return row["status"] != "ok" if is_needed else row["status"] not in _HARMLESS

    return [*filter(has_failed, data["results"])]


def _found(data: Data, kind: str, key: str) -> dict[tuple[str, str], Any]:
    """By program and way. Only a result that is known to be right counts."""
    rows = (x for x in data["results"] if x["kind"] == kind and x["status"] == "ok" and key in x)
    return {(row["name"], row["way"]): row[key] for row in rows}


def _cell(x: float | None) -> str:
    return number(x) if x else ""


def _ratio(a: float | None, b: float | None) -> str:
    return f"{a / b:.2f}" if a and b else ""


def _programs(data: Data) -> str:
    timed, estimated = _found(data, "time", "milliseconds"), _found(data, "estimate", "estimated")
    rows = []
    for label in plans(data["results"]):
        ours, again, custom = (timed.get((label, x)) for x in (DEFAULT, AGAIN, CUSTOM))
        model, custom_model = (estimated.get((label, x)) for x in (DEFAULT, CUSTOM))
        cells = _cell(ours), _cell(again), _cell(model), _ratio(ours, model)
        rows.append([label, *cells, _cell(custom), _cell(custom_model), _ratio(ours, custom)])
    ours = "Timed", "Timed again", "Estimated", "Timed over estimated"
    return table(["Program (ms)", *ours, "Custom, timed", "estimated", "Ours over custom"], rows)


def speed_ups(data: Data) -> dict[str, dict[str, float | None]]:
    """For each variant, over the default, in each program whose code it changes. None if that was
    not timed. Variants with the same code share one timing."""
    timed, found = _found(data, "time", "milliseconds"), {}
    for label, (default, *rows) in plans(data["results"]).items():
        first = distinct(rows)
        for row in rows:
            if row["digest"] != default["digest"]:
                before, after = (
                    timed.get((label, x["way"])) for x in (default, first[row["digest"]])
                )
                found.setdefault(row["way"], {})[label] = (
                    before / after if before and after else None
                )
    return found


def _fields(data: Data) -> Iterator[str]:
    changed, rows, idle = speed_ups(data), [], []
    unplanned = {x["way"] for x in data["results"] if x["kind"] == "plan" and x["status"] != "ok"}
    for field, about in data["fields"].items():
        # JSON has turned tuples into lists.
        names = [way({field: tuple(x) if isinstance(x, list) else x}) for x in about["values"]]
        if not {*names} & (changed.keys() | unplanned):
            idle.append(field)
        for name in filter(changed.__contains__, names):
            gains = {label: x for label, x in changed[name].items() if x}
            cells = [
                name,
                about["default"],
                f"{len(gains)} of {len(changed[name])}",
                "",
                "",
                "",
                "",
            ]
            if gains:
                mean = statistics.geometric_mean(gains.values())
                ends = [
                    f"{gains[x]:.2f} {x}" for x in (f(gains, key=gains.get) for f in (max, min))
                ]
                is_whole = len(gains) == len(changed[name]) and name not in unplanned
                is_better = is_whole and mean > 1 + _NOISE and min(gains.values()) > 1 - _NOISE
                cells[3:] = f"{mean:.2f}", *ends, "yes" if is_better else ""
            rows.append(cells)
    header = "Variant", "Default", "Programs timed", "Speed-up, mean", "Best", "Worst", "Better"
    yield table(header, rows)
    if idle:
        yield escaped(f"No value that was tried changed any program's code: {', '.join(idle)}.")


def _constants(data: Data) -> str:
    timed = _found(data, "constant", "value")
    rows = [
        [name, number(assumed), _cell(found := timed.get((name, ""))), _ratio(found, assumed)]
        for name, assumed in data["constants"].items()
    ]
    return table(["Constant", "In the model", "Timed", "Timed over the model's"], rows)


def _kernels(data: Data) -> str:
    """The profiler knows a kernel only by its name, so those that share one are averaged."""
    profiles, rows = _found(data, "profile", "kernels"), []
    for key, kernels in _found(data, "estimate", "kernels").items():
        for name in dict.fromkeys(x["name"] for x in kernels):
            alike = [x for x in kernels if x["name"] == name]
            times = [max(x["bounds"].values()) for x in alike]
            model = statistics.fmean(times, [x["launches"] for x in alike])
            _, timed = profiles.get(key, {}).get(name, (0, None))
            bound = max(alike[0]["bounds"], key=alike[0]["bounds"].get)
            rows.append([key[0], name, bound, _cell(timed), _cell(model), _ratio(timed, model)])
    header = "Program", "Kernel", "Bound by", "Timed, us", "Estimated, us", "Timed over estimated"
    return table(header, rows)


def markdown(data: Data) -> str:
    statuses = Counter(row["status"] for row in data["results"])
    counts = ", ".join(f"{count} {status}" for status, count in statuses.items())
    parts = [escaped(title(data)), f"Jobs: {counts}."]
    if notable := failures(data) + [x for x in data["results"] if x["status"] == "undecided"]:
        parts.append("\n".join(f"- {escaped(line(row))}" for row in notable))
    parts += ["## Programs", _programs(data), "## Fields", *_fields(data)]
    if any(row["kind"] == "constant" for row in data["results"]):
        parts += ["## The model", _constants(data), _kernels(data)]
    return "\n\n".join(parts) + "\n"
