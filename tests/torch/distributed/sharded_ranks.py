"""One of two gloo processes under FSDP2, with critics that stay sharded. Prints its findings as JSON."""

import contextlib
import copy
import dataclasses
import functools
import sys
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.fsdp._fully_shard import _fsdp_param_group
from torch.distributed.tensor import Shard
from torch.utils.checkpoint import checkpoint

import purepen
from purepen._cli.measure import peak_bytes
from purepen._torch.compat import fsdp
from tests.torch.distributed.two_ranks import gradient, loss, penalty, run_rank, sharded, whole

WIDTH = 130


class Critic(nn.Module):
    """Large enough to stay sharded. Its sizes do not divide by the ranks."""

    def __init__(self, run=lambda net, h: net.blocks(h)):
        super().__init__()
        self.first, self.head, self.run = nn.Linear(5, WIDTH), nn.Linear(WIDTH, 1), run
        self.blocks = nn.Sequential(
            *(nn.Sequential(nn.Linear(WIDTH, 65), nn.Tanh(), nn.Linear(65, WIDTH)) for _ in range(3))
        )

    def forward(self, x):
        return self.head(self.run(self, self.first(x)).sin())


def by_block(critic, **options):
    return sharded(critic, *critic.blocks, **options)


def frozen(critic):
    critic.blocks[0].requires_grad_(False)
    critic.blocks[1][0].bias.requires_grad_(False)
    return critic


def hybrid(shape):
    def shard(critic):
        mesh = init_device_mesh("cpu", shape, mesh_dim_names=("replicate", "shard"))
        for part in (*critic.blocks, critic):
            fully_shard(part, mesh=mesh)
        return critic

    return shard


def summed(critic):
    for part in (*by_block(critic).blocks, critic):
        setter = getattr(part, "set_gradient_divide_factor", None) or part.set_reduce_scatter_divide_factor
        setter(1.0)
    return critic


def float32_out(critic):
    for block in critic.blocks:
        sharded(block, mp_policy=MixedPrecisionPolicy(torch.bfloat16, output_dtype=torch.float32))
    return sharded(critic)


def columns(parameter):
    return Shard(1) if parameter.ndim == 2 and parameter.shape[1] == WIDTH else None


def sync(critic, on):
    if hasattr(critic, "set_requires_gradient_sync"):
        critic.set_requires_gradient_sync(on)


def accumulating(first, last):
    def step(critic, real, fake, alpha):
        sync(critic, False)
        first(critic, real, fake, alpha).backward()
        if hasattr(critic, "reshard"):
            assert all(parameter.grad is None for parameter in critic.parameters()), "it was reduced"
        sync(critic, True)
        return last(critic, 2 * real, fake, alpha)

    return step


def skipping_the_all_reduce(first, last):
    def step(critic, real, fake, alpha):
        all_reduce = getattr(critic, "set_requires_all_reduce", lambda on: None)
        all_reduce(False)
        first(critic, real, fake, alpha).backward()
        all_reduce(True)
        return last(critic, 2 * real, fake, alpha)

    return step


def hooked(critic):
    for part in (*by_block(critic).blocks, critic):
        part.set_all_reduce_hook(lambda gradient: gradient.mul_(4))
    return critic


class Collective:
    """One of the user's own, which FSDP2 calls in place of torch's."""

    def __init__(self, call):
        self.call = call

    def allocate(self, size, *, dtype, device):
        return torch.empty(*size, dtype=dtype, device=device)

    def __call__(self, *args, **kwargs):
        self.call(*args, **kwargs)


def reducing_to_twice(output_tensor, input_tensor, group, op, async_op=False):
    dist.all_reduce(input_tensor, op, group)
    output_tensor.copy_(2 * input_tensor.chunk(2)[dist.get_rank()])


def all_reducing_to_twice(tensor, group, op, async_op=False):
    dist.all_reduce(tensor, op, group)
    tensor.mul_(2)


def copying_twice(gradients, **options):
    gradients[:] = [2 * gradient for gradient in gradients]
    return _fsdp_param_group._default_reduce_scatter_input_fn(gradients, **options)


def gathering_halves(output_tensor, input_tensor, group, async_op=False):
    dist.all_gather(list(output_tensor.chunk(2)), input_tensor / 2, group)


def customised(setter, custom, shard=by_block):
    def with_it(critic):
        for part in (*shard(critic).blocks, critic):
            getattr(part, setter)(custom)
        return critic

    return with_it


