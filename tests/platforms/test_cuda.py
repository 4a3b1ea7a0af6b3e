"""What only a GPU can show."""

import copy
import os
import subprocess
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import purepen
from purepen._torch.rules.attention.blocks import Blocks
from tests.docs.test_docs import blocks
from tests.platforms.spy import Spy
from tests.platforms.test_kernels import attending
from tests.torch.critics.harness import Net, result, textbook


@pytest.fixture(autouse=True)
def _needs_a_gpu(device):
    if device.type != "cuda":
        pytest.skip("needs --device cuda")


def convolutional(*between):
    first = nn.Conv2d(3, 8, 4, 2, 1), nn.GroupNorm(2, 8), nn.SiLU(), *between
    return nn.Sequential(*first, nn.Conv2d(8, 8, 3), nn.LeakyReLU(0.2), nn.Flatten(), nn.Linear(32, 1)).cuda()


def batch(*shape, dtype=torch.float32):
    real, fake = torch.randn(2, *shape, device="cuda", dtype=dtype)
    return real, fake, torch.rand(shape[0], device="cuda", dtype=dtype)


def distance(found, expected):
    found, expected = (torch.cat([part.flatten().double() for part in parts]) for parts in (found, expected))
    return float((found - expected).norm() / expected.norm())


@pytest.mark.parametrize("backend", ["torch", "jax"])
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("layer", [nn.GRU, nn.LSTM])
def test_a_step_with_a_cudnn_rnn_equals_one_without_cudnn(layer, training, backend):
    critic = Net(lambda net, x: net.layer(x)[0].sum((1, 2)), layer=layer(3, 4, 2, batch_first=True))
    critic.to("cuda", torch.float64).train(training)
    real, fake, alpha = batch(4, 5, 3, dtype=torch.float64)
    total, _ = purepen.critic_loss(critic, None, real, fake, alpha=alpha, backend=backend)
    found = result(total, critic.parameters())
    critic.zero_grad()
    with torch.backends.cudnn.flags(enabled=False):
        by_hand = critic(fake).mean() - critic(real).mean() + textbook(critic, real, fake, alpha)
    assert distance(found, result(by_hand, critic.parameters())) < 1e-12


@pytest.mark.parametrize("kernel", [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION], ids=str)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_a_step_with_fused_attention_under_autocast(dtype, kernel):
    critic, (real, fake, alpha) = Net(attending, layer=nn.Linear(16, 48)).cuda(), batch(4, 64, 16)
    with torch.autocast("cuda", dtype), sdpa_kernel(kernel), Spy() as spy:
        total, _ = purepen.critic_loss(critic, None, real, fake, alpha=alpha)
    assert len(spy.names("flash_attention", "efficient_attention")) == 2
    found = result(total, critic.parameters())
    critic.zero_grad()
    with sdpa_kernel(SDPBackend.MATH):
        by_hand = critic(fake).mean() - critic(real).mean() + textbook(critic, real, fake, alpha)
    expected = result(by_hand, critic.parameters())
    assert distance(found[1:], expected[1:]) < 4 * torch.finfo(dtype).eps


@pytest.mark.parametrize("replicas", [1, 2])
def test_data_parallel(replicas):
    critic, (real, fake, alpha) = convolutional().double(), batch(4, 3, 8, 8, dtype=torch.float64)
    wrapped = nn.DataParallel(copy.deepcopy(critic), [n % torch.cuda.device_count() for n in range(replicas)])
    found = result(purepen.penalty(wrapped, None, real, fake, alpha=alpha), wrapped.parameters())
    assert distance(found, result(textbook(critic, real, fake, alpha), critic.parameters())) < 1e-12


@pytest.mark.parametrize("wrap", [DistributedDataParallel, fully_shard], ids=["ddp", "fsdp"])
def test_one_rank_under_nccl(wrap, monkeypatch):
    """Two ranks would need two GPUs; `tests/torch/distributed` has them on the CPU."""
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    critic, (real, fake, alpha) = convolutional().double(), batch(4, 3, 8, 8, dtype=torch.float64)
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1, device_id=real.device)
    try:
        wrapped = wrap(copy.deepcopy(critic))
        found = result(purepen.penalty(wrapped, None, real, fake, alpha=alpha), wrapped.parameters())
        found = [getattr(part, "to_local", part.clone)() for part in found]
    finally:
        dist.destroy_process_group()
    assert distance(found, result(textbook(critic, real, fake, alpha), critic.parameters())) < 1e-12


