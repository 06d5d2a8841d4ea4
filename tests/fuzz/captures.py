"""What the compiler made of a program. Agreement with eager does not tell that."""

import contextlib
from dataclasses import dataclass, field
from unittest import mock

from tritongrad.driver.graph import Graph
from tritongrad.errors import InternalError
from tritongrad.ir import Loop
from tritongrad.ir.nodes import walk


@dataclass
class Captures:
    made: list = field(default_factory=list)  # a `Captured` for each compilation
    bugs: list = field(default_factory=list)  # each `InternalError`, whatever became of it

    @property
    def loops(self):
        """For each compilation, the lines of its loops."""
        ops = [walk(x.function.ops) for x in self.made]
        return [{op.location and op.location.line for op in x if isinstance(op, Loop)} for x in ops]

    @property
    def unrolled(self):
        """Why loops were unrolled, by their lines."""
        return {location.line: cause for x in self.made for location, cause in x.unrolled}

    @property
    def downgrades(self):
        """What else was compiled below its best, such as sizes that were made constant."""
        return [what for x in self.made for _, what in x.downgrades]


@contextlib.contextmanager
def watching():
    seen, make_graph, make_error = Captures(), Graph.__init__, InternalError.__init__

    def graph(self, captured, *args, **kwargs):
        make_graph(self, captured, *args, **kwargs)
        seen.made.append(self.captured)  # which does not hold the inputs

    def error(self, *args, **kwargs):
        make_error(self, *args, **kwargs)
        seen.bugs.append(self)

    with (
        mock.patch.object(Graph, "__init__", graph),
        mock.patch.object(InternalError, "__init__", error),
    ):
        yield seen
