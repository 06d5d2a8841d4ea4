"""Checks that a well-typed program's loops stayed loops, and that its sizes stayed symbolic.

Values cannot show either, since an unrolled loop and a constant size give the right ones too.
"""

import ast
import collections
import re

_LEAST_TRIPS = 3  # a shorter loop may be nothing but peeled iterations
# What docs/python.md says is unrolled, of all that `programs` writes.
_MAY_BE_UNROLLED = re.compile("it is a literal range|Python alone decides its iterations")
# What docs/compiling.md says needs a constant size. Checkpoint slots need only the length.
_NEEDS_CONSTANTS = re.compile(r"::2|\.chunk\(|\.reshape\(|layer_norm\(")
_HAS_SLOTS = re.compile(r"checkpoint\W+\d")


class Downgraded(AssertionError):
    pass


class _TripCounter(ast.NodeTransformer):
    def visit_loop(self, node):
        start, count = (f"trips[{node.lineno}]{x}" for x in (".append(0)", "[-1] += 1"))
        self.generic_visit(node).body.insert(0, *ast.parse(count).body)
        return [*ast.parse(start).body, node]

    visit_For = visit_While = visit_loop


def _long_loops(source, args):
    """The lines of the loops that go round several times in an eager call."""
    names = {"trips": collections.defaultdict(list)}
    exec(ast.unparse(_TripCounter().visit(ast.parse(source))), names)
    names["program"](*args)
    return {line for line, counts in names["trips"].items() if max(counts) >= _LEAST_TRIPS}


def check_loops(source, args, seen):
    """`seen` has the capture of the call with `args` first."""
    for line in (_long_loops(source, args) - seen.loops[0]) | seen.unrolled.keys():
        cause = seen.unrolled.get(line, "no cause is given")
        if not _MAY_BE_UNROLLED.match(cause):
            raise Downgraded(f"the loop at line {line} is unrolled: {cause}")


def check_sizes(source, axes, seen):
    """For `dynamic=True`. `axes` has a letter for each axis, by the name of the input."""
    if _NEEDS_CONSTANTS.search(source):
        return
    has_slots = _HAS_SLOTS.search(source)
    for downgrade in seen.downgrades:
        if not (has_slots and downgrade.endswith("an operator here needs its value")):
            raise Downgraded(downgrade)
    may_be_constant = "RT" if has_slots else "R"  # no call has another R
    for captured in seen.made:
        params = captured.function.params[captured.size_count :]
        shapes = {param.name: param.shape for param in params}
        for name, letters in axes.items():
            for letter, size in zip(letters, shapes[name], strict=True):
                if isinstance(size, int) and size > 1 and letter not in may_be_constant:
                    raise Downgraded(f"the size {letter} of `{name}` is the constant {size}")
