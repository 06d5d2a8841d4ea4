"""Prints a `NativeLoop` of the host IR as a C function."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from tritongrad.codegen.host import grid_size
from tritongrad.codegen.writer import CWriter
from tritongrad.ir import Dim, Value, dims, host
from tritongrad.ir.host import Layout
from tritongrad.ir.kernel import Kernel


class HostLoopPrinter(CWriter):
    """The function takes an array of words: the index to start at, the one to stop at, the
    addresses of `buffers`, and the values of `integers`. It returns the index that it reached.
    """

    def __init__(self, loop: host.NativeLoop, symbols: Mapping[str, str]) -> None:
        """`symbols` has the name in C of each kernel."""
        super().__init__()
        # What the loop reads from outside, and the name of each in C.
        self.buffers: dict[Value, str] = {}
        self.integers: dict[Value, str] = {}
        self._loop, self._symbols = loop, symbols
        self._locals: dict[Value, str] = {}  # the tensors that are defined inside it
        self._team_tests: dict[str, None] = {}  # whether each launch is worth several threads
        self._carries = ", ".join(map(self._pointer, loop.finals))
        test = "t != words[1]"
        if loop.condition:
            test += f" && *{self._pointer(loop.condition)}"
        step = "t--" if loop.reverse else "t++"
        with self.braces(f"for (; {test} && !interrupted(&thread, POLL_WORK / 16); {step})"):
            self._block(loop.body)
        for carry, final in loop.finals.items():
            pointers = ", ".join(map(self._pointer, (final, carry)))
            self.line(f"copy({pointers}, {self._size(carry.type.nbytes)});")
        self.buffers[loop.arena] = "slots"

    @property
    def text(self) -> str:
        name = self._loop.name
        declarations = [
            *(f"char *{x} = (char *)" for x in self.buffers.values()),
            *(f"const i64 {x} = " for x in self.integers.values()),
        ]
        lines = [
            *(f"{start}words[{i}];" for i, start in enumerate(declarations, 2)),
            *(f"char *{x};" for x in self._locals.values()),
            "Thread thread = {call, 1};",
            "i64 t = words[0];",
            f"if (!call->team && ({' || '.join(self._team_tests) or 0}))",
            f"    return with_team(call, {name}, words);",
            *self.lines,
            "return t;",
        ]
        body = "".join(f"    {x}\n" for x in lines)
        return f"i64 {name}(Call *call, const i64 *words) {{\n{body}}}\n"

    def _name(self, value: Value, names: dict[Value, str]) -> str:
        """The name of `value` in `names`. A new one must not hide a kernel, or this function."""
        while value not in names or names[value] in (*self._symbols, self._loop.name):
            names[value] = self.fresh(value.label)
        return names[value]

    def _pointer(self, buffer: Value) -> str:
        """A tensor that is read. Unless the loop has defined it, it is an argument."""
        return self._locals.get(buffer) or self._name(buffer, self.buffers)

    def _target(self, buffer: Value) -> str:
        """A tensor that is set. Unless it is an argument, as a carry is, it is local."""
        return self.buffers.get(buffer) or self._name(buffer, self._locals)

    def _size(self, dim: Dim) -> str:
        index = self._loop.index
        return dims.to_text(dim, lambda x: "t" if x is index else self._name(x, self.integers))

    def _address(self, layout: Layout) -> str:
        offset = self._size(layout.offset * layout.buffer.dtype.itemsize)
        pointer = self._pointer(layout.buffer)
        return pointer if offset == "0" else f"{pointer} + {offset}"

    def _block(self, body: Sequence[host.Statement]) -> None:
        for s in body:
            match s:
                case host.ArenaSlot():
                    slots = f"slots + {self._size(s.offset)}, {self._size(s.stride)}"
                    carries = f"{len(self._loop.finals)}, (char *[]){{{self._carries or 0}}}"
                    self.line(f"{self._target(s.buffer)} = free_slot({slots}, {carries});")
                case host.Launch():
                    self._launch(s.kernel)
                case host.Bind():
                    self._bind(s)
                case host.If(Layout() as condition, bodies):
                    headers = f"if (*({self._address(condition)}))", "else"
                    for header, branch in zip(headers, bodies, strict=True):
                        with self.braces(header):
                            self._block(branch)
                case _:
                    raise AssertionError(f"a native loop cannot run a {type(s).__name__}")

    def _bind(self, s: host.Bind) -> None:
        """All sources are read first, since one target may be another's source."""
        if s.targets:
            with self.braces():
                self.line(f"char *next[] = {{{', '.join(map(self._address, s.sources))}}};")
                for i, target in enumerate(s.targets):
                    self.line(f"{self._target(target)} = next[{i}];")

    def _launch(self, kernel: Kernel) -> None:
        pointers = [f"(i64){self._pointer(buffer)}" for buffer in kernel.buffers]
        words = ", ".join([*pointers, *map(self._size, kernel.scalars.values())]) or "0"
        symbol, programs = self._symbols[kernel.name], grid_size(kernel, self._size)
        self._team_tests[f"is_shared(call, &{symbol}, {programs}, TEAM_WORK)"] = None
        self.line(f"launch(call, &{symbol}, {programs}, (i64[]){{{words}}});")
