"""The before-and-after example that opens each pass is real. docs/extending.md gives the format."""

import importlib
import inspect
import pkgutil
import re
import textwrap
import types
from pathlib import Path
from typing import NamedTuple

import pytest

from support import ir_text, low_irs
from tritongrad import ir, passes
from tritongrad.ir import kernel
from tritongrad.passes import pipeline
from tritongrad.passes.loops.parallel_in_time.affine import affine_recurrence
from tritongrad.passes.optimize.simplify import simplify

LONG_EXAMPLES = Path(__file__).parent / "examples"
MODULES = [
    importlib.import_module(module.name)
    for module in pkgutil.walk_packages(passes.__path__, "tritongrad.passes.")
]
GIVEN = {
    "machine": ir_text.MACHINE,
    "extern_rule": ir_text.PASSES.extern_rule,
    "simplify": simplify,
    "gpu_kernel": lambda f: kernel.to_text(low_irs.only_kernel(ir.to_text(f).partition("\n")[2])),
    "rewrite_loops": ir_text.rewrite_loops,
    "affine_recurrence": affine_recurrence,
}
BLOCK = re.compile(r"^(?:Before|After `(.+)`):\n((?:\n|    .*\n)+)", re.MULTILINE)


class Example(NamedTuple):
    module: object
    before: str
    action: str  # a pass's name, or an expression
    after: str

    def output(self):
        before = ir_text.parse(self.before) if self.before.startswith("func") else self.before
        if self.action in pipeline.NAMES:
            return ir_text.run(self.action, before)
        return eval(self.action, GIVEN | vars(self.module) | {"before": before})

    def check(self):
        output = self.output()
        if isinstance(output, str):
            assert re.sub(r"//.*", "", output).split() == re.sub(r"//.*", "", self.after).split()
            return
        outputs = output if isinstance(output, tuple) else [output]
        functions = [x for x in outputs if isinstance(x, ir.Function)]
        texts = re.split(r"\n(?=func )", self.after)
        for function, text in zip(functions, texts, strict=True):
            ir_text.assert_same_text(function, text)


def examples_in(module, text):
    before = None
    for action, block in BLOCK.findall(text + "\n"):
        if action:
            yield Example(module, before, action, textwrap.dedent(block).strip())
        else:
            before = textwrap.dedent(block).strip()


def long_example(module):
    return LONG_EXAMPLES / f"{module.__name__.rpartition('.')[2]}.txt"


def examples_of(module):
    yield from examples_in(module, module.__doc__ or "")
    if "becomes" in (module.__doc__ or "") and long_example(module).exists():
        yield from examples_in(module, long_example(module).read_text())


EXAMPLES = [example for module in MODULES for example in examples_of(module)]


def has_example(step):
    transform = getattr(step.transform, "func", step.transform)  # through a `functools.partial`
    actions = [x.action for x in EXAMPLES if x.module is inspect.getmodule(transform)]
    return any(x == step.name or f"{transform.__name__}(" in x for x in actions)


@pytest.mark.parametrize(
    "example", EXAMPLES, ids=lambda x: f"{x.module.__name__.rpartition('.')[2]}: {x.action}"
)
def test_an_example_is_what_the_pass_does(example):
    example.check()


def test_every_pass_has_an_example():
    steps = [step for steps in pipeline.PASSES.values() for step in steps]
    assert [step.name for step in steps if not has_example(step)] == []


def test_no_example_is_overlooked():
    """A slip in a heading, or a file that no docstring leads to, would be an unchecked example."""
    for module in MODULES:
        headings = re.findall(r"^\s*After\b.*:$", module.__doc__ or "", re.MULTILINE)
        assert len(headings) == len([*examples_in(module, module.__doc__ or "")]), module
    assert {*LONG_EXAMPLES.glob("*")} <= {long_example(x.module) for x in EXAMPLES}


def test_the_manuals_recipe_for_a_pass(monkeypatch):
    page = (Path(__file__).parents[2] / "docs" / "extending.md").read_text()
    recipe = page.partition("## Adding a pass")[2]
    module = types.ModuleType("double_negations")
    exec(re.search(r"```python\n(.*?)```", recipe, re.DOTALL)[1], vars(module))
    step = eval(re.search(r"Pass\(.*\)", recipe)[0], vars(module) | {"Pass": pipeline.Pass})
    monkeypatch.setitem(pipeline.PASSES, step.name, [step])
    monkeypatch.setattr(pipeline, "NAMES", [step.name])
    (example,) = examples_in(module, module.__doc__)
    example.check()


def test_a_wrong_example_and_a_missing_one_are_found():
    example = next(x for x in EXAMPLES if x.action == "hoist")
    with pytest.raises(AssertionError):
        example._replace(after=example.before).check()
    assert not has_example(pipeline.Pass("hoist", lambda function: function))
