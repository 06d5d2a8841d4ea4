"""The passes on the tensor IR, in the order in which they run.

    captured function
      PREPARE
      BEFORE_LINEARIZE                            this line and the next only for a gradient
      linearize, BEFORE_UNZIP, UNZIP, partition
        forward:                                  OPTIMIZE, LEGALIZE, lowering
        linear:    BEFORE_TRANSPOSE, transpose,   OPTIMIZE, LEGALIZE, lowering

`PassManager` runs the tables, which are in upper case, and `tritongrad opt` finds its passes in
them. So a new pass needs one line here: see docs/extending.md. The steps in lower case return
something other than one function, and are called directly. So are three more: `Connections`,
before PREPARE, `unzip_shifted`, whose smaller tapes may replace those of UNZIP, and `split_rows`,
which keeps a sparse gradient as rows after OPTIMIZE.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tritongrad.ir import Function
from tritongrad.ir.ops import Stage
from tritongrad.passes.autodiff.checkpointing.chunk_tapes import chunk_tapes
from tritongrad.passes.autodiff.checkpointing.policies import (
    apply_checkpoints,
    drop_checkpoints,
    has_checkpoints,
)
from tritongrad.passes.autodiff.disconnect_recompute import disconnect_recompute
from tritongrad.passes.autodiff.expand_gradients import expand_gradients, has_gradient_requests
from tritongrad.passes.autodiff.unzip import unzip
from tritongrad.passes.loops.carry_taps import carry_taps, has_taps
from tritongrad.passes.loops.merge_batch_axes import merge_batch_axes
from tritongrad.passes.loops.scan_indexed import scan_indexed
from tritongrad.passes.loops.sink_sums import sink_sums
from tritongrad.passes.loops.small_dots import expand_small_dots
from tritongrad.passes.lower.legalize import legalize
from tritongrad.passes.lower.scheduling.search import restructure
from tritongrad.passes.optimize.dead_code import eliminate_dead_code
from tritongrad.passes.optimize.hoist import hoist_invariants
from tritongrad.passes.optimize.meld import has_branches_to_meld, meld_branches
from tritongrad.passes.optimize.repeated_checks import drop_repeated_checks
from tritongrad.passes.optimize.simplify import simplify
from tritongrad.passes.optimize.sparse_gradients import scatter_into_sums
from tritongrad.passes.optimize.strip_markers import strip_markers


def _always(function: Function) -> bool:
    return True


@dataclass(frozen=True)
class Pass:
    """A transform from one `Function` to another. Reports show its output under its name."""

    name: str
    transform: Callable[..., Function]
    needs: Sequence[str] = ()  # the further arguments of `transform`, which `PassManager` supplies
    when: Callable[[Function], bool] = _always  # otherwise the pipeline skips it

    @property
    def passes(self) -> Sequence[Pass]:
        return (self,)


@dataclass(frozen=True)
class Group:
    """Passes that reports show as one step, or not at all if the name is None."""

    name: str | None
    passes: Sequence[Pass]
    when: Callable[[Function], bool] = _always


# A `Stage` says which ops the passes after it may return. The verifier rejects any other.
Pipeline = Sequence[Stage | Pass | Group]

_SIMPLIFY = Pass("simplify", simplify)
_CLEAN_UP = (_SIMPLIFY, Pass("hoist", hoist_invariants), Pass("scan_indexed", scan_indexed))
_HOIST_MORE = functools.partial(hoist_invariants, differentiated=True)


def _can_clean_up_before_checkpoints(function: Function) -> bool:
    """Cleaning up first lets a checkpointed loop's segments scan their inputs.

    A `gradients` op forbids it: `simplify` would merge values that the request tells apart.
    """
    return has_checkpoints(function) and not has_gradient_requests(function)


# The output may be differentiated, so these must preserve gradients as well as values.
PREPARE: Pipeline = (
    Stage.CAPTURED,
    Group(None, _CLEAN_UP, when=_can_clean_up_before_checkpoints),
    Pass("apply_checkpoints", apply_checkpoints, when=has_checkpoints),
    Stage.EXPANDED,
    Pass("expand_gradients", expand_gradients, needs=["extern_rule"], when=has_gradient_requests),
    *_CLEAN_UP,
    Group("meld", [Pass("meld", meld_branches), *_CLEAN_UP[:2]], when=has_branches_to_meld),
    Pass("carry_taps", carry_taps, when=has_taps),
    Group(
        "reshape_dots",
        [
            Pass("small_dots", expand_small_dots, needs=["tuning"]),
            Pass("merge_batch_axes", merge_batch_axes),
        ],
    ),
)

# Runs on a prepared function, only if it is to be differentiated in reverse mode. Reports show
# its output only if it has changed something.
BEFORE_LINEARIZE: Pipeline = (
    Stage.EXPANDED,
    Group(None, [Pass("chunk_tapes", chunk_tapes, needs=["tuning", "is_for_gpu"])]),
)

BEFORE_UNZIP: Pipeline = (
    Stage.LINEARIZED,
    Pass("disconnect_recompute", disconnect_recompute, needs=["primal_count"]),
)

# Separates the values of a linearized function from its tangents.
UNZIP: Pipeline = (
    Stage.LINEARIZED,
    Pass("insert_accumulators", unzip, needs=["primal_count"]),  # its accumulators are the tapes
)

BEFORE_TRANSPOSE: Pipeline = (
    Stage.LINEARIZED,
    Group(None, [Pass("drop_repeated_checks", drop_repeated_checks)]),
)

# Forward mode runs this, then PREPARE and linearize.
BEFORE_FORWARD_MODE: Pipeline = (
    Stage.CAPTURED,
    Group(None, [Pass("drop_checkpoints", drop_checkpoints)]),
)

# The output is never differentiated, so these need only preserve values.
OPTIMIZE: Pipeline = (
    Stage.OPTIMIZED,
    Group("strip_markers", [Pass("strip_markers", strip_markers), _SIMPLIFY]),
    Group("sink_sums", [Pass("sink_sums", sink_sums, needs=["sparse"]), _SIMPLIFY]),
    Group("hoist", [Pass("hoist_speculatively", _HOIST_MORE), _SIMPLIFY]),
)

# These know the machine. After them, passes/lower/lowering.py searches for each loop's plan.
LEGALIZE: Pipeline = (Stage.OPTIMIZED, Pass("legalize", legalize, needs=["machine"]))

# The compiler runs these inside other steps. They are listed here for `tritongrad opt` alone.
_HELPERS: Pipeline = (
    Pass("restructure", restructure, needs=["machine"]),
    Pass("dead_code", eliminate_dead_code),
    Pass("scatter_into_sums", scatter_into_sums),
)


def _by_name(*pipelines: Pipeline) -> dict[str, Sequence[Pass]]:
    """The passes that each name stands for.

    A name such as "hoist" can occur twice. Its first occurrence gives its meaning, and its last
    gives its place in the order of the keys.
    """
    found: dict[str, Sequence[Pass]] = {}
    for pipeline in pipelines:
        for step in (step for step in pipeline if not isinstance(step, Stage)):
            for named in (*step.passes, step):
                if named.name:
                    found[named.name] = found.pop(named.name, named.passes)
    return found


_UNZIPPING = BEFORE_UNZIP, UNZIP
_PREPARING = BEFORE_FORWARD_MODE, PREPARE, BEFORE_LINEARIZE
BEFORE_AUTODIFF = _by_name(*_PREPARING)

# The passes that each name stands for. Where a pass and a group share a name, it means the pass.
PASSES = _by_name(*_PREPARING, *_UNZIPPING, BEFORE_TRANSPOSE, OPTIMIZE, LEGALIZE, _HELPERS)

# These cannot run alone, because IR text does not say which parameters are tangents or residuals.
# Given one of these names, `tritongrad opt` runs autodiff from its start up to that stage.
# "backward" is another name for "transpose".
AUTODIFF_STAGES = (
    "linearize",
    *_by_name(*_UNZIPPING),
    "forward",
    "linear",
    "transpose",
    "backward",
)

# Every name that `tritongrad opt` takes, in the order of the pipeline.
NAMES = list(dict.fromkeys([*BEFORE_AUTODIFF, *AUTODIFF_STAGES, *PASSES]))
