"""From a call to a compiled program, and from there into autograd.

Start with `call_to_programs.py`. Each of these names has one meaning, and each owns the next:

    CompiledFunction   what `compile` returns. Guards choose one of its graphs for each call.
    Graph              one captured call, with its in-place writes and its Python result
    Differentiable     that graph's IR function, split into forward and its backwards
    Executable         one optimised IR function, such as a forward or a backward
    CompiledProgram    an executable's generated code, for one signature and one target

A graph's `Compiler` has its target, and stores its compiled programs. `autotuning/` builds several
graphs of one call, and keeps the fastest.
"""
