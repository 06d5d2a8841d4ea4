"""The wheel and the source distribution hold all that they need."""

import os
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.slow

# It touches the linked folders, each kind of package data, and each way into the package.
USER = """
import pickle, sys
from importlib.metadata import distributions
import torch

xs = torch.randn(5, 3, requires_grad=True)
smooth = pickle.loads(open("function.pickle", "rb").read())  # this imports tritongrad
assert smooth(xs).shape == (3,)

import tritongrad, tritongrad.ir, tritongrad.passes

def decay(xs):
    h = torch.zeros(3)
    for x in xs:
        h = torch.tanh(0.5 * h + x)
    return h

comparison = tritongrad.compare(tritongrad.compile(decay, target="cpu", fullgraph=True), xs)
assert comparison, comparison
report = tritongrad.explain(decay, xs)
assert report.target == "cpu" and "scan" in report._repr_html_()
report.save("report.html")

(wheel,) = distributions(path=[sys.argv[1]])
entries = {x.group: x.load() for x in wheel.entry_points}
assert entries["console_scripts"](["cache", "clear"]) == 0
assert torch.allclose(torch.compile(decay, backend=entries["torch_dynamo_backends"])(xs), decay(xs))

ours = [x for name, x in sys.modules.items() if name.partition(".")[0] == "tritongrad"]
assert all(x.__file__.startswith(sys.argv[1]) for x in ours)
"""


@pytest.fixture
def tree(tmp_path):
    """A copy of the checkout, since a build leaves files in it."""
    ignored = shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__")
    return shutil.copytree(ROOT, tmp_path / "tree", symlinks=True, ignore=ignored)


def build(kind, tree):
    script = f"from setuptools import build_meta; build_meta.build_{kind}('../dist')"
    subprocess.run([sys.executable, "-c", script], cwd=tree, check=True, capture_output=True)
    (archive,) = (tree.parent / "dist").iterdir()
    return archive


def test_the_wheel_runs_outside_the_checkout(tree, tmp_path):
    with zipfile.ZipFile(build("wheel", tree)) as wheel:
        wheel.extractall(site := tmp_path / "site")
    (home := tmp_path / "home").mkdir()
    shutil.copy(tree / "tests" / "released" / "function.pickle", home)
    shutil.copytree(tree / "tests" / "support", home / "support")  # the pickle's function
    shutil.rmtree(tree)
    (home / "user.py").write_text(USER)
    environment = os.environ | {
        "PYTHONPATH": str(site),
        "TRITONGRAD_CACHE_DIR": str(home / "cache"),
    }
    subprocess.run([sys.executable, "user.py", site], cwd=home, env=environment, check=True)
    assert "<html" in (home / "report.html").read_text()
    assert (site / "tritongrad" / "py.typed").exists()


def test_the_source_distribution_has_all_that_its_tests_need(tree):
    with tarfile.open(build("sdist", tree)) as archive:
        packed = {name.partition("/")[2] for name in archive.getnames()}
    needed = (x for name in ("tests", "benchmarks", "examples") for x in (tree / name).rglob("*.*"))
    assert {str(x.relative_to(tree)) for x in needed} <= packed
