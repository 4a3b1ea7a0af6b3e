"""What `backward()` hands out: gradients in memory of their own, and None where autograd has none."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import purepen
from purepen._torch import arrays
from tests.core.routes import draw, input_gradient
from tests.torch.critics.checks import assert_same
from tests.torch.critics.harness import Net

ROUTES = [
    {},
    {"chunk_size": 4},
    {"method": "vmap"},
    {"compile": True},
    {"backend": "jax"},
    {"reduction": "none"},
]
pytestmark = pytest.mark.usefixtures("graphs")


def r1(critic, x):
    return input_gradient(critic, x)[1].square().sum(1).mean()


def summed_weights():
    def run(net, x):
        return checkpoint(lambda x: (x @ (net.a + net.b)).tanh(), x, use_reentrant=False).sum(1)

    return Net(run, a=nn.Parameter(draw(3, 3)), b=nn.Parameter(draw(3, 3)))


@pytest.mark.parametrize("options", ROUTES, ids=str)
def test_two_parameters_do_not_share_a_gradient(options):
    critic, x = summed_weights(), draw(6, 3)
    expected = torch.autograd.grad(2 * r1(critic, x), list(critic.parameters()))
    for _ in range(2):
        purepen.penalty(critic, None, x, kind="r1", **options).mean().backward()
    assert_same((critic.a.grad, critic.b.grad), expected)


def test_nor_do_two_entries_of_a_returned_tree():
    grads = purepen.value_and_grad(summed_weights(), None, draw(6, 3), kind="r1")[1]
    assert not grads["a"].zero_().equal(grads["b"])


@pytest.mark.parametrize("options", ROUTES, ids=str)
def test_a_gradient_that_was_handed_out_may_be_changed(options):
    critic, x = summed_weights(), draw(6, 3)
    value = purepen.penalty(critic, None, x, kind="r1", **options).mean()
    torch.autograd.grad(value, critic.a, retain_graph=True)[0].zero_()
    assert_same(torch.autograd.grad(value, critic.a), torch.autograd.grad(r1(critic, x), critic.a))


def two_heads(activation):
    def run(net, x):
        h = net.body(x)
        return net.head(h), net.classes(h)

    body = nn.Sequential(nn.Linear(3, 4), activation, nn.Linear(4, 4), nn.LayerNorm(4), nn.Linear(4, 4))
    classes = nn.Sequential(nn.Linear(4, 2), activation)
    return Net(run, body=body, head=nn.Linear(4, 1), classes=classes, spare=nn.Linear(1, 1)).double()


def missing(model):
    return [name for name, parameter in model.named_parameters() if parameter.grad is None]


@pytest.mark.parametrize("options", [*ROUTES, {"second_derivative": "difference"}], ids=str)
def test_none_is_where_autograd_leaves_it(options):
    critic, x = two_heads(nn.Tanh()), draw(6, 3)
    twin = copy.deepcopy(critic)
    r1(lambda x: twin(x)[0], x).backward()
    purepen.penalty(critic, None, x, kind="r1", score=lambda out: out[0], **options).mean().backward()
    assert missing(critic) == missing(twin)
    assert {"body.3.bias", "head.bias", "classes.0.weight", "spare.bias"} < set(missing(critic))


@pytest.mark.parametrize("options", ROUTES[:-1], ids=str)
def test_an_output_that_extra_ignores_gets_none(options):
    critic, chosen = two_heads(nn.ReLU()), {"score": lambda out: out[0], "extra": lambda r, f: r[0].mean()}
    purepen.critic_loss(critic, None, *draw(2, 6, 3), kind="r1", **chosen, **options)[0].backward()
    assert {name.partition(".")[0] for name in missing(critic)} == {"classes", "spare"}


@pytest.mark.parametrize("options", ROUTES, ids=str)
def test_a_bias_before_a_relu_gets_zeros_and_no_hook_gets_none(options):
    critic, seen = nn.Sequential(nn.Linear(3, 4), nn.ReLU(), nn.Linear(4, 1)).double(), []
    critic[2].bias.register_hook(seen.append)
    purepen.penalty(critic, None, draw(6, 3), kind="r1", **options).mean().backward()
    assert critic[0].bias.grad.tolist() == [0] * 4
    assert not any(gradient is None for gradient in seen)


def checkpointed(block, x):
    return checkpoint(block, x, use_reentrant=False)


FLAT = {
    "in place": lambda net, x: net.b(net.a(x).relu_()),
    "pooled": lambda net, x: net.b(F.avg_pool1d(net.a(x)[:, None], 1)[:, 0]),
    "max pooled": lambda net, x: net.b(F.max_pool1d(net.a(x)[:, None], 3, 1, 1)[:, 0]),
    "clamped": lambda net, x: net.b(net.a(x).clamp(-1, 1).maximum(net.a(-x))).amax(1),
    "unused": lambda net, x: (net.c(x).relu(), net.b(net.a(x)))[1],
    "off the input's path": lambda net, x: net.b(net.a(x)) + net.c(x.detach()).relu().sum(1, keepdim=True),
    "before every parameter": lambda net, x: net.b(net.a(x.relu())),
    "in a checkpoint": lambda net, x: net.b(checkpointed(torch.relu, net.a(x))),
    "in place, in nested checkpoints": lambda net, x: checkpointed(
        lambda x: net.b(checkpointed(lambda x: F.relu6(net.a(x[:, None]), inplace=True), x).abs()), x
    ),
    "an L1 norm, in nested checkpoints": lambda net, x: checkpointed(
        lambda x: checkpointed(lambda x: F.elu(net.a(x[:, None]), inplace=True), x).norm(1, -1), x
    ),
    "unused, in a checkpoint": lambda net, x: net.b(
        checkpointed(lambda x: (net.c(x).relu(), net.a(x))[1], x)
    ),
    "in the critic's own vmap": lambda net, x: net.b(torch.vmap(torch.relu)(net.a(x))),
}


@pytest.mark.parametrize("small", [0, arrays.SMALL])
@pytest.mark.parametrize("options", [*ROUTES[:-1], {"method": "vmap", "chunk_size": 4}], ids=str)
@pytest.mark.parametrize("run", FLAT.values(), ids=FLAT)
def test_zeros_go_behind_a_piecewise_linear_op_and_nowhere_else(run, options, small, monkeypatch):
    monkeypatch.setattr(arrays, "SMALL", small)
    critic, x = Net(run, a=nn.Linear(3, 4), b=nn.Linear(4, 1), c=nn.Linear(3, 4)).double(), draw(6, 3)
    twin = copy.deepcopy(critic)
    r1(twin, x).backward()
    purepen.penalty(critic, None, x, kind="r1", **options).backward()
    assert missing(critic) == missing(twin)
    assert_same(*([p.grad for p in net.parameters() if p.grad is not None] for net in (critic, twin)))


@pytest.mark.parametrize("small", [0, arrays.SMALL])
def test_zeros_reach_a_computed_tensor_that_the_network_closes_over(small, monkeypatch):
    monkeypatch.setattr(arrays, "SMALL", small)
    model, x = nn.ModuleList([nn.Linear(3, 4), nn.Linear(3, 4), nn.Linear(4, 1)]).double(), draw(6, 3)
    twin = copy.deepcopy(model)

    def conditioned(model):
        condition = model[1](x).tanh()
        return lambda x: model[2]((model[0](x) + condition).relu())

    r1(conditioned(twin), x).backward()
    purepen.gradient_loss(conditioned(model), None, x, loss=lambda _, g: g.square().sum())[0].backward()
    assert missing(model) == missing(twin) == ["2.bias"]


@pytest.mark.parametrize("options", ROUTES[:-1], ids=str)
@pytest.mark.parametrize(
    ("activation", "none"), [(nn.ReLU(), []), (nn.Identity(), ["real", "fake", "alpha"])]
)
def test_learned_inputs_of_a_penalty_that_is_zero(activation, none, options):
    critic = nn.Sequential(nn.Linear(3, 4), activation, nn.Linear(4, 1)).double()
    shapes = {"real": (6, 3), "fake": (6, 3), "alpha": (6,), "mask": (3,), "weight": ()}
    learned = nn.ParameterDict([(name, draw(shape) / 100) for name, shape in shapes.items()])
    purepen.penalty(critic, None, kind="wgan-lp", detach=False, **learned, **options).backward()
    assert missing(learned) == none
    assert not any(learned[name].grad.any() for name in shapes.keys() - none)


class Adapters(nn.Module):
    def __init__(self):
        super().__init__()
        self.student, self.critic = nn.Linear(3, 1).double(), nn.Linear(3, 1).double().requires_grad_(False)

    def forward(self, x):
        self.student.requires_grad_(False)
        for parameter in self.critic.parameters():
            parameter.requires_grad = True
        return (self.critic(x) + self.student(x)).tanh()


@pytest.mark.parametrize("closed_over", [False, True])
@pytest.mark.parametrize("options", [route for route in ROUTES if "compile" not in route], ids=str)
def test_a_parameter_that_the_critic_unfreezes(options, closed_over):
    model, x = Adapters(), draw(6, 3)
    r1(twin := copy.deepcopy(model), x).backward()
    value = purepen.penalty((lambda _, x: model(x)) if closed_over else model, None, x, kind="r1", **options)
    value.mean().backward()
    assert_same(*([p.grad for p in each.parameters()] for each in (model, twin)))
    assert [p.requires_grad for p in model.parameters()] == [p.requires_grad for p in twin.parameters()]


def test_its_flags_are_state_and_its_gradient_is_in_a_returned_tree():
    model, x = Adapters(), draw(6, 3)
    r1(twin := copy.deepcopy(model), x).backward()
    assert_same(
        purepen.value_and_grad(model, None, x, kind="r1")[1]["critic.weight"], twin.critic.weight.grad
    )
    with pytest.warns(UserWarning, match=r"runs uncompiled.*requires_grad"):
        purepen.penalty(model, None, x, kind="r1", compile=True)
    purepen.critic_loss(model, None, x, -x, kind="r1")[0].backward()
    assert [p.requires_grad for p in model.parameters()] == [False, False, True, True]
