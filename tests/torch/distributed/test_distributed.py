"""Two real processes against one on the pooled batch."""

import json
import os
import subprocess
import sys
import types

import pytest
import torch
from torch import nn

import purepen
from tests.torch.distributed import sharded_ranks, two_ranks


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return findings_of(two_ranks, tmp_path_factory)


@pytest.fixture(scope="module")
def sharded(tmp_path_factory):
    return findings_of(sharded_ranks, tmp_path_factory)


def findings_of(script, tmp_path_factory):
    rendezvous = tmp_path_factory.mktemp("gloo") / "rendezvous"
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = {
        **os.environ,
        "GLOO_SOCKET_IFNAME": loopback,
        "OMP_NUM_THREADS": "1",
        "JAX_PLATFORMS": "cpu",
    }
    module = [sys.executable, "-X", "faulthandler", "-m", script.__name__]
    commands = [[*module, str(rank), str(rendezvous)] for rank in range(2)]
    processes = [subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) for command in commands]
    try:
        return [json.loads(process.communicate(timeout=600)[0].splitlines()[-1]) for process in processes]
    finally:
        for process in processes:
            process.kill()
            process.communicate()


@pytest.mark.parametrize("step", [*two_ranks.STEPS, "value_and_grad", "compiled"])
@pytest.mark.parametrize("wrapper", two_ranks.WRAPPERS)
def test_gradients_equal_one_process(ranks, wrapper, step):
    assert all(results[f"{wrapper}, {step}"] < 1e-12 for results in ranks)


def test_the_first_ranks_new_state_is_broadcast(ranks):
    assert all(results["buffers"] < 1e-12 for results in ranks)


def test_uneven_ranks_can_join(ranks):
    assert all(results["joined"] < 1e-12 for results in ranks)


def test_the_difference_of_a_kernel_that_communicates_is_refused(ranks):
    assert all("communicates with other ranks" in results["communicating kernel"] for results in ranks)


def test_the_difference_of_a_local_kernel_is_taken_beside_other_ranks(ranks):
    assert all(results["local kernel"] < 1e-7 for results in ranks)


def test_a_closed_over_ddp_module_is_kept_in_step(ranks):
    assert all(results["ddp, closed over"] < 1e-12 for results in ranks)


@pytest.mark.parametrize(
    "reason", ["static_graph", "offload", "tensor-parallel", "closed over", "broadcast_buffers=False"]
)
def test_what_cannot_be_kept_right_raises(ranks, reason):
    assert all(reason in results[reason] for results in ranks)


@pytest.mark.parametrize("case", [*sharded_ranks.CASES, *sharded_ranks.ALONE])
def test_a_critic_that_stays_sharded_equals_one_process(sharded, case):
    assert all(results[case] < 1e-12 for results in sharded)


@pytest.mark.parametrize("case", sharded_ranks.NEARLY)
def test_half_precision_and_differences_stay_near_one_process(sharded, case):
    assert all(0 < results[case] < (0.03 if "float16" in case else 1e-3) for results in sharded)


def test_ranks_that_scale_an_averaged_gradient_differently_are_refused(sharded):
    assert all("weight=" in results["factors"] for results in sharded)


def test_a_hook_that_comes_too_late_for_an_averaged_gradient_is_refused(sharded):
    assert all("all-reduce hook" in results["late hook"] for results in sharded)


def test_the_wrappers_move_the_inputs_to_their_device(ranks, sharded):
    assert all(results["moved"] == ["meta", "meta"] for results in (*ranks, *sharded))


@pytest.mark.parametrize("function", ["penalty", "autograd.grad"])
def test_context_parallel_attention_is_refused(ranks, function):
    assert all("context_parallel" in results[f"context parallel, {function}"] for results in ranks)


def test_one_unit_is_gathered_at_a_time(sharded):
    assert all(
        peak <= 1 and gathered == 1 / 20 for peak, gathered in (results["memory"] for results in sharded)
    )


def test_deepspeed_is_refused_with_the_remedy(monkeypatch):
    class DeepSpeedEngine(nn.Sequential):
        pass

    monkeypatch.setitem(sys.modules, "deepspeed", types.SimpleNamespace(DeepSpeedEngine=DeepSpeedEngine))
    engine, x = DeepSpeedEngine(nn.Linear(2, 1)), torch.ones(3, 2)
    for critic_fn in (engine, lambda _, x: engine(x)):
        with pytest.raises(ValueError, match=r"Pass engine\.module"):
            purepen.penalty(critic_fn, None, x, x)
    engine[0].weight.ds_id = 0
    with pytest.raises(ValueError, match="ZeRO stage 3"):
        purepen.penalty(engine[0], None, x, x)