def captured(step):
    """`step` as a CUDA graph, after the warm-up that capture needs, and what it returned."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(graph):
        return graph, step()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"kind": "r1+r2"},
        {"kind": "dragan"},
        {"kind": "approx-r1"},
        {"method": "vmap"},
        {"key": 5},
        {"compile": True},
        {"compile": "reduce-overhead"},
    ],
    ids=str,
)
def test_a_whole_step_in_a_cuda_graph(options):
    real, fake, _ = batch(4, 3, 8, 8, dtype=torch.float64)
    key, first = torch.tensor(0, device="cuda"), convolutional().double()

    def training(critic):
        optimiser = torch.optim.SGD(critic.parameters(), 0.01)

        def step():
            optimiser.zero_grad()
            purepen.critic_loss(critic, None, real, fake, **{"key": key, **options})[0].backward()
            optimiser.step()

        return step

    second = copy.deepcopy(first)
    (graph, _), eager = captured(training(first)), training(second)
    eager()
    for _ in range(3):
        key += 1
        real.normal_()
        graph.replay()
        eager()
    assert_close(first.state_dict(), second.state_dict(), rtol=1e-9, atol=1e-11)


@pytest.mark.filterwarnings("ignore:Synchronization debug mode is a prototype")
@pytest.mark.parametrize("method", ["batch", "vmap"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_the_triton_kernel_never_waits_and_can_be_captured(dtype, method):
    def padded(net, x):
        q, k, v = net.layer(x)[:, None].chunk(3, -1)
        return F.scaled_dot_product_attention(q, k, v, x[:, None, None, :, 0] < 1).tanh().sum((1, 2, 3))

    critic, (real, _, _) = Net(padded, layer=nn.Linear(16, 192)).cuda(), batch(4, 197, 16)

    @torch.autocast("cuda", dtype, cache_enabled=False)
    def gradients():
        return list(purepen.value_and_grad(critic, None, real, kind="r1", method=method)[1].values())

    with mock.patch.object(Blocks, "second", autospec=True, side_effect=Blocks.second) as by_blocks:
        gradients()  # with the check at first use
        by_blocks.reset_mock()
        graph, found = captured(gradients)
        real.normal_()
        graph.replay()
        torch.cuda.set_sync_debug_mode("error")
        try:
            expected = gradients()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert not by_blocks.called
    assert distance(found, expected) < torch.finfo(dtype).eps


def test_the_manuals_recipe_for_a_cuda_graph():
    critic, (real, fake, _) = convolutional(), batch(4, 3, 8, 8)
    optimiser = torch.optim.Adam(critic.parameters(), capturable=True)
    given = {"critic": critic, "real": real, "fake": fake, "optimiser": optimiser}
    exec(*blocks("performance.md", "python cuda"), given | {"torch": torch, "purepen": purepen})
    assert {state["step"].item() for state in optimiser.state.values()} == {4}


def test_a_captured_call_draws_afresh_at_each_replay():
    critic, (real, fake, _) = convolutional(nn.Dropout()), batch(4, 3, 8, 8)
    graph, (value, _) = captured(lambda: purepen.value_and_grad(critic, None, real, fake))
    assert len({(graph.replay(), value.item()) for _ in range(3)}) == 3


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
@pytest.mark.parametrize(
    "options", [{"chunk_size": 2}, {"key": torch.Generator()}], ids=["chunks", "generator"]
)
def test_what_a_cuda_graph_cannot_hold_is_refused(options):
    critic, (real, fake, _) = convolutional(), batch(4, 3, 8, 8)
    with pytest.raises(ValueError, match="CUDA graph is being captured"):
        captured(lambda: purepen.penalty(critic, None, real, fake, **options))


@pytest.mark.filterwarnings("ignore:Synchronization debug mode is a prototype")
@pytest.mark.parametrize("key", ["none", "int", "tensor", "generator"])
@pytest.mark.parametrize("kind", ["wgan-gp", "r1+r2", "dragan", "approx-r1", "max-gp"])
@pytest.mark.parametrize("half", [False, True])
def test_a_step_never_waits_for_the_device(half, kind, key):
    critic, (real, fake, _) = convolutional(), batch(4, 3, 8, 8)
    kind = purepen.Kind.named(kind, noise=0.1)
    keys = {"int": 3, "tensor": torch.tensor(3, device="cuda"), "generator": torch.Generator("cuda")}
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.autocast("cuda", enabled=half):
            total, _ = purepen.critic_loss(critic, None, real, fake, kind=kind, key=keys.get(key))
        total.backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert total.isfinite()


def test_sampling_that_cudnn_would_take():
    grid = torch.rand(4, 8, 8, 2, device="cuda", dtype=torch.float64) * 2 - 1
    critic, (real, _, _) = convolutional().double(), batch(4, 3, 8, 8, dtype=torch.float64)
    warped = Net(lambda net, x: net.critic(F.grid_sample(x, grid, align_corners=True)), critic=critic)
    assert purepen.crosscheck(warped, None, real, kind="r1").ok


ORACLE = """
import torch, purepen
purepen.penalty(torch.nn.Linear(3, 1).cuda(), None, torch.ones(2, 3).cuda(), kind="r1", backend="jax")
import jax
print(jax.devices()[0].memory_stats()["pool_bytes"] / torch.cuda.mem_get_info()[1])
"""


def run_oracle(**environment):
    inherited = {name: value for name, value in os.environ.items() if "PREALLOCATE" not in name}
    command = [sys.executable, "-c", ORACLE]
    return subprocess.run(command, env=inherited | environment, capture_output=True, text=True)


def test_the_oracle_leaves_the_memory_to_torch():
    done = run_oracle()
    assert done.returncode == 0, done.stderr
    assert float(done.stdout) < 0.05


def test_a_jax_on_the_cpu_is_refused_with_the_install_command():
    assert "purepen[cuda1" in run_oracle(JAX_PLATFORMS="cpu").stderr.splitlines()[-1]
