"""The demo's loop, the same for both backends."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import psutil
from tqdm import tqdm

from purepen._cli.demo import output, picture
from purepen._cli.demo.digits import Digits
from purepen._cli.demo.picture import Record
from purepen._cli.demo.settings import BATCH, CRITIC_STEPS, LATENT, Floats, Gan, Settings
from purepen._cli.usage import CommandError

MOST_RECORDS = 500


def run(settings: Settings, path: Path, stop_if_interrupted: Callable[[], None]) -> None:
    gan, digits = make_gan(settings), Digits()
    latents = np.random.default_rng(0).standard_normal((2000, LATENT), np.float32)
    stop_if_interrupted()

    loss, weight = settings.objective
    title = (
        f"{settings.kind} (weight {weight:g}) with the {loss} loss, {settings.backend} on {settings.device}"
    )
    print(f"Training on {len(digits.images):,} handwritten digits: {title}")
    print(f"before: {digits.quality(gan.generate(latents))}", flush=True)
    history = train(gan, digits.images, settings, stop_if_interrupted)
    samples = gan.generate(latents)
    print(f"after:  {digits.quality(samples)}")

    content = picture.draw(title, settings.kind, digits.images, samples, history)
    stop_if_interrupted()
    output.replace(path, content)
    print(f"Wrote {path}")


def make_gan(settings: Settings) -> Gan:
    if settings.backend == "jax":
        from purepen._cli.demo.jax_gan import JaxGan

        return JaxGan(settings)
    from purepen._cli.demo.torch_gan import TorchGan

    return TorchGan(settings)


def train(gan: Gan, images: Floats, settings: Settings, between_steps: Callable[[], None]) -> list[Record]:
    rng = np.random.default_rng(settings.seed)
    process, history = psutil.Process(), []
    every = max(settings.steps // MOST_RECORDS, 1)
    with tqdm(range(1, settings.steps + 1), unit="step", mininterval=0.5) as progress:
        for step in progress:
            between_steps()
            reals = images[rng.integers(len(images), size=(CRITIC_STEPS, BATCH))]
            norms = gan.step(reals, rng.standard_normal((CRITIC_STEPS + 1, BATCH, LATENT), np.float32))
            if not np.isfinite(norms).all():
                raise CommandError(f"training diverged at step {step}. Try another --seed or --kind.")
            if (step - 1) % every == 0 or step == settings.steps:
                low, median, high = np.percentile(norms, (10, 50, 90))
                memory = gan.device_bytes() or process.memory_info().rss
                history.append(Record(step, low, median, high, memory / 2**20))
                progress.set_postfix_str(f"gradient norm {median:.2f}", refresh=False)
    return history
