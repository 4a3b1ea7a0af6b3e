"""One of two gloo processes. Prints, as JSON, each case's error against one process on the pooled batch."""

import contextlib
import copy
import datetime
import itertools
import json
import os
import sys
import warnings
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, fully_shard
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor.experimental import context_parallel
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import purepen
from tests import inductor


class Critic(nn.Module):
    def __init__(self, spare):
        super().__init__()
        self.body = nn.Sequential(
            nn.Conv1d(2, 4, 3), nn.LeakyReLU(0.2), nn.Flatten(), nn.Linear(12, 6), nn.Tanh()
        )
        self.head = nn.Linear(6, 1)
        self.spare = nn.Linear(2, 2) if spare else None

    def forward(self, x):
        return self.head(self.body(x))


def penalty(critic, real, fake, alpha, **options):
    return 10 * purepen.penalty(critic, None, real, fake, alpha=alpha, **options)


def loss(critic, real, fake):
    return critic(fake).mean() - critic(real).mean()


def accumulate(critic, *data):
    halves = list(zip(*(array.unflatten(0, (-1, 2)).unbind(1) for array in data), strict=True))
    if isinstance(critic, DistributedDataParallel):
        with critic.no_sync():
            penalty(critic, *halves[0]).backward()
    else:
        penalty(critic, *halves[0]).backward()
    return penalty(critic, *halves[1])


STEPS = {
    "penalty only": penalty,
    "loss before": lambda critic, real, fake, alpha: (
        loss(critic, real, fake) + penalty(critic, real, fake, alpha)
    ),
    "loss after": lambda critic, real, fake, alpha: (
        penalty(critic, real, fake, alpha) + loss(critic, real, fake)
    ),
    "critic_loss": lambda critic, real, fake, alpha: purepen.critic_loss(
        critic, None, real, fake, kind="r1", loss="logistic"
    )[0],
    "chunks": lambda *given: penalty(*given, chunk_size=3),
    "vmap": lambda *given: penalty(*given, method="vmap"),
    "each sample": lambda *given: penalty(*given, reduction="none").mean(),
    "oracle": lambda *given: penalty(*given, backend="jax"),
    "as params": lambda critic, real, fake, alpha: purepen.penalty(
        lambda D, x: D(2 * x), critic, real, kind="r1"
    ),
    "accumulation": accumulate,
}


def sharded(critic, *parts, **options):
    for part in (*parts, critic):
        fully_shard(part, mesh=init_device_mesh("cpu", (2,)), **options)
    return critic


WRAPPERS = {
    "ddp": DistributedDataParallel,
    "ddp finding unused": lambda critic: DistributedDataParallel(critic, find_unused_parameters=True),
    "fsdp root": sharded,
    "fsdp nested": lambda critic: sharded(critic, critic.body[0], critic.body[3], critic.body),
}


def closed_over(critic, real, fake, alpha):
    return purepen.penalty(lambda _, x: critic(x), None, real, fake, alpha=alpha)


def compiled(critic, real, fake, alpha):
    if isinstance(critic, FSDPModule):
        warnings.filterwarnings("ignore", "compile=True.*torch cannot capture FSDP2")
    return purepen.critic_loss(critic, None, real, fake, alpha=alpha, compile=type(critic) is not Critic)[0]


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def gradient(parameter):
    """Ranks must agree, so they have zeros where one process has None."""
    return whole(torch.zeros_like(parameter) if parameter.grad is None else parameter.grad)


def error(wrapper, step, rank):
    """Over three optimiser steps, since DDP reports a missed gradient only at the next one."""
    torch.manual_seed(0)
    single = Critic(spare="unused" in wrapper).double()
    critic = WRAPPERS[wrapper](copy.deepcopy(single))
    optimisers = [torch.optim.SGD(model.parameters(), 0.01) for model in (single, critic)]
    errors = []
    for _ in range(3):
        data = (*torch.randn(2, 8, 2, 5, dtype=torch.float64), torch.rand(8, dtype=torch.float64))
        step(single, *data).backward()
        step(critic, *(array.chunk(2)[rank] for array in data)).backward()
        pairs = zip(single.parameters(), critic.parameters(), strict=True)
        errors += [(gradient(one) - gradient(other)).abs().max() for one, other in pairs]
        assert "unused" not in wrapper or critic.module.spare.weight.grad is None
        for optimiser in optimisers:
            optimiser.step()
            optimiser.zero_grad()
    return torch.stack(errors).max().item()


def own_gradient_error(wrapper, rank):
    torch.manual_seed(0)
    single, x = Critic(spare=False).double(), torch.randn(2, 4, 2, 5, dtype=torch.float64)[rank]
    critic = WRAPPERS[wrapper](copy.deepcopy(single))
    ours, theirs = (
        purepen.value_and_grad(model, None, x, kind="r1")[1].values() for model in (critic, single)
    )
    return max((a - b).abs().max().item() for a, b in zip(ours, theirs, strict=True))


def refusal(critic, call=penalty):
    try:
        call(critic, *torch.randn(2, 4, 2, 5), torch.rand(4))
    except ValueError as refused:
        return str(refused)
    return "accepted"


def joined(rank, step, **options):
    """The weights after uneven numbers of batches."""
    torch.manual_seed(0)
    critic = Critic(spare=False).double()
    critic.register_buffer("constant", torch.ones(()))
    critic = DistributedDataParallel(critic, **options)
    optimiser = torch.optim.SGD(critic.parameters(), 0.1)
    with critic.join():
        for real, fake in torch.randn(2, 4, 2, 4, 2, 5, dtype=torch.float64)[rank, : 2 + 2 * rank]:
            optimiser.zero_grad()
            step(critic, real, fake).backward()
            optimiser.step()
    return nn.utils.parameters_to_vector(critic.parameters()).detach()


