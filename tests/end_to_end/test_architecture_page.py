"""The worked example of docs/architecture.md shows what the compiler really produces."""

import re
import runpy
from pathlib import Path

import pytest

PAGE = (Path(__file__).parents[2] / "docs" / "architecture.md").read_text()
LISTINGS = dict(re.findall(r"<!-- listing: (.*) -->\n```\w*\n((?s:.*?))```", PAGE))


@pytest.fixture(scope="module")
def texts(tmp_path_factory):
    """All that `explain` gives for the page's example, by the names that the page uses."""
    script = tmp_path_factory.mktemp("page") / "decay.py"
    script.write_text(re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1])
    report = runpy.run_path(str(script))["report"]
    host = {f"{direction} host code": text for direction, text in report.host.items()}
    return {**report.stages, **report.kernels, **host, "explain": str(report)}


def test_the_page_follows_the_loop_through_every_step():
    steps = {"capture", "linearize", "transpose", "explain", "backward_scan_0"}
    assert steps <= LISTINGS.keys()


@pytest.mark.parametrize("name", LISTINGS)
def test_a_listing_is_real(name, texts):
    """The page leaves out source locations, and may leave out the first and the last lines."""
    text = re.sub(r" loc\(.*?\)|^ *# decay.py:.*\n", "", texts[name], flags=re.MULTILINE)
    assert LISTINGS[name] in text + "\n", text
