"""A force field trained on energy, forces and stress, compiled for batches of any size.

The data is clusters under a Morse potential. Each batch has other numbers of clusters, atoms and bonds.

    python examples/force_field.py
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from tqdm import trange

import purepen

CUTOFF, WIDTH = 2.5, 32


class Graph(NamedTuple):
    """Each atom's cluster, and the two atoms of each bond."""

    cluster: Tensor
    bonds: Tensor


def bond_lengths(x: tuple[Tensor, Tensor], graph: Graph) -> Tensor:
    """The strain is zero. The gradient by it is each cluster's stress times its volume."""
    positions, strain = x
    positions = positions + (positions[:, :, None] * strain[graph.cluster]).sum(1)
    return (positions[graph.bonds[0]] - positions[graph.bonds[1]]).norm(dim=1, keepdim=True)


def by_cluster(energies: Tensor, owners: Tensor, strain: Tensor) -> Tensor:
    return strain.new_zeros(strain.shape[0]).index_add(0, owners, energies[:, 0])


def envelope(lengths: Tensor) -> Tensor:
    return (1 - (lengths / CUTOFF) ** 2) ** 2


def morse(x: tuple[Tensor, Tensor], graph: Graph) -> Tensor:
    lengths = bond_lengths(x, graph)
    pairs = ((1 - (1.2 - lengths).exp()) ** 2 - 1) * envelope(lengths)
    return by_cluster(pairs, graph.cluster[graph.bonds[0]], x[1])


class Field(nn.Module):
    """Each atom sums features of its bonds, and a network makes that sum its energy."""

    def __init__(self) -> None:
        super().__init__()
        self.centres = nn.Buffer(torch.linspace(0, CUTOFF, 12))
        self.of_bond = nn.Linear(12, WIDTH)
        self.of_atom = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.SiLU(), nn.Linear(WIDTH, 1))

    def forward(self, x: tuple[Tensor, Tensor], graph: Graph) -> Tensor:
        lengths = bond_lengths(x, graph)
        messages = self.of_bond((-8 * (lengths - self.centres) ** 2).exp()) * envelope(lengths)
        atoms = messages.new_zeros(x[0].shape[0], WIDTH).index_add(0, graph.bonds[0], messages)
        return by_cluster(self.of_atom(atoms), graph.cluster, x[1])


def draw() -> tuple[tuple[Tensor, Tensor], Graph]:
    sizes = torch.randint(3, 9, (int(torch.randint(8, 16, ())),))
    cluster = torch.repeat_interleave(sizes)
    positions = torch.randn(len(cluster), 3)
    is_near = (torch.cdist(positions, positions) < CUTOFF) & (cluster[:, None] == cluster)
    bonds = is_near.fill_diagonal_(False).nonzero().T.contiguous()
    return (positions, torch.zeros(len(sizes), 3, 3)), Graph(cluster, bonds)


def errors(
    labels: tuple[Tensor, ...], energies: Tensor, gradients: tuple[Tensor, Tensor]
) -> tuple[Tensor, dict[str, Tensor]]:
    """Each mean square, over the labels' own."""
    found = zip(("energy", "forces", "stress"), (energies, *gradients), labels, strict=True)
    terms = {name: (ours - true).square().mean() / true.square().mean() for name, ours, true in found}
    return terms["energy"] + terms["forces"] + terms["stress"], terms


def loss_for(x: tuple[Tensor, Tensor], graph: Graph) -> Callable[..., tuple[Tensor, dict[str, Tensor]]]:
    energies, pullback, *_ = torch.func.vjp(lambda x: morse(x, graph), x)
    return functools.partial(errors, (energies, *pullback(torch.ones_like(energies))[0]))


def main(steps: int = 2000) -> dict[str, float]:
    torch.manual_seed(0)
    field = Field()
    adam = torch.optim.Adam(field.parameters(), 1e-2)
    schedule = torch.optim.lr_scheduler.LinearLR(adam, 1.0, 0.0, steps)
    for _ in (bar := trange(steps, desc="training; the first two steps compile")):
        x, graph = draw()
        total, terms = purepen.gradient_loss(
            field, None, x, args=(graph,), loss=loss_for(x, graph), compile=True
        )
        adam.zero_grad()
        total.backward()
        adam.step()
        schedule.step()
        bar.set_postfix({name: term.item() for name, term in terms.items()}, refresh=False)
    relative = {name: term.item() ** 0.5 for name, term in terms.items()}
    print("error on the last batch:", ", ".join(f"{name} {error:.1%}" for name, error in relative.items()))
    return relative


if __name__ == "__main__":
    main()
