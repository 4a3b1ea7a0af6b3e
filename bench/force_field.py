"""PyG's SchNet, trained on energies and forces. Each step has other numbers of molecules and atoms."""

import itertools
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

import purepen
from bench.harness import Ratio, Settings, Workload, check_agreement, print_table

CUTOFF, BATCHES = 3.0, 7


class Molecules(NamedTuple):
    elements: Tensor
    positions: Tensor
    molecule: Tensor
    bonds: Tensor
    energies: Tensor
    forces: Tensor

    @staticmethod
    def drawn(count: int, device: torch.device) -> "Molecules":
        sizes = torch.randint(8, 20, (count,), device=device)
        molecule = torch.repeat_interleave(sizes)
        positions, forces = 1.5 * torch.randn(2, len(molecule), 3, device=device)
        is_near = (torch.cdist(positions, positions) < CUTOFF) & (molecule[:, None] == molecule)
        bonds = is_near.fill_diagonal_(False).nonzero().T.contiguous()
        energies = torch.randn(count, 1, device=device)
        return Molecules(torch.randint_like(molecule, 1, 9), positions, molecule, bonds, energies, forces)

    def loss(self, energies: Tensor, gradient: Tensor) -> Tensor:
        return (energies - self.energies).square().mean() + (gradient + self.forces).square().mean()


def schnet() -> nn.Module:
    from torch_geometric.nn import SchNet

    return SchNet(64, 64, 3, 25, CUTOFF, interaction_graph=lambda *_: None)


def energies(
    model: nn.Module, positions: Tensor, elements: Tensor, molecule: Tensor, bonds: Tensor
) -> Tensor:
    """With the neighbours that the data loader found."""
    lengths = (positions[bonds[0]] - positions[bonds[1]]).norm(dim=-1)
    model.interaction_graph = lambda *_: (bonds, lengths)  # type: ignore[assignment]
    return model(elements, positions, molecule)


def by_hand(model: nn.Module, batch: Molecules) -> Tensor:
    positions = batch.positions.detach().requires_grad_()
    found = energies(model, positions, batch.elements, batch.molecule, batch.bonds)
    return batch.loss(found, *torch.autograd.grad(found.sum(), positions, create_graph=True))


def ours(model: nn.Module, batch: Molecules, *, compile: bool = False) -> Tensor:
    args = batch.elements, batch.molecule, batch.bonds
    return purepen.gradient_loss(
        energies, model, batch.positions, loss=batch.loss, args=args, compile=compile
    )[0]


def run(settings: Settings) -> None:
    torch.manual_seed(0)
    model = schnet().to(settings.device)
    batches = [Molecules.drawn(6 + number, settings.device) for number in range(BATCHES)]
    work = Workload(model, batches[0].positions, batches[0].positions, batches[0].positions, ())

    def step(loss: Callable[[nn.Module, Molecules], Tensor]) -> Callable[[], list[Tensor]]:
        """Of each batch in turn."""
        steps = [work.step(lambda batch=batch: loss(model, batch)) for batch in batches]  # type: ignore[misc]
        return lambda: list(itertools.chain.from_iterable(step() for step in steps))

    steps = {
        "by hand": step(by_hand),
        "purepen": step(ours),
    }
    if settings.compile:
        steps["compile=True"] = step(lambda model, batch: ours(model, batch, compile=True))
    start = time.perf_counter()
    check_agreement("SchNet", {contender: step() for contender, step in steps.items()})
    compiling = time.perf_counter() - start
    times = settings.time(dict(steps))
    theirs = times.pop("by hand")
    row: dict[str, object] = {
        "workload": "SchNet",
        "by hand": f"{statistics.median(theirs) / BATCHES * 1e3:.1f} ms",
    }
    row |= {contender: Ratio.of(theirs, own) for contender, own in times.items()}
    if settings.compile:
        row["compiling"] = f"{compiling:.0f} s"
    print_table("A force field, on batches of changing size", [row])