def custom_gather():
    """The pass must see the weights that the user's collective gives."""
    torch.manual_seed(0)
    single, x = Critic().double(), torch.randn(4, 5, dtype=torch.float64)
    critic = customised("set_custom_all_gather", Collective(gathering_halves))(copy.deepcopy(single))
    halves = {name: parameter / 2 for name, parameter in single.named_parameters()}
    ratio = purepen.penalty(critic, None, x, kind="r1") / purepen.penalty(single, halves, x, kind="r1")
    return abs(ratio.item() - 1)


def a_dict_of_params():
    """FSDP2's own hooks would put the module's weights back in place of the dict's."""
    torch.manual_seed(0)
    single, x = Critic().double(), torch.randn(4, 5, dtype=torch.float64)
    critic = by_block(copy.deepcopy(single))
    halves = {name: parameter / 2 for name, parameter in single.named_parameters()}
    *found, expected = (purepen.penalty(model, halves, x, kind="r1") for model in (critic, critic, single))
    return max(abs(value.item() / expected.item() - 1) for value in found)


@dataclasses.dataclass
class Boxed:
    h: torch.Tensor


class Unboxing(nn.Sequential):
    def forward(self, boxed):
        return super().forward(boxed.h)


def passing_a_dataclass():
    critic = Critic(lambda net, h: net.blocks[0](Boxed(h.float())).to(h.dtype))
    critic.blocks = nn.Sequential(Unboxing(*critic.blocks[0]))
    return critic


def moved_inputs():
    """The devices on which the critic gets its data, if FSDP2 takes `meta` for its accelerator."""
    critic = by_block(Critic())
    critic.forward = mock.Mock(side_effect=LookupError)
    critic._get_fsdp_state()._device = torch.device("meta")
    with contextlib.suppress(LookupError):
        purepen.penalty(critic, None, torch.ones(2, 5), kind="r1", kwargs={"y": torch.ones(2)})
    (x,), kwargs = critic.forward.call_args
    return [x.device.type, kwargs["y"].device.type]


def ordinary(critic, real, fake, alpha):
    return loss(critic, real, fake)


def both(*given):
    return ordinary(*given) + penalty(*given)


def critic_loss(critic, real, fake, alpha, **options):
    return purepen.critic_loss(critic, None, real, fake, kind="r1+r2", loss="logistic", **options)[0]


def case(step=critic_loss, make=Critic, shard=by_block, factor=1):
    return step, make, shard, factor


CASES = {
    "penalty": case(penalty),
    "with an ordinary loss": case(both),
    "critic_loss": case(),
    "chunks": case(functools.partial(critic_loss, chunk_size=3)),
    "each sample": case(lambda *given: penalty(*given, reduction="none").mean()),
    "its own parameters in a dict": case(
        lambda net, real, *_: purepen.penalty(net, dict(net.named_parameters()), real, kind="r1")
    ),
    "frozen parts": case(make=lambda: frozen(Critic())),
    "a unit used twice": case(make=lambda: Critic(lambda net, h: net.blocks[0](net.blocks(h)))),
    "in a checkpoint": case(
        make=lambda: Critic(lambda net, h: checkpoint(net.blocks, h, use_reentrant=False))
    ),
    "a weight used outside its unit": case(
        make=lambda: Critic(lambda net, h: net.blocks(h) * net.blocks[1][2].bias)
    ),
    "a group of modules": case(shard=lambda net: sharded(net, list(net.blocks[:2]), net.blocks[2])),
    "nested units": case(shard=lambda net: sharded(net, net.blocks[0][0], *net.blocks, net.blocks)),
    "sharded by columns": case(shard=functools.partial(by_block, shard_placement_fn=columns)),
    "hybrid, sharded": case(shard=hybrid((1, 2))),
    "hybrid, replicated": case(shard=hybrid((2, 1))),
    "a divide factor": case(shard=summed, factor=2),
    "an all-reduce hook": case(shard=hooked, factor=4),
    "no all-reduce, then purepen": case(skipping_the_all_reduce(ordinary, penalty), shard=hybrid((2, 1))),
    "purepen with no all-reduce": case(skipping_the_all_reduce(penalty, ordinary), shard=hybrid((2, 1))),
    "no sync, then purepen": case(accumulating(penalty, critic_loss)),
    "no sync, then an ordinary loss": case(accumulating(penalty, ordinary)),
    "an ordinary loss with no sync, then purepen": case(accumulating(ordinary, penalty)),
    "both with no sync, then both": case(accumulating(both, both)),
}
CUSTOM = {
    "set_custom_reduce_scatter": [Collective(reducing_to_twice)],
    "set_custom_all_reduce": [Collective(all_reducing_to_twice), hybrid((2, 1))],
    "set_reduce_scatter_input_fn": [copying_twice],
}
CASES |= {
    setter: case(shard=customised(setter, *given), factor=2)
    for setter, given in CUSTOM.items()
    if hasattr(FSDPModule, setter)
}
ALONE = {"uneven chunks": lambda: uneven_chunks(dist.get_rank()), "a dict of params": a_dict_of_params}
ALONE |= {"set_custom_all_gather": custom_gather} if hasattr(FSDPModule, "set_custom_all_gather") else {}
BFLOAT16 = functools.partial(by_block, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
# In float32 FSDP2 itself would ask for an average, for which torch 2.8's gloo gives the sum.
WIDELY_REDUCED = functools.partial(by_block, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float64))
DIFFERENCE = functools.partial(penalty, second_derivative="difference")
NEARLY = {
    "bfloat16": case(penalty, shard=BFLOAT16),
    "bfloat16, in a dataclass": case(penalty, passing_a_dataclass, BFLOAT16),
    "bfloat16, float32 out": case(penalty, shard=float32_out),
    "bfloat16, vmap": case(functools.partial(penalty, method="vmap"), shard=BFLOAT16),
    "bfloat16, no sync": case(accumulating(both, critic_loss), shard=WIDELY_REDUCED),
    "bfloat16, difference": case(DIFFERENCE, shard=BFLOAT16),
    "float16": case(shard=functools.partial(by_block, mp_policy=MixedPrecisionPolicy(torch.float16))),
    "difference": case(DIFFERENCE),
}


