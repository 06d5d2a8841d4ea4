"""docs/low-irs.md shows what lowering really gives, and names every op and statement."""

import re
from pathlib import Path

from support.low_irs import CPU, LAYERS, WAVE, halving, lowered
from tritongrad.ir import host, kernel
from tritongrad.ir.kernel.ops import RULES
from tritongrad.ir.ops import ARITHMETIC

PAGE = (Path(__file__).parents[2] / "docs" / "low-irs.md").read_text()
QUOTED = set(re.findall(r"`(\w+)`", PAGE))


def listing(ir, name):
    return re.search(rf"<!-- {ir} IR: {name} -->\n```\n(.*?)```", PAGE, re.DOTALL)[1]


def test_the_kernel_is_real():
    (found,) = lowered(listing("tensor", "rows")).kernels
    assert kernel.to_text(found) == listing("kernel", "rows")


def test_the_host_program_is_real():
    assert host.to_text(lowered(listing("tensor", "wave"))) == listing("host", "wave")


def test_every_op_of_the_kernel_ir_is_named():
    assert RULES.keys() - ARITHMETIC.keys() <= QUOTED


def test_the_statements_of_real_host_programs_are_named():
    programs = [*map(lowered, (LAYERS, WAVE, halving(8))), lowered(halving(10**6), CPU)]
    text = "".join(map(host.to_text, programs))
    words = set(re.findall(r"^ +(?:%[^=\n(]* = )?([a-z_]+) ", text, re.MULTILINE))
    assert {"reuse", "ring_slot", "retry", "arena_slot", "grow"} < words
    assert words - {"return"} <= QUOTED
