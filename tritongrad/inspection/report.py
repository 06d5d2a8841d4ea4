"""What `explain` returns."""

from __future__ import annotations

import os
from pathlib import Path

from tritongrad.inspection import page, summary
from tritongrad.inspection.findings import Findings


class Report(Findings):
    """What one call, forward plus backward, would run. `str(report)` is a summary."""

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one self-contained HTML page. It shows the call both for a GPU and for this CPU.

        This compiles each Triton kernel to PTX, which needs no GPU.
        """
        own = self.target.partition(":")[0]
        others = [Findings(self._compilation.retarget(x)) for x in ("triton", "cpu") if x != own]
        # With no C compiler, "cpu" is the reference target again.
        reports = [self, *(x for x in others if x.target != "reference")]
        Path(path).write_text(page.render(reports), encoding="utf-8")

    def __repr__(self) -> str:
        return summary.Summary(self).text()

    def _repr_html_(self) -> str:
        return page.render_summary(self)
