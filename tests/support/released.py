"""What the files in tests/released/ were made of, with version 0.1.0 as it was first released.

compiled = tritongrad.compile(Cell(), target="reference", fullgraph=True, checkpoint="sqrt")
torch.save(compiled.state_dict(), "state_dict.pt")
torch.save(compiled, "module.pt")
pickle.dump(tritongrad.compile(smooth, target="reference", dynamic=True), "function.pickle")
torch.save(tritongrad.compile(Nested(), target="reference", fullgraph=True), "nested.pt")
"""

import torch

import tritongrad


class Cell(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.linspace(-1, 1, 9).reshape(3, 3))
        self.register_buffer("start", torch.arange(3.0))

    def forward(self, xs):
        h = self.start
        for x in xs:
            h = torch.tanh(h @ self.weight + x)
        return h


def smooth(xs):
    total = xs[0]
    for x in xs:
        total = 0.5 * total + x
    return total


class Nested(torch.nn.Module):
    """Its pickle names every kind of tritongrad's objects that a model could hold."""

    def __init__(self):
        super().__init__()
        self.cell = tritongrad.compile(Cell(), target="reference")
        self.smooth = tritongrad.compile(smooth, target="reference")
        self.table = tritongrad.TensorArray.unstack(torch.eye(3))
        self.scan = tritongrad.scan
        names = "compile cond explain gradients recompute recurrent while_loop"
        self.functions = [getattr(tritongrad, name) for name in names.split()]

    def forward(self, xs):
        total, _ = self.scan(lambda total, x: (total + x, None), self.table.read(1), xs)
        return self.cell(xs) + self.smooth(xs) + total