def join_error(rank):
    def ours(critic, real, fake):
        return purepen.critic_loss(critic, None, real, fake, kind=None)[0]

    def by_hand(critic, real, fake):
        on_real, on_fake = critic(torch.cat([real, fake])).chunk(2)
        return on_fake.mean() - on_real.mean()

    with warnings.catch_warnings(action="ignore"):  # a later torch has a second name for this option
        found, expected = (joined(rank, step, broadcast_buffers=False) for step in (ours, by_hand))
    return (found - expected).abs().max().item()


def buffer_error(rank):
    """Every rank begins a step with the state that rank 0's own samples gave, as by hand."""
    torch.manual_seed(0)
    single = nn.Sequential(nn.Conv1d(2, 1, 1), nn.InstanceNorm1d(1, track_running_stats=True)).double()
    critic, data = DistributedDataParallel(copy.deepcopy(single)), torch.randn(2, 2, 4, 2, 5).double()
    for rank_by_hand in 0, rank:
        purepen.critic_loss(critic, None, *data[rank], kind="r1")[0].backward()
        single(data[rank_by_hand, 0]), single(data[rank_by_hand, 1])
    return (critic.module[1].running_mean - single[1].running_mean).abs().item()


class Centred(torch.autograd.Function):
    """As `SyncBatchNorm` does, it takes a mean over all ranks both ways, and has one derivative."""

    @staticmethod
    def forward(ctx, x, is_synced):
        ctx.is_synced, ctx.y = is_synced, centred(x, is_synced).tanh()
        return ctx.y.clone()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, g):
        return centred(g * (1 - ctx.y**2), ctx.is_synced), None


def centred(x, is_synced):
    mean = x.mean(0)
    if is_synced:
        dist.all_reduce(mean := mean / 2)
    return x - mean


def difference_findings(rank):
    torch.manual_seed(rank)
    w, x = torch.randn(2, 4, 4, dtype=torch.float64)

    def gradient(op):
        options = {"kind": "r1", "second_derivative": "difference"}
        try:
            return purepen.value_and_grad(lambda w, x: op(x @ w).sin().sum(1), w, x, **options)[1]
        except purepen.UnsupportedCritic as error:
            return str(error)

    local, exact = gradient(lambda h: Centred.apply(h, False)), gradient(lambda h: centred(h, False).tanh())
    return {
        "communicating kernel": str(gradient(lambda h: Centred.apply(h, True))),
        "local kernel": float((local - exact).norm() / exact.norm()),
    }


def moved_inputs():
    """The devices on which the critic gets its data, if DDP takes `meta` for its accelerator."""
    critic = DistributedDataParallel(Critic(False))
    critic.device_type, critic.device_ids = "meta", [0]
    critic.module.forward = mock.Mock(side_effect=LookupError)
    with contextlib.suppress(LookupError):
        purepen.penalty(critic, None, torch.ones(4, 2, 5), kind="r1", kwargs={"y": torch.ones(4)})
    (x,), kwargs = critic.module.forward.call_args
    return [x.device.type, kwargs["y"].device.type]


def context_parallel_findings(mesh):
    def attention(x):
        return nn.functional.scaled_dot_product_attention(x, x, x)

    x = torch.randn(2, 2, 8, 4, requires_grad=True)
    by_parts = DTensor.from_local(x, mesh, [Shard(2)]).sin().to_local()  # a CPU has no such attention
    calls = {
        "penalty": lambda *_: purepen.penalty(attention, None, x, kind="r1"),
        "autograd.grad": lambda *_: purepen.autograd.grad(by_parts.sum(), x, create_graph=True),
    }
    sharding = context_parallel(mesh, buffers=[torch.ones(1, 8)], buffer_seq_dims=[1])
    with warnings.catch_warnings(action="ignore"), sharding:
        return {f"context parallel, {name}": refusal(None, call) for name, call in calls.items()}


def findings(rank):
    results = {
        f"{wrapper}, {name}": error(wrapper, STEPS[name], rank)
        for wrapper, name in itertools.product(WRAPPERS, STEPS)
    }
    results["ddp, closed over"] = error("ddp", closed_over, rank)
    with inductor.left_out():
        results |= {f"{wrapper}, compiled": error(wrapper, compiled, rank) for wrapper in WRAPPERS}
    results |= {f"{wrapper}, value_and_grad": own_gradient_error(wrapper, rank) for wrapper in WRAPPERS}
    mesh = init_device_mesh("cpu", (2,))
    results |= {
        "buffers": buffer_error(rank),
        "moved": moved_inputs(),
        "joined": join_error(rank),
        "broadcast_buffers=False": refusal(
            None, lambda *_: joined(rank, lambda *given: penalty(*given, None))
        ),
        "static_graph": refusal(DistributedDataParallel(Critic(False), static_graph=True)),
        "offload": refusal(sharded(Critic(False), offload_policy=CPUOffloadPolicy(pin_memory=False))),
        "tensor-parallel": refusal(parallelize_module(Critic(False), mesh, {"body.3": ColwiseParallel()})),
        "closed over": refusal(sharded(Critic(False)), closed_over),
    }
    return results | difference_findings(rank) | context_parallel_findings(mesh)


def run_rank(findings, rank, rendezvous):
    timeout = datetime.timedelta(seconds=60)
    dist.init_process_group("gloo", f"file://{rendezvous}", timeout, world_size=2, rank=rank)
    warnings.simplefilter("error")
    warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view")
    print(json.dumps(findings(rank)), flush=True)
    dist.destroy_process_group()
    os._exit(0)  # a device mesh keeps gloo's threads alive, and one can abort Python's own exit


if __name__ == "__main__":
    run_rank(findings, int(sys.argv[1]), sys.argv[2])
