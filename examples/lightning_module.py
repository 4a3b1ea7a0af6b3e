"""R3GAN's loss in a LightningModule. The generator learns a Gaussian around (2, -1)."""

import lightning
import torch
from torch import Tensor, nn
from torch.nn.functional import softplus
from torch.utils.data import DataLoader, TensorDataset

import purepen


class Gan(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.generator = nn.Linear(2, 2)
        self.critic = nn.Sequential(nn.Linear(2, 32), nn.LeakyReLU(0.2), nn.Linear(32, 1))

    def configure_optimizers(self) -> list[torch.optim.Optimizer]:
        return [torch.optim.Adam(net.parameters(), 2e-2, (0.0, 0.9)) for net in (self.critic, self.generator)]

    def training_step(self, batch: list[Tensor]) -> None:
        optimizers = self.optimizers()
        assert isinstance(optimizers, list)
        critic_adam, generator_adam = optimizers
        (real,) = batch
        fake = self.generator(torch.randn_like(real))

        total, stats = purepen.critic_loss(
            self.critic, None, real, fake, loss="relativistic", kind="r1+r2", weight=0.5
        )
        critic_adam.zero_grad()
        self.manual_backward(total)
        critic_adam.step()
        self.log("penalty", stats.penalty)

        generator_adam.zero_grad()
        self.manual_backward(softplus(self.critic(real) - self.critic(fake)).mean())
        generator_adam.step()


def main(steps: int = 300) -> Tensor:
    torch.manual_seed(0)
    data = TensorDataset(torch.tensor([2.0, -1.0]) + 0.5 * torch.randn(64 * steps, 2))
    gan = Gan()
    trainer = lightning.Trainer(
        max_epochs=1, accelerator="cpu", logger=False, enable_checkpointing=False, enable_progress_bar=False
    )
    trainer.fit(gan, DataLoader(data, batch_size=64))
    return gan.generator(torch.randn(1000, 2)).detach()


if __name__ == "__main__":
    print("mean of the generated points:", main().mean(0))
