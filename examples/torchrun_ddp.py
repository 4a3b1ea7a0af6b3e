"""Train a critic on several processes, and compare it with one trained on the pooled batches.

torchrun --nproc-per-node 2 --master-addr 127.0.0.1 examples/torchrun_ddp.py
"""

import copy

import torch
import torch.distributed as dist

# An optimiser would load this later, and it would then keep gloo's threads alive, which can abort the exit.
import torch.distributed.nn
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import parameters_to_vector

import purepen


def train(critic: nn.Module, reals: Tensor, fakes: Tensor) -> Tensor:
    """Pass the wrapper itself, on every rank. `backward()` averages the gradients."""
    optimizer = torch.optim.SGD(critic.parameters(), 0.1)
    for step, (real, fake) in enumerate(zip(reals, fakes, strict=True)):
        total, _ = purepen.critic_loss(critic, None, real, fake, loss="logistic", kind=None)
        optimizer.zero_grad()
        total.backward()
        optimizer.step()

        if step % 4 == 0:
            optimizer.zero_grad()
            purepen.penalty(critic, None, real, kind="r1", weight=4 * 0.5).backward()
            optimizer.step()
    return parameters_to_vector(critic.parameters()).detach()


def main() -> None:
    dist.init_process_group("gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    critic = nn.Sequential(nn.Linear(2, 32), nn.Softplus(), nn.Linear(32, 1))
    alone, start = copy.deepcopy(critic), parameters_to_vector(critic.parameters()).detach()
    reals, fakes = 1 + torch.randn(20, 16 * ranks, 2), torch.randn(20, 16 * ranks, 2)

    shared = train(DistributedDataParallel(critic), reals[:, rank::ranks], fakes[:, rank::ranks])
    if rank == 0:
        print(f"moved by {(shared - start).abs().max():.1e}")
        print(f"differs from one process by {(shared - train(alone, reals, fakes)).abs().max():.1e}")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
