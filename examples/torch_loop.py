"""WGAN-GP in a plain torch loop. The generator learns a Gaussian around (2, -1)."""

import torch
from torch import Tensor, nn

import purepen


def main(steps: int = 200) -> Tensor:
    torch.manual_seed(0)
    generator = nn.Linear(2, 2)
    critic = nn.Sequential(nn.Linear(2, 32), nn.LeakyReLU(0.2), nn.Linear(32, 1))
    generator_adam = torch.optim.Adam(generator.parameters(), 2e-2, betas=(0.0, 0.9))
    critic_adam = torch.optim.Adam(critic.parameters(), 2e-2, betas=(0.0, 0.9))

    for _ in range(steps):
        for _ in range(3):
            real = torch.tensor([2.0, -1.0]) + 0.5 * torch.randn(64, 2)
            fake = generator(torch.randn(64, 2))
            total, _ = purepen.critic_loss(critic, None, real, fake, weight=0.1)
            critic_adam.zero_grad()
            total.backward()
            critic_adam.step()

        generator_adam.zero_grad()
        (-critic(generator(torch.randn(64, 2))).mean()).backward()
        generator_adam.step()

    return generator(torch.randn(1000, 2)).detach()


if __name__ == "__main__":
    print("mean of the generated points:", main().mean(0))
