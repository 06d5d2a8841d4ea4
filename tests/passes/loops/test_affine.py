"""Which scans are affine in their state, and of what order."""

import pytest

from support import ir_text
from tritongrad.passes.loops.parallel_in_time.affine import affine_recurrence

T = "f32[3, 4]"
ROW_SUM = (
    f'%s = reduce %h <kind = "sum", axes = [1]> : f32[3]; %y = broadcast %s <axes = [0]> : {T}'
)
POSITIVE = "%p = lt %x, %h : bool[3, 4]"
# Each computes %y from the state %h and the input %x. None is for a loop that must stay serial.
ORDERS = {
    f"%y = mul %h, %x : {T}": 1,
    f"%y = div %h, %x : {T}": 1,
    f"%y = sub %x, %h : {T}": 1,
    f"{ROW_SUM.replace('%h', '%x').replace('%y', '%a')}; %y = mul %h, %a : {T}": 1,
    ROW_SUM: 4,
    f"%y = flip %h <axis = 0> : {T}": 3,
    f"%a = reshape %h : f32[4, 3]; %y = transpose %a <order = [1, 0]> : {T}": 12,
    f"%y = mul %h, %h : {T}": None,
    f"%y = div %x, %h : {T}": None,
    f"%y = tanh %h : {T}": None,
    ROW_SUM.replace('"sum"', '"prod"'): None,
    f"{POSITIVE}; %y = select %p, %h, %x : {T}": None,
    f"%a = cast %h : i64[3, 4]; %y = cast %a : {T}": None,
    f'{POSITIVE}; check %p <error = "ValueError", message = "low">; %y = mul %h, %x : {T}': None,
    f"""%s = reduce %h <kind = "sum", axes = [0, 1]> : f32; %p = lt %s, %limit : bool
        %y = cond %p {{ yield %x }} {{ %m = neg %x : {T} yield %m }} : {T}""": None,
}


@pytest.mark.parametrize("body", ORDERS)
def test_the_order_of_a_recurrence(body):
    function = ir_text.parse(f"""func @f(%xs: f32[9, 3, 4], %h0: {T}, %limit: f32) {{
      %last = scan %t in 9 carries(%h = %h0) xs(%x = %xs) {{
        {body.replace(";", " ")}
        yield carries(%y)
      }} : {T}
      return %last
    }}""")
    found = affine_recurrence(ir_text.the_loop(function))
    assert (found and found.order) == ORDERS[body]
