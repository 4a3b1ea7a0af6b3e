"""A signed distance field, learnt from points on a flower's outline and their normals.

The network is never told a distance. The eikonal term, which asks for slope 1 everywhere, supplies them.

    python examples/signed_distance.py [picture.png]
"""

import functools
import math
import sys
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn
from torch.nn.functional import normalize

import purepen

PETALS, WIDTH, BATCH = 5, 64, 256


def radius(angles: Tensor) -> Tensor:
    return 0.6 + 0.15 * torch.sin(PETALS * angles)


def outline(angles: Tensor) -> Tensor:
    return radius(angles)[:, None] * torch.stack([angles.cos(), angles.sin()], 1)


def outward_normals(angles: Tensor, h: float = 1e-3) -> Tensor:
    dx, dy = (outline(angles + h) - outline(angles - h)).T
    return normalize(torch.stack([dy, -dx], 1))


def true_distance(points: Tensor) -> Tensor:
    """To the nearest of 2,000 points on the outline, and negative inside it."""
    nearest = torch.cdist(points, outline(torch.linspace(0, 2 * math.pi, 2000))).amin(1)
    x, y = points.T
    return nearest.copysign(points.norm(dim=1) - radius(torch.atan2(y, x)))


def field_loss(distance: Tensor, gradient: Tensor, normals: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
    """The batch starts with the points on the outline, one for each normal."""
    terms = {
        "surface": distance[: len(normals)].abs().mean(),
        "normal": (gradient[: len(normals)] - normals).norm(dim=1).mean(),
        "eikonal": (gradient.norm(dim=1) - 1).square().mean(),
    }
    return 3 * terms["surface"] + terms["normal"] + terms["eikonal"], terms


def train(steps: int) -> nn.Module:
    torch.manual_seed(0)
    hidden = [layer for n in (2, WIDTH, WIDTH) for layer in (nn.Linear(n, WIDTH), nn.Softplus(beta=30))]
    field = nn.Sequential(*hidden, nn.Linear(WIDTH, 1), nn.Flatten(0))
    adam = torch.optim.Adam(field.parameters(), 1e-2)
    schedule = torch.optim.lr_scheduler.LinearLR(adam, 1.0, 0.0, steps)

    for step in range(1, steps + 1):
        angles = 2 * math.pi * torch.rand(BATCH)
        points = torch.cat([outline(angles), 2 * torch.rand(BATCH, 2) - 1])
        loss = functools.partial(field_loss, normals=outward_normals(angles))
        total, terms = purepen.gradient_loss(field, None, points, loss=loss)
        adam.zero_grad()
        total.backward()
        adam.step()
        schedule.step()
        if step % 1000 == 0:
            print(f"step {step}:", ", ".join(f"{name} {term:.4f}" for name, term in terms.items()))
    return field


def main(path: Path, steps: int = 5000) -> nn.Module:
    field = train(steps)
    ticks = torch.linspace(-1, 1, 151)
    grid = torch.cartesian_prod(ticks, ticks)
    learnt, true = field(grid).detach(), true_distance(grid)
    error = (learnt - true).abs()
    print(f"error against the true distance: mean {error.mean():.4f}, largest {error.max():.4f}")

    figure = Figure(figsize=(9, 2.9), layout="constrained")
    left, middle, right = figure.subplots(1, 3, sharex=True, sharey=True)
    x, y = grid.T.reshape(2, len(ticks), -1).tolist()
    levels = [n / 10 for n in range(-9, 10)]
    for axes, title, values in ((left, "true distance", true), (middle, "learnt field", learnt)):
        z = values.view(len(ticks), -1).tolist()
        bands = axes.contourf(x, y, z, levels, cmap="RdBu_r")
        axes.contour(x, y, z, [0], colors="black", linewidths=1.2)
        axes.set(title=title, aspect="equal", xticks=[-1, 0, 1], yticks=[-1, 0, 1])
    figure.colorbar(bands, ax=middle, ticks=levels[1::4])
    figure.colorbar(right.contourf(x, y, error.view(len(ticks), -1).tolist(), cmap="Purples"))
    right.set(title="absolute error", aspect="equal")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)
    return field


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "out/signed_distance.png"))
