"""What `triton_limits` says of Triton's pipeliner, against the compiler."""

import pytest
import torch
import triton

from support import low_irs
from tritongrad.compat.triton import triton_limits
from tritongrad.ir import kernel
from tritongrad.passes.lower import lowering
from tritongrad.targets.triton import compile_for


@pytest.mark.parametrize(
    ("dtype", "width", "obstacle"),
    [
        *[("f32", 5, None), ("bf16", 64, None), ("bf16", 48, None), ("bf16", 32, None)],
        *[("bf16", 63, None), ("i8", 64, None), ("f32", 64, "barrier"), ("f32", 64, "assert")],
    ],
)
def test_which_loads_triton_issues_ahead(dtype, width, obstacle, monkeypatch):
    monkeypatch.setattr(lowering, "pipeline_loops", lambda *args: None)
    row = f"{dtype}[{width}]"
    source = low_irs.only_kernel(f"""func @f(%xs: {dtype}[9, {width}], %h0: {row}) {{
      %last = scan %t in 9 carries(%h = %h0) xs(%x = %xs) {{
        %next = mul %h, %x : {row}
        yield carries(%next)
      }} : {row}
      return %last
    }}""")
    (loop,) = low_irs.kernel_statements(source, kernel.Repeat)
    (load,) = (s for s in loop.body if isinstance(s, kernel.Load))
    if obstacle == "barrier":
        loop.body.append(kernel.Barrier())
    elif obstacle == "assert":
        holds = kernel.Tile(kernel.Variable(torch.bool))
        loop.body.append(kernel.Let(holds, "ne", [loop.index, loop.length], {}, None))
        loop.body.append(kernel.Assert(holds, "never", None))
    loop.stages = 3
    expected = triton_limits.pipelines_loop(loop) and triton_limits.pipelines_load(
        load, 32 * source.warps
    )
    is_copied = "cp.async" in compile_for(source, "sm_90").asm["ptx"]
    ignores_assertions = obstacle == "assert" and triton.__version__.startswith(("3.6", "3.7"))
    assert is_copied == expected or ignores_assertions
