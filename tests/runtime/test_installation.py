"""What tritongrad needs of the machine: a C compiler, Triton, and the GPU's own limits."""

import os
import subprocess
import sys
import types
from pathlib import Path

import pytest
import torch
from triton.runtime import build

from support.targets import TRITON, Target, rand
from tritongrad.runtime import launch, toolchain

ROOT = Path(__file__).parents[2]
COMMANDS = ["gcc -O1 -DONE=1", "env gcc", "nice -n 1 gcc -O1", "env A=1 gcc -I '/no such'", " "]


@pytest.mark.parametrize("command", COMMANDS)
def test_cc_with_flags_or_a_launcher_builds_c_kernels(command, monkeypatch):
    monkeypatch.setenv("CC", command)
    assert Target("cpu").explain(torch.sin, rand(3)).target == "cpu"
    Target("cpu").agree(torch.sin, [rand(3)])
    optimizations = [word for word in toolchain.find().command if word.startswith("-O")]
    assert optimizations[-1] == ("-O1" if "-O1" in command else "-O2")


@pytest.mark.parametrize("command", COMMANDS)
def test_cc_with_flags_or_a_launcher_does_not_break_tritons_launcher(
    command, monkeypatch, tmp_path
):
    """On a GPU, Triton builds a Python extension like this one during a kernel's first launch."""
    source = """#include <Python.h>
        static PyModuleDef module = {PyModuleDef_HEAD_INIT, "stub"};
        PyMODINIT_FUNC PyInit_stub(void) { return PyModule_Create(&module); }
    """
    monkeypatch.setenv("CC", command)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    if hasattr(build, "_find_compiler"):  # newer Tritons remember the first that they find
        monkeypatch.setattr(build, "_find_compiler", build._find_compiler.__wrapped__)
    built = []

    def first_launch(*args, **options):
        built.append(build.compile_module_from_src(source, "stub").__name__)
        return types.SimpleNamespace(asm={})

    monkeypatch.setattr(launch, "_jit_function", lambda *args: {(1,): first_launch})
    monkeypatch.setattr(launch.Launcher, "interpret", launch.Launcher.dispatch)
    TRITON.compile(torch.sin)(torch.ones(3))
    assert built == ["stub"] and os.environ["CC"] == command


@pytest.mark.slow
def test_only_the_triton_target_needs_triton():
    script = """if True:
        import sys
        sys.modules["triton"] = None  # importing it now fails
        import torch, tritongrad
        from tritongrad import command
        x = torch.ones(3, requires_grad=True)
        tritongrad.compile(torch.sin, fullgraph=True)(x).sum().backward()
        assert torch.allclose(x.grad, x.cos())
        on_triton = tritongrad.compile(torch.sin, target="triton")
        assert tritongrad.explain(on_triton, x).kernels
        try:
            on_triton(x)
        except tritongrad.TritongradError as error:
            print(error)
        command.main(["check"])
    """
    output = subprocess.check_output([sys.executable, "-c", script], text=True, cwd=ROOT)
    assert "needs Triton, which is not installed" in output
    assert "Triton      not installed" in output and "ok: error" in output
