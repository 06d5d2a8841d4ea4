"""What users stored with the first release still loads. tests/ir/ does the same for IR text."""

import pickle
import pickletools
from pathlib import Path

import torch

import tritongrad
from support import released
from support.oracle import assert_same
from tritongrad.driver.module import unwrap
from tritongrad.options import Options

RELEASED = Path(__file__).parents[1] / "released"
XS = torch.linspace(-1, 1, 30).reshape(10, 3)


def test_a_state_dict_loads():
    module = tritongrad.compile(released.Cell(), target="reference", fullgraph=True)
    module.weight.data.zero_()
    module.load_state_dict(torch.load(RELEASED / "state_dict.pt"))
    assert_same(module(XS), released.Cell()(XS), "the output")


def test_a_pickled_module_loads_with_its_options():
    module = torch.load(RELEASED / "module.pt", weights_only=False)
    assert unwrap(module)[1] == Options("reference", True, None, "sqrt")
    assert_same(module(XS), released.Cell()(XS), "the output")


def test_a_pickled_function_loads_with_its_options():
    function = pickle.loads((RELEASED / "function.pickle").read_bytes())
    assert unwrap(function) == (released.smooth, Options("reference", dynamic=True))
    assert_same(function(XS), released.smooth(XS), "the output")


def test_a_pickled_module_that_holds_our_objects_loads():
    module = torch.load(RELEASED / "nested.pt", weights_only=False)
    assert module.functions == released.Nested().functions
    expected = released.Cell()(XS) + released.smooth(XS) + torch.eye(3)[1] + XS.sum(0)
    assert_same(module(XS), expected, "the output")


def test_todays_pickles_name_only_these_modules():
    """If one of them moves, its old path goes into tritongrad/released_paths.py."""
    data = pickle.dumps(tritongrad.compile(released.Nested()))
    strings = {text for _, text, _ in pickletools.genops(data) if isinstance(text, str)}
    assert {text for text in strings if text.startswith("tritongrad")} == {
        "tritongrad.api",
        "tritongrad.control_flow",
        "tritongrad.differentiation",
        "tritongrad.driver.compiled",
        "tritongrad.driver.module",
        "tritongrad.inspection.explanation",
        "tritongrad.options",
        "tritongrad.recurrence",
        "tritongrad.tensor_array",
    }
