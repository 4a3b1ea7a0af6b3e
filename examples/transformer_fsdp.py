"""R1 on a pretrained transformer backbone, with its checkpoints, under FSDP2 and bfloat16.

torchrun --nproc-per-node 2 --master-addr 127.0.0.1 examples/transformer_fsdp.py [model]
"""

import os
import sys

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers import AutoModel

import purepen


class Critic(nn.Module):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.backbone = AutoModel.from_pretrained(name).train()
        self.backbone.activation_checkpointing_enable()  # gradient_checkpointing_enable() in older versions
        self.head = nn.Linear(self.backbone.config.hidden_size, 1)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.backbone(pixel_values=images).last_hidden_state.mean(1))


def main(name: str = "facebook/dinov2-small") -> None:
    device = (
        torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        if torch.cuda.is_available()
        else torch.device("cpu")
    )
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    mesh, policy = (
        init_device_mesh(device.type, (dist.get_world_size(),)),
        MixedPrecisionPolicy(torch.bfloat16, torch.float32),
    )
    torch.manual_seed(0)
    critic = Critic(name)
    for part in (*critic.backbone.encoder.layer, critic):
        fully_shard(part, mesh=mesh, mp_policy=policy)
    optimizer = torch.optim.Adam(critic.parameters(), 1e-5)

    torch.manual_seed(dist.get_rank())
    real, fake = torch.randn(2, 2, 3, 56, 56, device=device)  # stand-ins for a batch of each
    for step in range(4):
        total, stats = purepen.critic_loss(critic, None, real, fake, loss="logistic", kind="r1", weight=1.0)
        optimizer.zero_grad()
        total.backward()
        optimizer.step()
        if dist.get_rank() == 0:
            print(f"step {step}: loss {stats.loss:.4f}, R1 {stats.penalty:.4g}, total {total:.4f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
