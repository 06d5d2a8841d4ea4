from support.ir_text import check_pass


def test_the_markers_of_autodiff_go_and_other_barriers_stay():
    before = """func @f(%x: f32[2]) {
      %a = custom_gradient %x, %x (%result: f32[2], %g: f32[2]) { yield %g } : f32[2]
      %b = fence %a <against = "zeros"> : f32[2]
      %c = identity %b : f32[2]
      %y = fence %c <against = "fusion"> : f32[2]
      return %y
    }"""
    after = """func @f(%x: f32[2]) {
      %y = fence %x <against = "fusion"> : f32[2]
      return %y
    }"""
    check_pass("strip_markers", before, after)
    check_pass("strip_markers", after)


def test_a_checkpointed_segment_leaves_a_barrier_to_sinking():
    before = """func @f(%x: f32) {
      %y = recompute <bounded = true> {
        %e = exp %x : f32
        yield %e
      } : f32
      return %y
    }"""
    after = """func @f(%x: f32) {
      %e = exp %x : f32
      %y = fence %e <against = "sinking"> : f32
      return %y
    }"""
    check_pass("strip_markers", before, after)
