"""The demo's GAN in torch."""

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

import purepen
from purepen._cli.demo.settings import BETAS, LATENT, LEARNING_RATE, SLOPE, Floats, Settings
from purepen._cli.usage import torch_device


def make_critic() -> nn.Module:
    return nn.Sequential(
        nn.Unflatten(1, (1, 8)),
        nn.Conv2d(1, 32, 4, stride=2, padding=1),
        nn.LeakyReLU(SLOPE),
        nn.Conv2d(32, 64, 4, stride=2, padding=1),
        nn.LeakyReLU(SLOPE),
        nn.Flatten(),
        nn.Linear(64 * 2 * 2, 128),
        nn.LeakyReLU(SLOPE),
        nn.Linear(128, 1),
    )


def make_generator() -> nn.Module:
    return nn.Sequential(
        nn.Linear(LATENT, 128),
        nn.LeakyReLU(SLOPE),
        nn.Linear(128, 32 * 4 * 4),
        nn.LeakyReLU(SLOPE),
        nn.Unflatten(1, (32, 4, 4)),
        nn.Conv2d(32, 4, 3, padding=1),
        nn.PixelShuffle(2),
        nn.Tanh(),
        nn.Flatten(1, 2),
    )


class TorchGan:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.device = torch_device(settings.device)
        torch.manual_seed(settings.seed)
        self.critic = make_critic().to(self.device)
        self.generator = make_generator().to(self.device)
        self.critic_optimizer, self.generator_optimizer = optimizers = [
            torch.optim.Adam(model.parameters(), LEARNING_RATE, BETAS, fused=True)
            for model in (self.critic, self.generator)
        ]
        self.schedules = [
            torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, settings.steps) for optimizer in optimizers
        ]

    def step(self, reals: Floats, latents: Floats) -> Floats:
        x, z = (torch.as_tensor(array, device=self.device) for array in (reals, latents))
        for real, latent in zip(x, z[:-1], strict=True):
            norms = self._update_critic(real, latent)
        self._update_generator(x[-1], z[-1])
        for schedule in self.schedules:
            schedule.step()
        return (torch.cat(norms) if isinstance(norms, tuple) else norms).cpu().numpy()

    def _update_critic(self, real: Tensor, latents: Tensor) -> Tensor | tuple[Tensor, Tensor]:
        with torch.no_grad():
            fake = self.generator(latents)
        loss, weight = self.settings.objective
        total, stats = purepen.critic_loss(
            self.critic, None, real, fake, loss=loss, kind=self.settings.kind, weight=weight
        )
        self.critic_optimizer.zero_grad()
        total.backward()
        self.critic_optimizer.step()
        return stats.gradient_norms

    def _update_generator(self, real: Tensor, latents: Tensor) -> None:
        name = self.settings.objective.loss
        scores = self.critic(self.generator(latents))
        if name == "relativistic":
            scores = scores - self.critic(real)
        loss = -scores if name == "wasserstein" else softplus(-scores)
        self.generator_optimizer.zero_grad()
        loss.mean().backward(inputs=list(self.generator.parameters()))
        self.generator_optimizer.step()

    @torch.no_grad()
    def generate(self, latents: Floats) -> Floats:
        return self.generator(torch.as_tensor(latents, device=self.device)).cpu().numpy()

    def device_bytes(self) -> int | None:
        allocated = getattr(torch.get_device_module(self.device), "memory_allocated", None)
        return allocated(self.device) if allocated else None
