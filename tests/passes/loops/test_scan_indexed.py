import pytest

from support.ir_text import assert_same_meaning, check_pass, op_names, parse, run, the_loop

READ = """func @f(%x: f32[9], %k: i64) {{
  %ys = scan %t in 4 {{
    {position}
    %i = check_index %position <size = 9> : i64
    %item = gather %x, %i : f32
    %y = sin %item : f32
    yield ys(%y)
  }} : f32[4]
  return %ys
}}"""
AFFINE = """%step = constant <value = {step}> : i64
    %start = constant <value = {start}> : i64
    %scaled = mul %t, %step : i64
    %{name} = add %scaled, %start : i64"""


def reading(position):
    return run("simplify,hoist", parse(READ.format(position=position)))


def test_a_read_with_a_negative_step_scans_a_flipped_slice():
    before = READ.format(position=AFFINE.format(step=-2, start=7, name="position"))
    after = """func @f(%x: f32[9], %k: i64) {
      %odd = slice %x <axis = 0, start = 1, step = 2> : f32[4]
      %items = flip %odd <axis = 0> : f32[4]
      %ys = scan %t in 4 xs(%item = %items) {
        %y = sin %item : f32
        yield ys(%y)
      } : f32[4]
      return %ys
    }"""
    check_pass("simplify,hoist,scan_indexed", before, after)


@pytest.mark.parametrize(("start", "is_scanned"), [(1, True), (-6, True), (-2, False)])
def test_a_python_index_is_scanned_if_its_sign_never_changes(start, is_scanned):
    wrap = """
        %zero = constant <value = 0> : i64
        %length = constant <value = 9> : i64
        %is_negative = lt %index, %zero : bool
        %wrapped = add %index, %length : i64
        %position = select %is_negative, %wrapped, %index : i64"""
    before = reading(AFFINE.format(step=1, start=start, name="index") + wrap)
    after = run("scan_indexed", before)
    assert ("gather" not in op_names(after.ops)) == is_scanned
    assert_same_meaning(after, before)


@pytest.mark.parametrize(
    "position",
    [
        AFFINE.format(step=3, start=0, name="position"),
        AFFINE.format(step=1, start=-1, name="position"),
        "%position = add %t, %k : i64",
        "%position = mul %t, %t : i64",
    ],
    ids=["past the end", "before the start", "an unknown start", "not affine"],
)
def test_a_read_that_may_be_out_of_range_keeps_its_check(position):
    loop = the_loop(run("scan_indexed", reading(position)))
    assert not loop.xs and {"check_index", "gather"} <= {*op_names([loop])}


def test_a_write_to_some_columns_becomes_an_output():
    before = """func @f(%out0: f32[2, 5], %xs: f32[3, 2]) {
      %result = scan %t in 3 carries(%out = %out0) xs(%x = %xs) {
        %y = sin %x : f32[2]
        %i = check_index %t <size = 5> : i64
        %columns = transpose %out <order = [1, 0]> : f32[5, 2]
        %written = scatter %columns, %y, %i <mode = "set"> : f32[5, 2]
        %out1 = transpose %written <order = [1, 0]> : f32[2, 5]
        yield carries(%out1)
      } : f32[2, 5]
      return %result
    }"""
    after = """func @f(%out0: f32[2, 5], %xs: f32[3, 2]) {
      %columns = transpose %out0 <order = [1, 0]> : f32[5, 2]
      %ys = scan %t in 3 xs(%x = %xs) {
        %y = sin %x : f32[2]
        yield ys(%y)
      } : f32[3, 2]
      %rest = slice %columns <axis = 0, start = 3, step = 1> : f32[2, 2]
      %written = concat %ys, %rest <axis = 0> : f32[5, 2]
      %result = transpose %written <order = [1, 0]> : f32[2, 5]
      return %result
    }"""
    check_pass("scan_indexed", before, after)


@pytest.mark.parametrize(
    ("row", "mode"),
    [('reduce %out <kind = "sum", axes = [0]>', "set"), ("cast %t", "add")],
    ids=["the loop reads the table", "the write adds"],
)
def test_a_write_that_depends_on_the_table_stays(row, mode):
    text = f"""func @f(%out0: f32[4]) {{
      %result = scan %t in 4 carries(%out = %out0) {{
        %y = {row} : f32
        %i = check_index %t <size = 4> : i64
        %out1 = scatter %out, %y, %i <mode = "{mode}"> : f32[4]
        yield carries(%out1)
      }} : f32[4]
      return %result
    }}"""
    check_pass("scan_indexed", text)
