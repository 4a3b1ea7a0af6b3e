"""Ten steps under Fabric, accelerate and Opacus, against the hand-written step on the bare module."""

import pytest
import torch
from torch import nn

import purepen
from tests.core.routes import draw, input_gradient
from tests.torch.critics.checks import assert_same

pytestmark = pytest.mark.usefixtures("explicit_devices")


def make(*, normalised=True, device="cpu"):
    torch.manual_seed(0)
    first = nn.utils.spectral_norm(nn.Linear(4, 16)) if normalised else nn.Linear(4, 16)
    critic = nn.Sequential(first, nn.SiLU(), nn.Linear(16, 1)).to(device)
    return critic, torch.optim.SGD(critic.parameters(), 0.02)


def by_hand(critic, real, fake):
    scores, gradient = input_gradient(critic, real)
    return critic(fake).float()[:, 0] - scores.float()[:, 0] + gradient.square().sum(1)


def fabric(precision, critic, optimiser, device):
    from lightning.fabric import Fabric

    precision = {"no": "32-true", "bf16": "bf16-mixed"}[precision]
    trainer = Fabric(accelerator=device.type, devices=1, precision=precision)
    return *trainer.setup(critic, optimiser), trainer.backward


def accelerate(precision, critic, optimiser, device):
    from accelerate import Accelerator

    trainer = Accelerator(cpu=device.type == "cpu", mixed_precision=precision)
    return *trainer.prepare(critic, optimiser), trainer.backward


@pytest.mark.parametrize("library", [fabric, accelerate])
@pytest.mark.parametrize("precision", ["no", "bf16"])
@pytest.mark.parametrize("options", [{}, {"chunk_size": 4}], ids=str)
def test_ten_steps(library, precision, options, device):
    (bare, optimiser), (twin, theirs) = make(device=device), make(device=device)
    start = nn.utils.parameters_to_vector(bare.parameters())
    critic, optimiser, backward = library(precision, bare, optimiser, device)
    for real, fake in torch.randn(10, 2, 8, 4, device=device):
        total, _ = purepen.critic_loss(critic, None, real, fake, kind="r1", **options)
        backward(total)
        with torch.autocast(device.type, torch.bfloat16, enabled=precision == "bf16"):
            expected = by_hand(twin, real, fake).mean()
        expected.backward()
        for each in optimiser, theirs:
            each.step()
            each.zero_grad()
    ours, wanted = (nn.utils.parameters_to_vector(module.parameters()) - start for module in (bare, twin))
    allowed = 3e-2 if precision == "bf16" else 1e-5
    assert (ours - wanted).norm() < allowed * wanted.norm()
    assert (bare[0].weight_u - twin[0].weight_u).norm() < allowed


@pytest.mark.parametrize("inner", [False, True], ids=["its wrapper", "the module inside"])
def test_opacus_gets_each_samples_gradient_and_refuses_the_rest(inner):
    pytest.importorskip("opacus")
    from opacus import GradSampleModule
    from opacus.optimizers import DPOptimizer

    (bare, optimiser), (twin, _) = make(normalised=False), make(normalised=False)
    wrapper, (real, fake) = GradSampleModule(bare.double()), draw(2, 8, 4)
    critic, twin = bare if inner else wrapper, twin.double()
    optimiser = DPOptimizer(optimiser, noise_multiplier=0.0, max_grad_norm=0.5, expected_batch_size=8)
    for hooks in wrapper.disable_hooks, wrapper.enable_hooks:
        hooks()
        for passed in (critic, lambda _, x: critic(x)):
            with pytest.raises(purepen.UnsupportedCritic, match=r"Opacus.*per_sample_grads"):
                purepen.penalty(passed, None, real, fake)

    grads = purepen.per_sample_grads(critic, None, real, fake, loss="wasserstein", kind="r1")
    for name, parameter in critic.named_parameters():
        parameter.grad_sample = grads[name]
    optimiser.step()

    scores, gradient = input_gradient(twin, real)
    losses = (twin(fake) - scores)[:, 0] + gradient.square().sum(1)
    rows = [torch.autograd.grad(loss, list(twin.parameters()), retain_graph=True) for loss in losses]
    rows = torch.stack([nn.utils.parameters_to_vector(row) for row in rows])
    clipped = rows * (0.5 / (rows.norm(dim=1, keepdim=True) + 1e-6)).clamp(max=1)
    before, after = (nn.utils.parameters_to_vector(module.parameters()) for module in (twin, bare))
    assert_same(after, before - 0.02 * clipped.mean(0))
