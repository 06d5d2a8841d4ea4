"""What the files in tests/released/ were made of, with version 0.1.0 as it was first released.

compiled = tritongrad.compile(Cell(), target="reference", fullgraph=True, checkpoint="sqrt")
torch.save(compiled.state_dict(), "state_dict.pt")
torch.save(compiled, "module.pt")
pickle.dump(tritongrad.compile(smooth, target="reference", dynamic=True), "function.pickle")
"""

import torch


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
