"""Each case is the body of a function, and what `simplify` makes of it."""

import math

import pytest

from support.ir_text import check_pass

HEAD = "func @f(%x: f32[2, 3], %z: f32[2, 3], %p: bool[2, 3], %i: i64)"

REWRITTEN = {
    "constants fold": (
        """%a = constant <value = 2.0> : f32[2]
           %b = mul %a, %a : f32[2]
           %y = broadcast %b <axes = [0]> : f32[2, 3]""",
        "%y = constant <value = 4.0> : f32[2, 3]",
    ),
    "a folded integer wraps": (
        """%a = constant <value = 100> : i8
           %y = add %a, %a : i8""",
        "%y = constant <value = -56> : i8",
    ),
    "an empty result": (
        """%none = slice %x <axis = 0, start = 0, step = 1> : f32[0, 3]
           %y = reduce %none <kind = "prod", axes = [0]> : f32[3]""",
        "%y = constant <value = 1.0> : f32[3]",
    ),
    "integer plus zero, and over one": (
        """%zero = constant <value = 0> : i64
           %j = add %zero, %i : i64
           %a = cast %j : f32
           %one = constant <value = 1.0> : f32
           %y = div %a, %one : f32""",
        "%y = cast %i : f32",
    ),
    "a division by a power of two": (
        """%c = constant <value = -8.0> : f32[2, 3]
           %y = div %x, %c : f32[2, 3]""",
        """%c = constant <value = -0.125> : f32[2, 3]
           %y = mul %x, %c : f32[2, 3]""",
    ),
    "a choice between equals": (
        """%a = select %p, %x, %x : f32[2, 3]
           %y = neg %a : f32[2, 3]""",
        "%y = neg %x : f32[2, 3]",
    ),
    "a cast through a wider type": (
        """%wide = cast %x : f64[2, 3]
           %y = cast %wide : f16[2, 3]""",
        "%y = cast %x : f16[2, 3]",
    ),
    "two broadcasts": (
        """%a = broadcast %x <axes = [1, 2]> : f32[4, 2, 3]
           %y = broadcast %a <axes = [0, 1, 3]> : f32[4, 2, 5, 3]""",
        "%y = broadcast %x <axes = [1, 3]> : f32[4, 2, 5, 3]",
    ),
    "two reshapes": (
        """%a = reshape %x : f32[6]
           %y = reshape %a : f32[3, 2]""",
        "%y = reshape %x : f32[3, 2]",
    ),
    "a sum over an axis of one": (
        """%a = reshape %x : f32[1, 6]
           %y = reduce %a <kind = "sum", axes = [0]> : f32[6]""",
        "%y = reshape %x : f32[6]",
    ),
    "nested concats": (
        """%a = concat %x, %z <axis = 0> : f32[4, 3]
           %y = concat %a, %x <axis = 0> : f32[6, 3]""",
        "%y = concat %x, %z, %x <axis = 0> : f32[6, 3]",
    ),
    "a slice of a concat": (
        """%a = concat %x, %z, %x <axis = 0> : f32[6, 3]
           %y = slice %a <axis = 0, start = 1, step = 1> : f32[3, 3]""",
        """%a = slice %x <axis = 0, start = 1, step = 1> : f32[1, 3]
           %y = concat %a, %z <axis = 0> : f32[3, 3]""",
    ),
    "a reshape of a concat": (
        """%a = concat %x, %z <axis = 0> : f32[4, 3]
           %y = reshape %a : f32[12]""",
        """%a = reshape %x : f32[6]
           %b = reshape %z : f32[6]
           %y = concat %a, %b <axis = 0> : f32[12]""",
    ),
    "an index that is in range": (
        """%one = constant <value = 1> : i64
           %j = check_index %one <size = 2> : i64
           %y = gather %x, %j : f32[3]""",
        """%one = constant <value = 1> : i64
           %y = gather %x, %one : f32[3]""",
    ),
}

KEPT = {
    "times zero, which is NaN at infinity": """
        %zero = constant <value = 0.0> : f32[2, 3]
        %y = mul %x, %zero : f32[2, 3]""",
    "float plus zero, which changes -0.0": """
        %zero = constant <value = 0.0> : f32[2, 3]
        %y = add %x, %zero : f32[2, 3]""",
    "a division whose reciprocal is rounded": """
        %c = constant <value = 3.0> : f32[2, 3]
        %y = div %x, %c : f32[2, 3]""",
    "a division whose reciprocal overflows": """
        %half = cast %x : f16[2, 3]
        %c = constant <value = 5.960464477539063e-08> : f16[2, 3]
        %y = div %half, %c : f16[2, 3]""",
    "a cast through a narrower type": """
        %narrow = cast %x : f16[2, 3]
        %y = cast %narrow : f64[2, 3]""",
    "concats along different axes": """
        %a = concat %x, %z <axis = 1> : f32[2, 6]
        %y = concat %a, %a <axis = 0> : f32[4, 6]""",
    "a reshape that interleaves the parts of a concat": """
        %a = concat %x, %z <axis = 1> : f32[2, 6]
        %y = reshape %a : f32[12]""",
    "broadcasts along different axes": """
        %a = broadcast %x <axes = [0, 2]> : f32[2, 2, 3]
        %b = broadcast %z <axes = [1, 2]> : f32[2, 2, 3]
        %y = add %a, %b : f32[2, 2, 3]""",
}


def function(body):
    return f"{HEAD} {{ {body}\n return %y }}"


@pytest.mark.parametrize("name", REWRITTEN)
def test_a_rule_applies(name):
    check_pass("simplify", *map(function, REWRITTEN[name]))


@pytest.mark.parametrize("name", KEPT)
def test_no_rule_applies(name):
    check_pass("simplify", function(KEPT[name]), x=[math.inf, -0.0, 1 / 3])


@pytest.mark.parametrize(
    "faulty",
    ["quot %zero, %zero : i64", "check_index %zero <size = 0> : i64"],
    ids=["quot", "index"],
)
def test_an_op_that_would_raise_is_not_folded(faulty):
    text = f"""func @f(%p: bool) {{
      %y = cond %p {{
        %zero = constant <value = 0> : i64
        %bad = {faulty}
        yield %bad
      }} {{
        %one = constant <value = 1> : i64
        yield %one
      }} : i64
      return %y
    }}"""
    check_pass("simplify", text, gradients=False, p=False)
