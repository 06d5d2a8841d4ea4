import pytest

from support.ir_text import assert_same_meaning, parse, run, the_loop

FILTER = """func @f(%out0: f32[{size}]) {{
  %result = scan %t in 4 {order} carries(%out = %out0) {{
    %step = constant <value = {step}> : i64
    %start = constant <value = {start}> : i64
    %offset = constant <value = {offset}> : i64
    %zero = constant <value = 0> : i64
    %size = constant <value = {size}> : i64
    %scaled = mul %t, %step : i64
    %written = add %scaled, %start : i64
    %index = add %written, %offset : i64
    %is_negative = lt %index, %zero : bool
    %wrapped = add %index, %size : i64
    %position = select %is_negative, %wrapped, %index : i64
    %i = check_index %position <size = {size}> : i64
    %old = gather %out, %i : f32
    %y = sin %old : f32
    %j = check_index %written <size = {size}> : i64
    %out1 = scatter %out, %y, %j <mode = "set"> : f32[{size}]
    yield carries(%out1)
  }} : f32[{size}]
  return %result
}}"""


def prepared(start, offset, step=1, order="", size=9):
    text = FILTER.format(start=start, offset=offset, step=step, order=order, size=size)
    return run("simplify,hoist,scan_indexed", parse(text))


@pytest.mark.parametrize(
    ("before", "taps"),
    [
        (prepared(3, -2), 2),
        (prepared(0, -3), 3),  # at first it wraps round, to rows that are not yet written
        (prepared(3, 2), 0),
        (prepared(3, 2, order="reverse"), 2),
        (prepared(5, 1, step=-1), 1),
        (prepared(5, -1, step=-1, order="reverse"), 1),
    ],
)
def test_a_read_at_a_fixed_distance_leaves_no_buffer(before, taps):
    after = run("carry_taps", before)
    assert [carry.current.rank for carry in the_loop(after).carries] == [0] * taps
    assert_same_meaning(after, before)


def test_a_read_that_wraps_round_to_a_written_row_keeps_the_buffer():
    before = prepared(3, -2, step=-1, size=4)
    after = run("carry_taps", before)
    assert [carry.current.rank for carry in the_loop(after).carries] == [1]
    assert_same_meaning(after, before)


def test_a_read_past_the_end_still_raises():
    after = run("carry_taps", prepared(5, 2, order="reverse"))
    assert "check" in [op.name for op in the_loop(after).body.ops]
