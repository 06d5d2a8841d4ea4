"""The stages of compilation, by which the verifier knows which ops a function may hold."""

import enum


class Stage(enum.StrEnum):
    """How far compilation has got."""

    # As the frontend traced it, with requests for gradients and with checkpoint policies.
    CAPTURED = enum.auto()
    # Those are expanded. This is the input of autodiff, and also its forward and backward output.
    EXPANDED = enum.auto()
    # Inside autodiff: the function computes tangents, and has not been transposed yet.
    LINEARIZED = enum.auto()
    # It will not be differentiated again, so the ops that guide autodiff are gone.
    OPTIMIZED = enum.auto()
    # It is arranged for one machine, with some reductions split between a kernel's programs.
    LOWERED = enum.auto()


EVERY_STAGE = frozenset(Stage)
BEFORE_OPTIMIZING = frozenset({Stage.CAPTURED, Stage.EXPANDED, Stage.LINEARIZED})
