"""The manual's examples, and the demo, run."""

import inspect
import re
import runpy
import sys
from pathlib import Path

import pytest

import tritongrad

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLES = {
    f"{page.stem}-{number}": code
    for page in PAGES
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_example(name, tmp_path):
    (script := tmp_path / "example.py").write_text(EXAMPLES[name])
    runpy.run_path(str(script), run_name="__main__")


def demo(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["char_model.py", *map(str, arguments)])
    runpy.run_path(str(ROOT / "examples" / "char_model.py"), run_name="__main__")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.slow
def test_the_demo_learns(encoding, tmp_path, monkeypatch, capsys):
    (text := tmp_path / "text.txt").write_bytes(("a café\r\n" * 9).encode(encoding))
    demo(monkeypatch, text, "--steps", 3)
    output = capsys.readouterr().out
    first, last = map(float, re.search(r"loss: (\S+) -> (\S+)", output).groups())
    assert "62 characters, 6 different" in output and last < first
    native, triton = map(float, re.findall(r"against eager: (\S+)", output))
    assert native < 1e-4 and triton < 1e-4
    assert {*output.partition("sample:")[2]} == {*"a café\n"}


def test_the_demo_names_a_file_that_it_cannot_use(tmp_path, monkeypatch, capsys):
    with pytest.raises(SystemExit):
        demo(monkeypatch, tmp_path / "missing.txt")
    assert "cannot read" in capsys.readouterr().err


def test_the_api_page_has_each_public_name_and_signature():
    page = (ROOT / "docs" / "api.md").read_text().replace('"', "'")
    for name in tritongrad.__all__:
        if inspect.isfunction(fn := getattr(tritongrad, name)):
            parameters = inspect.signature(fn).parameters.values()
            name += str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters]))
        assert f"`{name}`" in page


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", x).replace(" ", "-") for x in headings]


@pytest.mark.parametrize("name", ["architecture.md", "extending.md", "testing.md"])
def test_the_files_and_folders_that_a_page_names_exist(name):
    """A page may leave out the first folders of a path."""
    folders = [ROOT / x for x in ("ir", "passes", "tritongrad", "tests", "benchmarks")]
    paths = [f"{x}/" if x.is_dir() else str(x) for top in folders for x in (top, *top.rglob("*"))]
    named = re.findall(r"`(\w[\w/]*(?:/|\.py|\.h))`", (ROOT / "docs" / name).read_text())
    assert [x for x in named if not any(path.endswith(f"/{x}") for path in paths)] == []
