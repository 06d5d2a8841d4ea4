"""The HTML page, and the differences between passes that it shows."""

import html
import json
import os
import re
import runpy
import shutil
import subprocess
from html.parser import HTMLParser

import pytest
import torch
import triton

import tritongrad
from tritongrad.inspection import diff

# A folder's name, a comment and a string that would each break out of a careless page.
FOLDER = "<img src=x onerror=alert(1)> \"&amp;' {{7*7}}"
SOURCE = """\
import torch

PASSWORD = "not for the page"


def smooth(xs, θ):
    h = xs[0]  # </script><script>alert(2)</script>
    for x in xs:  # <!-- <b onclick="alert(3)">
        h = torch.tanh(θ * h + x) * len("</code></div><iframe>")
    return h
"""


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(text)
        self.names = [tag for tag, _ in self.tags]
        self.attributes = {name for _, attributes in self.tags for name, _ in attributes}

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, attributes))

    def handle_data(self, data):
        self.text += data


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root = tmp_path_factory.mktemp("page")
    (file := root / f"{FOLDER}.py").write_text(SOURCE, encoding="utf-8")
    smooth = runpy.run_path(str(file))["smooth"]
    report = tritongrad.explain(smooth, torch.randn(9, 4), torch.rand(4, requires_grad=True))
    report.save(root / "page.html")
    text = (root / "page.html").read_text(encoding="utf-8")
    return report, root / "page.html", text, data_in(text)


def data_in(text):
    return json.loads(re.search(r'type="application/json">(.*?)</script>', text)[1])


def test_the_users_text_stays_text(saved):
    report, _, text, data = saved
    for page in Page(text), Page(report._repr_html_()):
        assert not {"img", "iframe"} & {*page.names}
        assert not any(name.startswith("on") or name in ("src", "href") for name in page.attributes)
        assert f"{FOLDER}.py:8" in page.text and SOURCE.splitlines()[7].strip() in page.text
    assert Page(text).names.count("script") == 2 and "<script" not in report._repr_html_()
    assert [line for _, line, _ in data["files"][0]["lines"]] == SOURCE.splitlines()[5:]


def test_the_page_holds_no_more_of_the_file_and_can_fetch_nothing(saved):
    text = saved[2]
    assert "not for the page" not in text
    assert "default-src 'none'" in text and not re.search(r"https?:|@import|url\(", text)


def test_every_language_leads_back_to_the_users_line(saved):
    data = saved[3]
    (line,) = (id for number, _, id in data["files"][0]["lines"] if number == 9)
    cpu, gpu = (
        next(x for x in target["kernels"] if x["name"] == "forward_scan_0")
        for target in data["targets"]
    )
    code = cpu["code"] | gpu["code"] | {"IR": data["targets"][0]["passes"][0]["listing"]}
    signs = {"C": "tanh", "Triton": "= tanh32(", "TTIR": "ex2.approx", "TTGIR": "ex2.approx"}
    for language, sign in (
        signs | {"PTX": "ex2.approx", "IR": "= tanh", "Kernel IR": "tanh"}
    ).items():
        rows = data["listings"][code[language]]
        assert {id for _, text, id, _ in rows if sign in text} == {line}, language
        assert not any("loc(" in text or ".loc" in text.split() for _, text, _, _ in rows)
    assert 0 < int(gpu["facts"]["registers"]) <= 255 and gpu["facts"]["spills"] == "none"


def test_each_pass_is_compared_with_the_stage_that_it_read(saved):
    parents = {x["name"]: x["parent"] for x in saved[3]["targets"][0]["passes"]}
    assert parents["forward"] == parents["linear"] == "insert_accumulators"
    assert parents["transpose"] == "linear" and parents["backward.strip_markers"] == "transpose"
    assert parents["forward.legalize"] == "forward.hoist" and not parents["capture"]


