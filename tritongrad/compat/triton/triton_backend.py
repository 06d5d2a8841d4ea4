"""Lets one kernel's source use an instruction that only NVIDIA's GPUs have.

Triton's public test, `tl.target_info.is_cuda()`, asks the driver, so it is wrong for a GPU that is
not there. But the compiler replaces `libdevice` with the module of the backend that it compiles
for, and the interpreter does not. This module does not import Triton.
"""

# An expression that the compiler decides. It is false on AMD, and in the interpreter.
COMPILES_TO_PTX = 'libdevice.__name__ == "triton.language.extra.cuda.libdevice"'
