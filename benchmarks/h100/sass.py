"""Reads a kernel's machine code (SASS), with the scheduling that each instruction encodes."""

from __future__ import annotations

import functools
import re
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import triton

from h100.constants import UNITS


@dataclass(frozen=True)
class Instruction:
    guard: str  # such as "@!P0"
    name: str  # such as "LDG.E.128"
    operands: tuple[str, ...]
    line: int
    target: int | None  # of a branch
    stall: int
    writes: int  # the scoreboard that its result releases, or 7
    reads: int  # the one released once its operands are read, or 7
    waits: int  # a mask of scoreboards

    @functools.cached_property
    def opcode(self) -> str:
        return self.name.partition(".")[0]

    @property
    def width(self) -> int:
        """Bytes for each thread."""
        widths = {"128": 16, "4": 16, "64": 8, "2": 8, "U16": 2, "S16": 2, "U8": 1, "S8": 1}
        return next((widths[x] for x in self.name.split(".") if x in widths), 4)

    @functools.cached_property
    def use(self) -> tuple[str, int]:
        unit, cycles = UNITS.get(self.opcode, ("", 0)) if self.guard != "@!PT" else ("", 0)
        if self.opcode == "HGMMA":
            return unit, max(int(re.findall(r"64x(\d+)x", self.name)[0]) // 2, 16)
        return unit, max(self.width // 4, 1) if unit == "memory" else cycles


def disassemble(cubin: bytes) -> tuple[list[Instruction], int, int]:
    """The code, the registers and the bytes of stack."""
    tools = triton.knobs.nvidia
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        text, usage = (
            subprocess.run([*command, file.name], capture_output=True, text=True, check=True).stdout
            for command in (
                [tools.nvdisasm.path, "-c", "-g", "-hex"],
                [tools.cuobjdump.path, "-res-usage"],
            )
        )
    labels = {
        x: int(at, 16) // 16
        for x, at in re.findall(r"(?ms)^(\.L_x_\d+):(?=.*?/\*(\w{4,})\*/)", text)
    }
    code, line = [], 0
    pattern = r'## File ".*?", line (\d+)|/\*\w{4,}\*/ +(@\S+ )?([^;]*);.*\n +/\* (0x\w{16})'
    for number, guard, body, word in re.findall(pattern, text):
        if number:
            line = int(number)
            continue
        name, *operands = body.replace(",", " ").split()
        target = labels[operands[-1].strip("`()")] if name == "BRA" else None
        bits = int(word, 16) >> 41
        control = bits & 15, bits >> 5 & 7, bits >> 8 & 7, bits >> 11 & 63
        code.append(Instruction(guard.strip(), name, tuple(operands), line, target, *control))
    registers, stack = map(int, re.findall(r"REG:(\d+) STACK:(\d+)", usage)[0])
    return code, registers, stack


def path_through(code: Sequence[Instruction], first: int, last: int) -> Iterator[Instruction]:
    """One pass from `first` to `last`, through each loop between. A taken branch has no guard."""
    skips = {}
    for i in range(first, last):
        if code[i].opcode == "CALL" or code[i].name == "I2F.F64.S64":  # that reduces a huge angle
            around = [j for j in range(first, i) if code[j].guard and (code[j].target or 0) > i]
            skips |= {j: code[j].target or 0 for j in around[-1:]}
    while first <= last:
        yield replace(code[first], guard="") if first in skips or first == last else code[first]
        first = skips.get(first, first + 1)