def error(rank, step, make, shard, factor, dtype):
    """Relative, over two steps."""
    torch.manual_seed(0)
    single = make().to(dtype)
    critic, errors = shard(copy.deepcopy(single)), []
    for _ in range(2):
        data = (*torch.randn(2, 8, 5, dtype=dtype), torch.rand(8, dtype=dtype))
        step(single, *data).backward()
        step(critic, *(array.chunk(2)[rank] for array in data)).backward()
        expected, found = (
            torch.cat([gradient(p).flatten() for p in model.parameters() if p.requires_grad])
            for model in (single, critic)
        )
        errors.append(float((found / factor - expected).norm() / expected.norm()))
        for model, rate in ((single, 0.01), (critic, 0.01 / factor)):
            torch.optim.SGD(model.parameters(), rate).step()
            model.zero_grad()
    return max(errors)


def uneven_chunks(rank):
    """The ranks have different numbers of chunks, so they must not communicate in each."""
    torch.manual_seed(0)
    single, x = Critic().double(), torch.randn(7, 5, dtype=torch.float64)
    critic, own = by_block(copy.deepcopy(single)), x.split(5)[rank]
    purepen.penalty(single, None, x, kind="r1").backward()
    purepen.penalty(critic, None, own, kind="r1", chunk_size=2, weight=2 * len(own) / 7).backward()
    return float((whole(critic.first.weight.grad) - single.first.weight.grad).abs().max())


def unequal_factors(rank):
    try:
        ((1 + rank) * purepen.penalty(by_block(Critic()), None, torch.ones(2, 5), kind="r1")).backward()
    except ValueError as refused:
        return str(refused)
    return "accepted"


def late_hook():
    value = purepen.penalty(critic := by_block(Critic()), None, torch.ones(2, 5), kind="r1")
    critic.set_all_reduce_hook(lambda gradient: None)
    try:
        value.backward()
    except ValueError as refused:
        return str(refused)
    return "accepted"


def memory():
    """A rank's peak and its largest gathering, as shares of the whole critic."""
    units = [nn.Sequential(nn.Linear(256, 256), nn.Tanh()) for _ in range(20)]
    critic, x = sharded(nn.Sequential(*units), *units), torch.randn(2, 256)
    size = sum(4 * parameter.numel() for parameter in critic.parameters())
    peak = peak_bytes(lambda: purepen.penalty(critic, None, x, kind="r1").backward(), "cpu")
    with mock.patch.object(fsdp, "all_gather", wraps=fsdp.all_gather) as gather:
        purepen.penalty(critic, None, x, kind="r1")
    return peak / size, max(call.args[0].nbytes for call in gather.call_args_list) / size


def findings(rank):
    found = {name: error(rank, *parts, torch.float64) for name, parts in CASES.items()}
    found |= {name: error(rank, *parts, torch.float32) for name, parts in NEARLY.items()}
    return found | {
        **{name: find() for name, find in ALONE.items()},
        "moved": moved_inputs(),
        "factors": unequal_factors(rank),
        "late hook": late_hook(),
        "memory": memory(),
    }


if __name__ == "__main__":
    run_rank(findings, int(sys.argv[1]), sys.argv[2])
