"""IR text that the tests of the parser and of the verifier damage in many ways."""

POWERS = """\
tritongrad.ir version 2
#0 = "model.py"
func @powers(%n: i64, %x: f32[%n], %limit: f32) {
  %go = constant <value = true> : bool
  %trips, %stopped, %last, %all = while %t carries(%running = %go, %y = %x) {
    %next = mul %y, %x : f32[%n] loc(#0:7)
    %top = reduce %next <kind = "max", axes = [0]> : f32
    %again = lt %top, %limit : bool
    yield carries(%again, %next) ys(%y)
  } : i64, bool, f32[%n], f32[%trips, %n] loc(#0:6)
  %flat = reshape %all : f32[%n*%trips]
  %both = concat %flat, %last <axis = 0> : f32[%n + %n*%trips]
  return %both
}
"""
