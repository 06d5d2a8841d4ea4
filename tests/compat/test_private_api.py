"""The lint rule finds each kind of private use, and no hook in compat/ lacks a probe."""

import ast
from pathlib import Path

import private_api
import pytest

from tritongrad import compat
from tritongrad.compat.triton import triton_faults

PRIVATE = [
    "import torch._dynamo",
    "from torch.utils import _pytree as pytree",
    "from torch._subclasses.fake_tensor import FakeTensor",
    "torch._C._is_tracing()",
    "x._version",
    "class Mine(nn.Module):\n def f(self): return self._modules",
    "getattr(x, '_base', None)",
    "vars(x)['_exceptions']",
    "vars(x).get('__dynamo_disable')",
    "name == '_inv'",
    "module.startswith('torch._ops')",
    "size.node.expr",
    "self.env.replacements",
    "frame.f_locals",
    "'expandable' not in str(error)",
    "str(error).startswith('Could not run')",
]
PUBLIC = [
    "class Mine:\n def __init__(self): self._a = 1\n def f(self, other): return other._a",
    "class Mine:\n _a = 1\n def _f(self): return getattr(self, '_a'), self._f",
    "point._replace(x=1), hasattr(cls, '_fields'), x.__dict__, aten._safe_softmax",
    "from tritongrad.frontend.capture import _attempt\nfrom __future__ import annotations",
]


@pytest.mark.parametrize("text", PRIVATE)
def test_a_private_use_is_found_outside_compat(text):
    another_layer = {"ir/nodes.py": "class Op:\n _version = 1"}
    assert private_api.faults({"tritongrad/driver/graph.py": text, **another_layer})
    assert not private_api.faults({"tritongrad/compat/torch/torch_nn.py": text})


@pytest.mark.parametrize("text", PUBLIC)
def test_our_own_private_names_pass(text):
    assert private_api.faults({"tritongrad/driver/graph.py": text}) == []


def hooks_of(path):
    """The public names of a module, other than its type variables and its plain records."""
    for node in ast.parse(path.read_text()).body:
        match node:
            case ast.Assign([ast.Name("__all__")], names):
                yield from ast.literal_eval(names)
            case ast.ClassDef(bases=[ast.Name("NamedTuple")]):
                pass
            case ast.Assign(value=ast.Call(ast.Name("TypeVar" | "ParamSpec"))):
                pass
            case ast.FunctionDef(name) | ast.ClassDef(name):
                yield name
            case ast.Assign([ast.Name(name)]) | ast.AnnAssign(ast.Name(name)):
                yield name


def test_every_hook_has_a_probe():
    """A probe is a test in this folder that uses the hook as `module.name`."""
    modules = Path(compat.__file__).parent.rglob("*.py")
    hooks = {f"{x.stem}.{name}" for x in modules for name in hooks_of(x) if name[0] != "_"}
    trees = [ast.parse(path.read_text()) for path in Path(__file__).parent.glob("test_*.py")]
    tests = [x for tree in trees for x in tree.body if getattr(x, "name", "").startswith("test_")]
    used = {
        ast.unparse(x) for test in tests for x in ast.walk(test) if isinstance(x, ast.Attribute)
    }
    # test_triton_faults.py goes through this table, and fails for an entry that it cannot show.
    used |= {f"triton_faults.{name}" for name in triton_faults.FAULTS}
    assert "torch_tensors.version" in hooks
    assert not hooks - used, sorted(hooks - used)
