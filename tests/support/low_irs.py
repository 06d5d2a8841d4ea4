"""For tests of the kernel and host IRs, which lower tensor IR text and compile nothing."""

from support.ir_text import MACHINE, PASSES, parse
from tritongrad.ir import host, kernel
from tritongrad.passes.lower.lowering import lower
from tritongrad.passes.lower.machine.cpu import Cpu, CpuFacts

GPU = MACHINE
CPU = Cpu(CpuFacts(vector_width=8, vector_registers=16, threads=2))

# Each result is dead once the next has been computed.
LAYERS = """func @f(%x: f32[64, 64], %w: f32[64, 64]) {
  %a = dot %x, %w : f32[64, 64]
  %b = sin %a : f32[64, 64]
  %c = dot %b, %w : f32[64, 64]
  %d = cos %c : f32[64, 64]
  return %d
}"""
# Too large for one program, and each element reads another: a host loop on either machine.
WAVE = """func @f(%u0: f32[1000000], %v0: f32[1000000]) {
  %u, %v = scan %t in 9 carries(%now = %u0, %before = %v0) {
    %mirrored = flip %now <axis = 0> : f32[1000000]
    %next = sub %mirrored, %before : f32[1000000]
    yield carries(%next, %now)
  } : f32[1000000], f32[1000000]
  return %u
}"""


def halving(size):
    """A `while` with a tape. With a large `size` it is a host loop, and else one kernel."""
    return f"""func @f(%go0: bool, %x0: f32[{size}], %limit: f32) {{
      %count, %go1, %x, %tape = while %t carries(%go = %go0, %now = %x0) {{
        %mirrored = flip %now <axis = 0> : f32[{size}]
        %next = mul %mirrored, %now : f32[{size}]
        %top = reduce %next <kind = "max", axes = [0]> : f32
        %more = lt %limit, %top : bool
        yield carries(%more, %next) ys(%now)
      }} : i64, bool, f32[{size}], f32[%count, {size}]
      return %x, %tape
    }}"""


def lowered(text, machine=GPU, **options):
    """The host program for contiguous arguments."""
    function = parse(text)
    return lower(function, ["dense"] * len(function.params), machine, PASSES.after, **options)


def only_kernel(text, machine=GPU):
    (found,) = lowered(text, machine).kernels
    return found


def host_statements(program, kind):
    return [s for s, _ in host.walk(program.body) if isinstance(s, kind)]


def kernel_statements(found, kind):
    return [s for s in kernel.walk(found.body) if isinstance(s, kind)]


def lets(found, op):
    return [s for s in kernel_statements(found, kernel.Let) if s.op == op]


def position_of(statement, body, blocks):
    """The list that holds `statement`, at any depth of `body`, and where in it."""
    for i, s in enumerate(body):
        if s is statement:
            return body, i
        for block in blocks(s):
            if found := position_of(statement, block, blocks):
                return found
    return None
