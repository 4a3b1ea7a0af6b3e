"""Adversarial distillation of a small Flux transformer to one step, with exact R1.

The critic is the teacher with a LoRA, checkpoints and heads on hooked features, in bfloat16. R1 is taken on a
quarter of the batch, which is the cheap alternative to approximating it.

    python examples/distillation.py
"""

import copy

import torch
from diffusers import FluxTransformer2DModel
from diffusers.training_utils import cast_training_params
from peft import LoraConfig
from torch import Tensor, nn
from torch.nn.functional import mse_loss, softplus
from tqdm import trange

import purepen

BATCH, WIDTH, GAMMA = 32, 32, 0.1

# The data: each of two prompts has two images, of four tokens with four channels.
_data = torch.Generator().manual_seed(0)
PROMPTS, IMAGES = torch.randn(2, 1, 8, generator=_data), torch.randn(2, 2, 4, 4, generator=_data)
IDS = {"txt_ids": torch.zeros(1, 3), "img_ids": torch.tensor([[0.0, n // 2, n % 2] for n in range(4)])}


def draw(count: int) -> tuple[Tensor, Tensor]:
    prompts = torch.randint(2, (count,))
    return IMAGES[prompts, torch.randint(2, (count,))], prompts


def conditions(prompts: Tensor, t: Tensor) -> dict[str, Tensor]:
    """All samples share the position ids, whose first axis is not the batch's."""
    text = PROMPTS[prompts]
    return {"encoder_hidden_states": text, "pooled_projections": text[:, 0], "timestep": t, **IDS}


def noised(images: Tensor, noise: Tensor, t: Tensor) -> Tensor:
    return torch.lerp(images, noise, t[:, None, None])


def in_one_step(model: nn.Module, prompts: Tensor) -> Tensor:
    noise = torch.randn(len(prompts), 4, 4)
    return noise - model(noise, **conditions(prompts, torch.ones(len(prompts)))).sample


def pretrained(steps: int) -> FluxTransformer2DModel:
    """By flow matching, in place of a download."""
    teacher = FluxTransformer2DModel(
        in_channels=4, num_layers=2, num_single_layers=0, attention_head_dim=WIDTH // 2,
        num_attention_heads=2, joint_attention_dim=8, pooled_projection_dim=8, axes_dims_rope=(4, 6, 6),
    )  # fmt: skip
    adam = torch.optim.Adam(teacher.parameters(), 3e-3, fused=True)
    for _ in trange(steps, desc="teacher"):
        (images, prompts), noise, t = (
            draw(BATCH),
            torch.randn(BATCH, 4, 4),
            (1.2 * torch.rand(BATCH)).clamp(max=1),
        )
        adam.zero_grad()
        mse_loss(
            teacher(noised(images, noise, t), **conditions(prompts, t)).sample, noise - images
        ).backward()
        adam.step()
    return teacher


class Critic(nn.Module):
    def __init__(self, teacher: FluxTransformer2DModel) -> None:
        super().__init__()
        self.backbone = copy.deepcopy(teacher).bfloat16()
        self.backbone.add_adapter(LoraConfig(r=4, target_modules=["to_q", "to_v"]))  # which freezes the rest
        cast_training_params(self.backbone, torch.float32)
        self.backbone.enable_gradient_checkpointing()
        self.heads = nn.ModuleList(
            nn.Sequential(nn.Flatten(), nn.Linear(4 * WIDTH, 64), nn.SiLU(), nn.Linear(64, 1))
            for _ in self.backbone.transformer_blocks
        )

    def forward(self, x: Tensor, **given: Tensor) -> Tensor:
        features: list[Tensor] = []
        blocks = self.backbone.transformer_blocks
        hooks = [block.register_forward_hook(lambda *call: features.append(call[2][1])) for block in blocks]
        with torch.autocast(x.device.type, torch.bfloat16):
            self.backbone(x, **given)
            scores = [head(feature) for head, feature in zip(self.heads, features, strict=True)]
        for hook in hooks:
            hook.remove()
        return torch.cat(scores, 1).float()


def distilled(teacher: FluxTransformer2DModel, steps: int) -> nn.Module:
    student, critic = copy.deepcopy(teacher), Critic(teacher)
    student_adam = torch.optim.Adam(student.parameters(), 1e-3, betas=(0.0, 0.9), fused=True)
    critic_adam = torch.optim.Adam(critic.parameters(), 5e-3, betas=(0.0, 0.9), fused=True)
    for _ in (bar := trange(steps, desc="distilling")):
        (images, prompts), noise, t = draw(BATCH), torch.randn(BATCH, 4, 4), 0.5 * torch.rand(BATCH)
        real, fake = noised(images, noise, t), noised(in_one_step(student, prompts), noise, t)
        given, part = conditions(prompts, t), slice(BATCH // 4)

        loss, _ = purepen.critic_loss(
            critic, None, real, fake, loss="non-saturating", kind=None, kwargs=given
        )
        r1 = purepen.penalty(critic, None, real[part], kind="r1", kwargs=conditions(prompts[part], t[part]))
        critic_adam.zero_grad()
        (loss + GAMMA / 2 * r1).backward()
        critic_adam.step()

        student_adam.zero_grad()
        softplus(-critic(fake, **given)).mean().backward(inputs=list(student.parameters()))
        student_adam.step()
        bar.set_postfix(loss=loss.item(), r1=r1.item(), refresh=False)
    return student


@torch.no_grad()
def error(model: nn.Module) -> float:
    """The median distance of a one-step sample from its prompt's nearer image, per number."""
    _, prompts = draw(500)
    differences = in_one_step(model, prompts)[:, None] - IMAGES[prompts]
    return differences.square().mean((2, 3)).amin(1).sqrt().median().item()


def main(teaching: int = 400, distilling: int = 200) -> tuple[float, float]:
    torch.manual_seed(0)
    teacher = pretrained(teaching)
    before, after = error(teacher), error(distilled(teacher, distilling))
    print(f"error in one step: teacher {before:.2f}, student {after:.2f}")
    return before, after


if __name__ == "__main__":
    main()