def test_only_kernels_that_differ_in_names_alone_share_their_assembly(tmp_path):
    def fn(x, first, second, third):
        for bias in (first, second, third):
            x = (x + bias).lgamma()
        return x

    x = torch.rand(4)
    compiled = tritongrad.compile(fn, target="triton:gfx942")
    tritongrad.explain(compiled, x, x + 1, x + 2, x.half()).save(tmp_path / "page.html")
    _, *kernels = data_in((tmp_path / "page.html").read_text("utf-8"))["targets"][0]["kernels"]
    first, second, third = (kernel["code"] for kernel in kernels)
    assert first["Triton"] != second["Triton"]
    assert first["AMDGCN"] == second["AMDGCN"] != third["AMDGCN"]


def test_a_kernel_that_triton_rejects_does_not_cost_the_page(saved, tmp_path, monkeypatch):
    def reject(*args):
        raise RuntimeError("out of resources")

    monkeypatch.setattr(triton, "compile", reject)
    saved[0].save(tmp_path / "page.html")
    data = data_in((tmp_path / "page.html").read_text("utf-8"))
    kernel = data["targets"][1]["kernels"][1]
    assert list(kernel["code"]) == ["Triton", "Kernel IR", "Error"]
    assert kernel["facts"]["compiles"] == "no"
    assert data["listings"][kernel["code"]["Error"]][0][1] == "RuntimeError: out of resources"


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_a_browser_shows_it(saved, tmp_path):
    flags = ["--headless", "--disable-gpu", "--disable-background-networking", "--disable-sync"]
    flags += ["--disable-component-update", "--disable-quic", "--no-first-run"]
    flags += [f"--user-data-dir={tmp_path}", *["--no-sandbox"] * (os.geteuid() == 0)]
    address = saved[1].as_uri() + "#target=triton:sm_90&view=Kernels&language=TTIR&line=4"
    command = ["chromium", *flags, "--dump-dom", address]
    dom = subprocess.run(command, capture_output=True, encoding="utf-8", check=True).stdout
    body = dom[: dom.index('<script id="data"')]
    chosen = re.findall(r'<div class="row[^"]*chosen"[^>]*>(.*?)</div>', body)
    lines = [html.unescape(re.sub("<[^>]*>", "", row)) for row in chosen]
    assert lines[0].startswith("9" + SOURCE.splitlines()[8])
    assert any("__nv_tanhf" in line for line in lines[1:])
    assert not {"img", "iframe", "script"} & {*Page(body).names}


def changes(old, new):
    header = "tritongrad.ir version 1\n"
    found = diff.compare(diff.lines_of(header + old), diff.lines_of(header + new))
    assert [x.line.text for x in found if x.mark != "-"] == new.splitlines()
    return [(x.mark, x.line.text, x.before)[: 2 + bool(x.before)] for x in found if x.mark != " "]


def chain(*ops):
    lines = [f"%{i} = {op} %{i - 1} : f32" for i, op in enumerate(ops, 1)]
    return "\n".join(["func @f(%0: f32) {", *lines, f"return %{len(ops)}", "}"])


def test_renumbering_is_no_difference():
    assert changes(chain(*["sin", "cos"] * 50), chain("exp", *["sin", "cos"] * 50)) == [
        ("+", "%1 = exp %0 : f32"),
        ("~", "%2 = sin %1 : f32", "%2 = sin %0 : f32"),
    ]


def test_a_removed_value_is_told_from_the_one_that_took_its_number():
    assert changes(chain("neg", "sin", "cos"), chain("sin", "cos")) == [
        ("-", "%1' = neg %0 : f32"),
        ("~", "%1 = sin %0 : f32", "%1 = sin %1' : f32"),
    ]


def test_ops_that_look_alike_are_told_apart_by_their_operands():
    old = "func @f(%a: f32, %b: f32) {\n%1 = mul %a, %a\n%2 = mul %b, %b\n%3 = sub %1, %2\n}"
    new = "func @f(%a: f32, %b: f32) {\n%1 = mul %b, %b\n%2 = mul %a, %a\n%3 = sub %2, %1\n}"
    assert changes(old, new) == [(">", "%1 = mul %b, %b")]
