"""The Dirac-GAN of Mescheder, Geiger and Nowozin (2018): R1 turns a circling GAN into a converging one.

The data is the point 0, the generator the point theta, and the critic `psi * x`.

    python examples/dirac.py [picture.png]
"""

import cmath
import sys
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import Tensor
from torch.nn.functional import softplus

import purepen

GAMMAS = (0.0, 0.3, 1.0)


def critic(psi: Tensor, x: Tensor) -> Tensor:
    return psi * x


def velocity(state: Tensor, gamma: float) -> Tensor:
    """Where simultaneous gradient descent moves (theta, psi). The generator plays the minimax game."""
    theta, psi = state
    fake = theta.reshape(1, 1)

    def critic_loss(psi: Tensor) -> Tensor:
        real = torch.zeros_like(fake)
        return purepen.critic_loss(critic, psi, real, fake, loss="logistic", kind="r1", weight=gamma / 2)[0]

    def generator_loss(theta: Tensor) -> Tensor:
        return -softplus(critic(psi, theta))

    return -torch.stack([torch.func.grad(generator_loss)(theta), torch.func.grad(critic_loss)(psi)])


def eigenvalues(gamma: float, h: float = 1e-6) -> list[complex]:
    """Of the velocity's Jacobian at the equilibrium, by central differences."""
    nudges = h * torch.eye(2, dtype=torch.float64)
    jacobian = torch.stack([(velocity(d, gamma) - velocity(-d, gamma)) / (2 * h) for d in nudges], 1)
    return sorted(torch.linalg.eigvals(jacobian).tolist(), key=lambda z: (z.imag, z.real))


def closed_form(gamma: float) -> list[complex]:
    root = cmath.sqrt(gamma**2 / 4 - 1 / 4)
    return [-gamma / 2 - root, -gamma / 2 + root]


def trajectory(gamma: float, steps: int = 500, step_size: float = 0.2) -> Tensor:
    states = [torch.ones(2, dtype=torch.float64)]
    for _ in range(steps):
        states.append(states[-1] + step_size * velocity(states[-1], gamma))
    return torch.stack(states)


def main(path: Path) -> dict[float, Tensor]:
    paths = {gamma: trajectory(gamma) for gamma in GAMMAS}
    figure = Figure(figsize=(9, 3.2), layout="constrained")
    for axes, (gamma, states) in zip(
        figure.subplots(1, 3, sharex=True, sharey=True), paths.items(), strict=True
    ):
        found, expected = (", ".join(f"{z:.4f}" for z in f(gamma)) for f in (eigenvalues, closed_form))
        print(
            f"gamma {gamma}: eigenvalues {found}; closed form {expected}; ends {states[-1].norm():.2g} away"
        )
        axes.plot(*states.T.tolist(), linewidth=1)
        axes.plot(*states[0].tolist(), "o", color="C1", label="start")
        axes.plot(0, 0, "k+", label="equilibrium")
        axes.set(title=f"γ = {gamma:g}", xlabel="generator θ", aspect="equal")
    figure.axes[0].set_ylabel("critic ψ")
    figure.axes[-1].legend(frameon=False, loc="lower right")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)
    return paths


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "out/dirac.png"))
