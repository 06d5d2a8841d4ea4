"""Fit a predator-prey model to noisy counts, through an adaptive ODE solver.

    python examples/fit_ode.py [--years N] [--plot FILE]

The counts are simulated, so the true rates are known. L-BFGS needs the gradient through the solver,
and the error bars need its second derivative. The plot needs matplotlib: `pip install ".[plot]"`.
"""

from __future__ import annotations

import argparse
import time
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import Tensor

import tritongrad

# name: (the true value, a first guess)
UNKNOWNS = {
    "prey's birth rate": (0.55, 0.7),
    "predation rate": (0.028, 0.05),
    "predators' death rate": (0.80, 0.7),
    "predators' growth rate": (0.024, 0.04),
    "prey at the start": (33.0, 20.0),
    "predators at the start": (6.0, 10.0),
}
NOISE, TOLERANCE = 0.15, 1e-7


def solve(log_unknowns: Tensor, times: Tensor) -> Tensor:
    """The logarithms of both populations at `times`, by the Bogacki-Shampine 3(2) pair."""
    birth, predation, death, growth = log_unknowns[:4].exp().unbind()

    def slope(y: Tensor) -> Tensor:
        prey, predators = y.exp().unbind()
        return torch.stack([birth - predation * predators, growth * prey - death])

    y, t, step, path = log_unknowns[4:], times.new_zeros(()), times.new_full((), 0.1), []
    for end in times:
        while t < end:
            h = torch.minimum(step, end - t)
            k1 = slope(y)
            k2 = slope(y + h / 2 * k1)
            k3 = slope(y + 3 * h / 4 * k2)
            proposal = y + h * (2 * k1 + 3 * k2 + 4 * k3) / 9
            gap = h * (-5 * k1 + 6 * k2 + 8 * k3 - 9 * slope(proposal)) / 72
            error = gap.detach().abs().max() / TOLERANCE
            if error <= 1:
                y, t = proposal, t + h
            step = h * (0.9 * error ** (-1 / 3)).clamp(0.2, 5.0)
        path.append(y)
    return torch.stack(path)


def misfit(log_unknowns: Tensor, times: Tensor, observed: Tensor) -> Tensor:
    """The negative log-likelihood of counts with log-normal noise."""
    return ((solve(log_unknowns, times) - observed) / NOISE).square().sum() / 2


def plot(file: Path, times: Tensor, observed: Tensor, guess: Tensor, fitted: Tensor) -> None:
    fine = torch.linspace(0, float(times[-1]), 300, dtype=times.dtype)
    curve = tritongrad.compile(solve, fullgraph=True)
    before, after = curve(guess, fine).exp(), curve(fitted, fine).exp()
    figure = Figure(figsize=(8, 3), layout="constrained")
    axes = figure.subplots()
    for i, name in enumerate(["prey", "predators"]):
        axes.plot(times, observed[:, i].exp(), "o", color=f"C{i}", markersize=4, label=name)
        axes.plot(fine, after[:, i], color=f"C{i}", label="fitted" if i else None)
        axes.plot(fine, before[:, i], ":", color=f"C{i}", label="first guess" if i else None)
    axes.set(xlabel="year", ylabel="population")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=4, frameon=False)
    figure.savefig(file)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--years", type=int, default=25, help="two counts are taken each year")
    parser.add_argument("--plot", type=Path, default=Path("fit_ode.png"))
    options = parser.parse_args()
    if options.years < 10:
        parser.error("the rates show only over a whole cycle: give at least 10 years")
    if not options.plot.parent.is_dir():
        parser.error(f"there is no folder {options.plot.parent}")

    torch.manual_seed(0)
    truth, guess = torch.tensor([*UNKNOWNS.values()], dtype=torch.float64).log().T.contiguous()
    times = torch.arange(1, 2 * options.years + 1, dtype=torch.float64) / 2
    observed = solve(truth, times) + NOISE * torch.randn(len(times), 2, dtype=torch.float64)

    compiled = tritongrad.compile(misfit, fullgraph=True)
    estimate = guess.clone().requires_grad_()
    print(tritongrad.explain(compiled, estimate, times, observed), end="\n\n")
    optimizer = torch.optim.LBFGS([estimate], max_iter=200, line_search_fn="strong_wolfe")
    losses = []

    def closure() -> Tensor:
        optimizer.zero_grad()
        loss = compiled(estimate, times, observed)
        loss.backward()
        losses.append(loss.item())
        return loss

    start = time.perf_counter()
    optimizer.step(closure)
    seconds = time.perf_counter() - start
    print(f"misfit {losses[0]:.1f} -> {losses[-1]:.1f} on {observed.numel()} counts, ", end="")
    print(f"after {len(losses)} solves in {seconds:.1f} s, compilation included\n")

    # The inverse of the likelihood's curvature is the covariance of the estimates.
    curvature = torch.autograd.functional.hessian(lambda x: compiled(x, times, observed), estimate)
    fitted, spread = estimate.detach(), curvature.inverse().diagonal().sqrt()
    print(f"{'':24}{'true':>8}{'fitted':>9}   95% interval")
    for name, *logs, sigma in zip(UNKNOWNS, truth, fitted, spread, strict=True):
        true, value = (x.exp() for x in logs)
        low, high = value * (-1.96 * sigma).exp(), value * (1.96 * sigma).exp()
        print(f"{name:24}{true:8.3g}{value:9.3g}   {low:.3g} to {high:.3g}")

    at = guess.clone().requires_grad_()
    ours, eager = (torch.autograd.grad(f(at, times, observed), at)[0] for f in (compiled, misfit))
    print(f"\ngradient error against eager: {(ours - eager).norm() / eager.norm():.1e}")
    plot(options.plot, times, observed, guess, fitted)
    print(f"saved {options.plot}")


if __name__ == "__main__":
    main()
