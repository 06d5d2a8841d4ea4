"""Put a GPU's results into the manual: docs/gpu-check.json, its tables and its chart.

With no file named, the page is made again from the results that the manual already has.
"""

from __future__ import annotations

import argparse
import json
import sys
from pathlib import Path

from harness import gpu_report

DOCS = Path(__file__).resolve().parent.parent / "docs"
_MARK = "<!-- `make gpu-check-page` writes all that follows. -->\n"
_NONE = "There are no results: this check has not been run on a GPU.\n"


def publish(results: Path | None, docs: Path = DOCS) -> None:
    kept, page, chart = (docs / f"gpu-check.{suffix}" for suffix in ("json", "md", "svg"))
    head = page.read_text().partition(_MARK)[0]
    if results is None and not kept.exists():
        chart.unlink(missing_ok=True)
        page.write_text(f"{head}{_MARK}\n{_NONE}")
        return
    text = (results or kept).read_text()
    data = json.loads(text)
    if not data["machine"]["gpu"]:
        raise ValueError("the results did not come from a GPU")
    tables, picture = gpu_report.markdown(data), gpu_report.chart(data)
    kept.write_text(text)
    chart.write_text(picture)
    page.write_text(f"{head}{_MARK}\n{tables}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", nargs="?", type=Path, help="a gpu-check.json from a GPU")
    try:
        publish(parser.parse_args().results)
    except (OSError, ValueError) as error:
        sys.exit(f"The manual was left as it was: {error}")
    except (KeyError, TypeError):
        sys.exit("The manual was left as it was: the file is not one that `make gpu-check` wrote")


if __name__ == "__main__":
    main()
