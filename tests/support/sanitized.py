"""A sample of C kernels. test_cpu.py runs this in a process that has the sanitizers loaded."""

import os

import pytest
import torch
import torch.nn.functional as F

from support.samples import programs
from support.targets import Target, rand

if __name__ == "__main__":
    del os.environ["LD_PRELOAD"]  # not for the compiler
    torch.set_num_threads(2)
    cpu = Target("cpu")
    for program in (programs.joined_rnn, programs.crf, programs.token_rnn, programs.adaptive_ode):
        cpu.agree(program, programs.arguments(program, 3, 5, 19, torch.float32))
    for rows in (5, 300):  # in one kernel, and stepped
        cpu.agree(programs.wave, programs.arguments(programs.wave, 3, rows, 70, torch.float32))
    integers = torch.arange(-9, 12) << 59, torch.arange(21) * 4 - 7
    cpu.agree(lambda a, b: (a // b, a % b, a << b, a * a), integers)
    lookup = cpu.compile(F.embedding)
    for index in (-1, 7, 2**62):
        with pytest.raises(IndexError):
            lookup(torch.tensor([1, index, 3]), rand(7, 5))
    print("clean")
