from support.ir_text import assert_same_text, parse, run

LINEAR = """func @linear(%ok: bool, %d_x: f32) {{
  %d_ys = scan %t in 9 {{
    {recomputed}
    %d_y = linear_call %d_x (%g: f32) {{
      check %ok <error = "ValueError", message = "in a custom backward">
      yield %g
    }} : f32
    yield ys(%d_y)
  }} : f32[9]
  return %d_ys
}}"""


def test_a_recomputed_check_goes_and_that_of_a_custom_backward_stays():
    before = LINEAR.format(recomputed='check %ok <error = "ValueError", message = "in forward">')
    assert_same_text(run("drop_repeated_checks", parse(before)), LINEAR.format(recomputed=""))
