"""The critic's step of DP-SGD: clip each sample's gradient of loss and penalty together, then add noise.

The generator never sees the data, so it trains as usual; here it learns a Gaussian around (2, -1). A privacy
guarantee also needs Poisson sampling, an accountant and secure noise, which are left out.
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

import purepen

CLIP, NOISE_MULTIPLIER = 1.0, 1.0


def clipped_sum(critic: nn.Module, real: Tensor, fake: Tensor) -> dict[str, Tensor]:
    """The sum of the samples' gradients, to which no sample adds more than `CLIP`."""
    grads = purepen.per_sample_grads(critic, None, real, fake, loss="logistic", kind="r1", weight=0.5)
    norms = torch.cat([grad.flatten(1) for grad in grads.values()], 1).norm(dim=1)
    factors = CLIP / norms.clamp(min=CLIP)
    return {name: torch.tensordot(factors, grad, 1) for name, grad in grads.items()}


def main(steps: int = 300) -> Tensor:
    torch.manual_seed(0)
    generator = nn.Linear(2, 2)
    critic = nn.Sequential(nn.Linear(2, 32), nn.LeakyReLU(0.2), nn.Linear(32, 1))
    generator_adam = torch.optim.Adam(generator.parameters(), 2e-2, betas=(0.0, 0.9))
    critic_adam = torch.optim.Adam(critic.parameters(), 2e-2, betas=(0.0, 0.9))

    for _ in range(steps):
        real, fake = torch.tensor([2.0, -1.0]) + 0.5 * torch.randn(128, 2), generator(torch.randn(128, 2))
        sums = clipped_sum(critic, real, fake)
        for name, parameter in critic.named_parameters():
            parameter.grad = (sums[name] + NOISE_MULTIPLIER * CLIP * torch.randn_like(parameter)) / len(real)
        critic_adam.step()

        generator_adam.zero_grad()
        softplus(-critic(fake)).mean().backward()
        generator_adam.step()

    return generator(torch.randn(1000, 2)).detach()


if __name__ == "__main__":
    print("mean of the generated points:", main().mean(0))
