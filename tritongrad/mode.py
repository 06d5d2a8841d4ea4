"""What each value of `compile`'s `mode=` allows. The names are `torch.compile`'s.

A mode holds what the user has to ask for: plans that could hang a GPU and have not yet passed on
one, and a search that makes compiling slow. Lowering reads it as `machine.mode`.
"""

from __future__ import annotations

import enum


class Mode(enum.Enum):
    DEFAULT = "default"
    REDUCE_OVERHEAD = "reduce-overhead"
    MAX_AUTOTUNE = "max-autotune"
    MAX_AUTOTUNE_NO_CUDAGRAPHS = "max-autotune-no-cudagraphs"

    @property
    def allows_cuda_graphs(self) -> bool:
        """Whether a host loop may be captured once, and then replayed."""
        return self in (Mode.REDUCE_OVERHEAD, Mode.MAX_AUTOTUNE)

    @property
    def allows_grid_barriers(self) -> bool:
        """Whether the programs of one kernel may wait for each other."""
        return self in (Mode.REDUCE_OVERHEAD, Mode.MAX_AUTOTUNE)

    @property
    def autotunes(self) -> bool:
        """Whether plans are chosen by timing them on the device."""
        return self in (Mode.MAX_AUTOTUNE, Mode.MAX_AUTOTUNE_NO_CUDAGRAPHS)
