"""StyleGAN2's schedule: R1 every 16th step and path length every 4th, each scaled up to make up for it.

The generator learns 4 × 4 images whose pixels are around 1. As in StyleGAN2, samples come from a moving
average of its weights.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import purepen

R1_EVERY, GAMMA = 16, 1.0
PATH_EVERY, PATH_WEIGHT = 4, 2.0


class Outcome(NamedTuple):
    images: Tensor
    mean_path_length: Tensor


def lazy_adam(model: nn.Module, every: int) -> torch.optim.Adam:
    """Adam takes one extra step in `every`, so its rate and its memory are adjusted to match."""
    ratio = every / (every + 1)
    return torch.optim.Adam(model.parameters(), 5e-3 * ratio, betas=(0.0, 0.99**ratio))


def descend(optimizer: torch.optim.Optimizer, loss: Tensor) -> None:
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def main(steps: int = 300) -> Outcome:
    torch.manual_seed(0)
    mapping = nn.Sequential(nn.Linear(8, 8), nn.LeakyReLU(0.2))
    synthesis = nn.Sequential(
        nn.Linear(8, 32), nn.LeakyReLU(0.2), nn.Linear(32, 16), nn.Unflatten(1, (1, 4, 4))
    )
    generator = nn.Sequential(mapping, synthesis)
    critic = nn.Sequential(nn.Conv2d(1, 8, 3), nn.LeakyReLU(0.2), nn.Flatten(), nn.Linear(32, 1))
    critic_adam, generator_adam = lazy_adam(critic, R1_EVERY), lazy_adam(generator, PATH_EVERY)
    average = AveragedModel(generator, multi_avg_fn=get_ema_multi_avg_fn(0.98))
    mean_length = torch.zeros(())

    for step in range(steps):
        real, fake = 1 + 0.2 * torch.randn(32, 1, 4, 4), generator(torch.randn(32, 8))
        total, _ = purepen.critic_loss(critic, None, real, fake, loss="logistic", kind=None)
        descend(critic_adam, total)
        if step % R1_EVERY == 0:
            descend(critic_adam, purepen.penalty(critic, None, real, kind="r1", weight=GAMMA / 2 * R1_EVERY))

        descend(generator_adam, softplus(-critic(fake)).mean())
        if step % PATH_EVERY == 0:
            styles = mapping(torch.randn(16, 8))
            penalty, mean_length = purepen.path_length(synthesis, None, styles, mean_length)
            descend(generator_adam, PATH_WEIGHT * PATH_EVERY * penalty)
        average.update_parameters(generator)

    return Outcome(average(torch.randn(1000, 8)).detach(), mean_length)


if __name__ == "__main__":
    images, mean_length = main()
    print(f"mean pixel {images.mean():.2f}, running mean path length {mean_length:.3f}")
