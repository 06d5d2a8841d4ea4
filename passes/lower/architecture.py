"""What lowering needs to know of a GPU, and of torch's settings."""

from __future__ import annotations

from dataclasses import dataclass

# Bytes of shared memory that one block may have. Any other GPU is given the least.
_SHARED_BYTES = {
    "sm_80": 166_912,
    "sm_90": 232_448,
    "sm_100": 232_448,
    "sm_86": 101_376,
    "sm_89": 101_376,
    "sm_120": 101_376,
}


@dataclass(frozen=True)
class Architecture:
    name: str = "sm_90"
    allows_tf32: bool = False
    is_deterministic: bool = False

    @property
    def is_amd(self) -> bool:
        return self.name.startswith("gfx")

    @property
    def shared_bytes(self) -> int:
        return _SHARED_BYTES.get(self.name, 65_536)
