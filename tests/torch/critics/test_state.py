"""State and randomness that one value and its gradient do not show."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import purepen
from tests.torch.critics import kernels, state
from tests.torch.critics.checks import PASSINGS, assert_same, check, unchanged
from tests.torch.critics.harness import Case, Net, around, result, textbook

ROUTES = pytest.mark.parametrize("route", [{}, {"method": "vmap"}, {"backend": "jax"}], ids=str)
REAL, FAKE, ALPHA = Case("data", nn.Identity).data()


@ROUTES
def test_dropout_has_a_mask_for_each_sample_and_repeats_by_key(route):
    def masks(key):
        return purepen.input_gradients(lambda _, x: F.dropout(x), None, torch.ones(8, 64), key=key, **route)

    before = torch.get_rng_state()
    first = masks(1)
    assert first.unique().tolist() == [0, 2]
    assert len(first.unique(dim=0)) == 8
    assert torch.equal(masks(1), first)
    assert not torch.equal(masks(2), first)
    assert torch.equal(torch.get_rng_state(), before)


@ROUTES
@pytest.mark.parametrize("passing", ["as critic_fn", "as params", "closed over"])
def test_a_lazy_module_is_initialised_and_gets_gradients(passing, route):
    layers = nn.LazyLinear(4, dtype=torch.float64), nn.Tanh(), nn.LazyLinear(1, dtype=torch.float64)
    critic = nn.Sequential(*layers)
    value = purepen.penalty(*PASSINGS[passing](critic), REAL, FAKE, alpha=ALPHA, **route)
    twin = copy.deepcopy(critic)
    assert_same(
        result(value, critic.parameters()), result(textbook(twin, REAL, FAKE, ALPHA), twin.parameters())
    )
    assert type(critic[0]) is nn.Linear
    assert critic.training


def test_initialising_a_lazy_batch_norm_takes_no_statistics():
    critic = nn.Sequential(nn.LazyBatchNorm1d(), nn.Tanh(), nn.LazyLinear(1))
    with pytest.warns(UserWarning, match="batch norm"):
        purepen.penalty(critic, None, REAL.float(), kind="r1")
    assert critic[0].running_mean.tolist() == [0] * 4
    assert critic[0].num_batches_tracked == 0


@pytest.mark.parametrize(
    ("outcome", "route"), [("yes", {}), ("yes", {"backend": "jax"}), ("raises", {"method": "vmap"})], ids=str
)
@pytest.mark.parametrize("case", state.REBINDING, ids=lambda case: case.name)
def test_a_critic_that_assigns_to_data(case, outcome, route):
    check(case, outcome, **route)


@ROUTES
def test_a_parameter_s_hook_fires_once_in_backward(route):
    critic, seen = Case("", lambda: around(torch.sin)).critic(), []
    critic.first.weight.register_hook(seen.append)
    value = purepen.penalty(critic, None, REAL, kind="r1", **route)
    assert not seen
    value.backward()
    assert_same(seen, [critic.first.weight.grad])


@ROUTES
def test_tied_frozen_and_unused_parameters(route):
    def build():
        critic = around(nn.Linear(4, 4))
        critic.op.weight = critic.first.weight
        critic.unused = nn.Linear(2, 2)
        return critic

    check(Case("tied", build), "yes", **route)
    critic = Case("frozen", build).critic()
    critic.last.requires_grad_(False)
    with unchanged(critic):
        _, grads = purepen.value_and_grad(critic, None, REAL, kind="r1", **route)
    assert list(grads) == [name for name, tensor in critic.named_parameters() if tensor.requires_grad]


@ROUTES
def test_a_buffer_registered_on_first_use_is_not_left_behind(route):
    def run(net, x):
        if not hasattr(net, "table"):
            net.register_buffer("table", torch.arange(4.0, dtype=x.dtype).cos())
        return net.body(x * net.table)

    check(Case("cache", lambda: Net(run, body=around(torch.sin))), "yes", **route)


def test_kernel_choices_last_for_the_call_only():
    def switches():
        cuda, cudnn = torch.backends.cuda, torch.backends.cudnn
        fused = cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), cuda.math_sdp_enabled()
        return fused, cudnn.enabled, torch.backends.mkldnn.enabled, torch.backends.mha.get_fastpath_enabled()

    before, case = switches(), kernels.attention("plain")
    critic, data = case.critic(), case.data()
    purepen.penalty(critic, None, *data[:2])
    assert switches() == before
    if data[0].is_cpu:  # on a GPU, torch may choose its math kernel, which has a second derivative
        with pytest.raises(RuntimeError, match="not implemented"):
            textbook(critic, *data).backward()


SIDE_EFFECTS = {
    "assigns a list": lambda net, x: setattr(net, "features", [x]),
    "adds a child": lambda net, x: setattr(net, "extra", nn.Tanh()),
    "adds a hook": lambda net, x: net.body.first.register_forward_hook(lambda _, __, out: 2 * out),
    "changes mode": lambda net, x: net.body.eval(),
    "writes to a plain tensor": lambda net, x: net.scale.mul_(2),
}


@pytest.mark.parametrize("passing", ["as critic_fn", "closed over"])
@pytest.mark.parametrize("name", SIDE_EFFECTS)
def test_a_side_effect_on_the_module_does_not_outlast_the_call(name, passing):
    def run(net, x):
        SIDE_EFFECTS[name](net, x)
        return net.body(x * net.scale)

    def build():
        return Net(run, body=around(torch.sin), features=[], scale=torch.ones(4))

    check(Case(name, build), "yes", passing)


@pytest.mark.parametrize("route", [{}, {"backend": "jax"}], ids=str)
def test_what_a_pure_call_s_critic_does_inside_a_list_remains(route):
    critic = Net(lambda net, x: net.sizes.append(len(x)) or x.sin().sum(1), sizes=[])
    purepen.penalty(critic, None, REAL, kind="r1", **route)
    assert critic.sizes == [len(REAL)]


def test_a_0_d_argument_that_the_critic_writes_to_is_left_alone():
    case = Case(
        "step",
        lambda: Net(lambda net, x, step: net.body(x * step.add_(1)), body=around(torch.sin)),
        args=(torch.ones(()),),
    )
    check(case, "yes")


def test_spectral_norm_under_vmap_with_one_value_a_sample():
    critic, x = nn.utils.parametrizations.spectral_norm(nn.Linear(4, 1)), torch.randn(3, 4)
    found = purepen.penalty(critic, None, x, kind="r1", method="vmap", reduction="none")
    torch.testing.assert_close(found, torch.ones(3))
