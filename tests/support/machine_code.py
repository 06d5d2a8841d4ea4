"""Counts in the sm_90 machine code of what a call would launch. Nothing is run, so size is free.

    forward, backward = machine_code.loops(machine_code.of_benchmark("lstm:bf16"))
    assert forward.programs == 64 and forward.opcodes["BAR"] <= 4

Each kernel is an `h100.Estimate`. Tests leave kernels unchecked as they are planned: a test whose
plan depends on the compiler's verdicts needs the `checked_kernels` fixture.
"""

import estimate


def of_call(fn, *args, while_trips=100, **options):
    """The `h100.Timeline` of forward plus backward. `options` are `compile`'s, or `tuning`."""
    return estimate.of_call(fn, args, while_trips, **options)


def of_benchmark(label, size="gpu", **options):
    """The same for a label such as "lstm:bf16". `size` names a size, or is one."""
    return estimate.of_benchmark(label, size, **options)


def loops(timeline):
    """The kernels of the function's loops, in the order of their first launches."""
    return [x for x in timeline.kernels if "scan" in x.name or "while" in x.name]
