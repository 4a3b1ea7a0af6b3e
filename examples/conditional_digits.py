"""A GAN that draws the digit it is asked for, with an auxiliary classifier and a learned label embedding.

The data is scikit-learn's copy of UCI's Optical Recognition of Handwritten Digits, by E. Alpaydin.

    python examples/conditional_digits.py [picture.png]
"""

import functools
import sys
from pathlib import Path

import torch
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from sklearn.svm import SVC
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, one_hot, softplus
from torch.nn.utils.parametrizations import spectral_norm

import purepen

LATENT, WIDTH, BATCH = 16, 128, 64

Output = dict[str, Tensor]


class Critic(nn.Module):
    """Scores an image against its label's embedding, and classifies it. Spectral norm gives it state."""

    def __init__(self) -> None:
        super().__init__()
        self.body = nn.Sequential(
            spectral_norm(nn.Linear(64, WIDTH)), nn.LeakyReLU(0.2), nn.Linear(WIDTH, WIDTH), nn.LeakyReLU(0.2)
        )
        self.score, self.classes = nn.Linear(WIDTH, 1), nn.Linear(WIDTH, 10)

    def forward(self, images: Tensor, embedded: Tensor) -> Output:
        features = self.body(images)
        score = self.score(features) + (features * embedded).sum(1, keepdim=True)
        return {"score": score, "classes": self.classes(features)}


class Gan(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.critic = Critic()
        self.embedding = nn.Embedding.from_pretrained(torch.zeros(10, WIDTH), freeze=False)
        hidden = [layer for n in (LATENT + 10, WIDTH) for layer in (nn.Linear(n, WIDTH), nn.LeakyReLU(0.2))]
        self.generator = nn.Sequential(*hidden, nn.Linear(WIDTH, 64), nn.Tanh())

    def generate(self, labels: Tensor) -> Tensor:
        return self.generator(torch.cat([torch.randn(len(labels), LATENT), one_hot(labels, 10)], 1))


def classify(real_output: Output, fake_output: Output, labels: Tensor) -> tuple[Tensor, Tensor]:
    """The classifier's loss on the real images, and its accuracy."""
    logits = real_output["classes"]
    return cross_entropy(logits, labels), (logits.argmax(1) == labels).float().mean()


def train(images: Tensor, targets: Tensor, steps: int) -> Gan:
    torch.manual_seed(0)
    gan = Gan()
    critic_adam, generator_adam = optimizers = [
        torch.optim.Adam(parameters, 2e-3, betas=(0.0, 0.99))
        for parameters in ([*gan.critic.parameters(), gan.embedding.weight], gan.generator.parameters())
    ]
    schedules = [torch.optim.lr_scheduler.LinearLR(adam, 1.0, 0.0, steps) for adam in optimizers]

    for step in range(1, steps + 1):
        batch = torch.randint(len(images), (BATCH,))
        real, labels = images[batch], targets[batch]
        fake = gan.generate(labels)
        total, stats = purepen.critic_loss(
            gan.critic,
            None,
            real,
            fake,
            loss="logistic",
            kind="r1",
            weight=0.1,
            score=lambda output: output["score"],
            extra=functools.partial(classify, labels=labels),
            args=(gan.embedding(labels),),
        )
        critic_adam.zero_grad()
        total.backward()
        critic_adam.step()

        output = gan.critic(fake, gan.embedding(labels))
        generator_adam.zero_grad()
        (softplus(-output["score"]).mean() + 0.1 * cross_entropy(output["classes"], labels)).backward()
        generator_adam.step()
        for schedule in schedules:
            schedule.step()
        if step % 1000 == 0:
            print(f"step {step}: loss {stats.loss:.3f}, R1 {stats.penalty:.3f}, accuracy {stats.aux:.0%}")
    return gan


def main(path: Path, steps: int = 4000) -> Gan:
    pixels, digits = load_digits(return_X_y=True)
    images, targets = torch.tensor(pixels / 8 - 1, dtype=torch.float32), torch.tensor(digits)
    gan = train(images, targets, steps)
    labels = torch.arange(10).repeat(200)
    generated = gan.generate(labels).detach()
    recognised = SVC().fit(images.tolist(), digits).score(generated.tolist(), labels.tolist())
    print(f"a support vector machine reads {recognised:.1%} of the generated digits as the one asked for")

    figure = Figure(figsize=(8, 3.1), layout="constrained")
    panels = {"real": (images, targets), "generated": (generated, labels)}
    for axes, (title, (x, y)) in zip(figure.subplots(1, 2), panels.items(), strict=True):
        columns = torch.stack([x[y == digit][:150:25] for digit in range(10)]).view(10, 6, 8, 8)
        sheet = nn.functional.pad(columns, (1, 1, 1, 1), value=-1).permute(1, 2, 0, 3).reshape(60, 100)
        axes.imshow(sheet.tolist(), cmap="gray_r", vmin=-1, vmax=1, extent=(-0.5, 9.5, 0, 6))
        axes.set(title=title, xlabel="label", xticks=range(10), yticks=[])
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)
    return gan


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "out/conditional_digits.png"))
