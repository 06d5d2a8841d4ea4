from support.ir_text import check_pass


def test_a_branch_loses_the_results_that_nothing_reads():
    before = """func @f(%p: bool, %x: f32) {
      %a, %b = cond %p {
        %e = exp %x : f32
        yield %x, %e
      } {
        %n = neg %x : f32
        yield %n, %x
      } : f32, f32
      return %a
    }"""
    after = """func @f(%p: bool, %x: f32) {
      %a = cond %p {
        yield %x
      } {
        %n = neg %x : f32
        yield %n
      } : f32
      return %a
    }"""
    check_pass("dead_code", before, after, gradients=True, p=False)


def test_a_carry_that_a_live_carry_reads_stays():
    check_pass(
        "dead_code",
        """func @f(%a0: f32, %b0: f32) {
          %a9, %b9 = scan %t in 9 carries(%a = %a0, %b = %b0) {
            %sum = add %a, %b : f32
            yield carries(%b, %sum)
          } : f32, f32
          return %a9
        }""",
    )


def test_a_check_stays_with_its_loop_and_its_condition():
    check_pass(
        "dead_code",
        """func @f(%xs: f32[9], %limit: f32) {
          scan %t in 9 xs(%x = %xs) {
            %ok = lt %x, %limit : bool
            check %ok <error = "ValueError", message = "too large">
            yield
          }
          return %limit
        }""",
        limit=2,
    )
