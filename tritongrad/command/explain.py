"""Report on one call, forward and backward.

FUNCTION and each ARGUMENT are Python, evaluated in the file. There, a type such as f32[8, 32] or
i64[8] is a tensor of zeros, and a bare f32 is a scalar. Those of floating types require grad.
The call does not run, unless it has a graph break. Then it runs once, and may write files.

  tritongrad explain model.py:rnn 'f32[50, 8, 32]' 'w=f32[32, 32]' --html rnn.html
  tritongrad explain 'model.py:Net(width=64)' 'f32[8, 3].detach()'
  tritongrad explain model.py:solve '*example_inputs()' tolerance=1e-6
"""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

import torch

import tritongrad
from tritongrad.command import call
from tritongrad.command.errors import CommandError, require_known


def add_options(parser: argparse.ArgumentParser) -> None:
    call.add_options(parser)
    add = parser.add_argument
    add("--html", type=Path, metavar="PATH", help="also save the whole report as one page")
    add("--show", metavar="NAME", help="print only the IR after this pass, or this kernel")


def run(options: argparse.Namespace) -> None:
    report = call.submit(options, tritongrad.explain, torch.zeros)
    if options.show:
        texts = {**report.stages, **report.kernels}
        require_known("pass or kernel", options.show, texts)
        print(texts[options.show].rstrip())
    else:
        print(report)
    if options.html:
        try:
            report.save(options.html)
        except OSError as error:
            raise CommandError(f"cannot write {options.html}: {error.strerror}") from None
        print(f"\nSaved {options.html}", file=sys.stderr)
