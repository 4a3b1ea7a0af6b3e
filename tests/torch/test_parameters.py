"""The critic runs with its own parameters, and each of them gets its gradient however it is reached."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import purepen
from purepen._torch.compat import private
from tests.torch.critics.checks import assert_same
from tests.torch.critics.harness import Net
from tests.torch.routes import ROUTES, by_hand, data, every_route


def body():
    return nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 1)).double()


class Tagged(nn.Parameter):
    pass


@pytest.mark.parametrize("name", ROUTES)
def test_a_parameter_keeps_its_attributes_and_is_itself_unless_params_names_another(name):
    critic, x, seen, route = body(), data(), [], ROUTES[name]
    critic[0].weight = weight = Tagged(critic[0].weight.detach())
    weight.gain, own = 0.1, vars(critic[0])

    def look(module, args):
        seen.append(
            module.weight is weight and vars(module) is own and own["_parameters"]["weight"] is weight
        )
        return args[0] * module.weight.gain

    critic[0].register_forward_pre_hook(look)
    assert_same(route(critic, x), by_hand(critic, x))
    assert all(seen) != (name in ("a dict", "torch.func"))
    assert critic[0].weight is weight


def test_a_function_s_params_keep_their_class_and_attributes():
    weight = Tagged(torch.tensor([3.0, 4.0]))
    weight.gain = 2.0

    def critic(w, x):
        return x @ w * (w.gain if isinstance(w, Tagged) else 0)

    assert purepen.penalty(critic, weight, torch.ones(3, 2), kind="r1") == 100


@every_route
def test_a_weight_reached_through_a_second_reference(route):
    critic, x = Net(lambda net, x: (x @ net.aliases[0].T).sin().sum(1), body=body()), data()
    critic.aliases = [critic.body[0].weight]
    assert_same(route(critic, x), by_hand(critic, x))


def test_a_dict_of_the_module_s_own_parameters_meets_no_mode():
    critic, modes, x = body(), [], data()
    expected = by_hand(critic, x)
    critic.register_forward_hook(lambda *_: modes.append(private.function_modes()))
    found = purepen.value_and_grad(critic, dict(critic.named_parameters()), x, kind="r1")[1]
    assert_same(tuple(found.values()), expected)
    assert modes == [private.function_modes()]


@pytest.mark.parametrize("at_first", [True, False], ids=["from the first call", "at a later call"])
@pytest.mark.parametrize("use", ["trained", "detached", "frozen", "under no_grad"])
def test_a_dict_of_params_replaces_a_second_reference(use, at_first):
    def run(net, x):
        weight = net.aliases[0] if net.uses_alias else net.body[0].weight
        return (x @ (weight.detach() if use == "detached" else weight).T).sin().sum(1)

    critic, x = Net(run, body=body(), uses_alias=at_first), data()
    critic.aliases = [critic.body[0].weight.requires_grad_(use != "frozen")]
    twin = copy.deepcopy(critic)
    params = {"body.0.weight": twin.aliases[0].data.mul_(2)}
    purepen.penalty(critic, {"body.0.weight": critic.aliases[0]}, x, kind="r1")
    for _ in range(3):
        with torch.set_grad_enabled(use != "under no_grad"):
            found = purepen.penalty(critic, params, x, kind="r1")
        assert_same(found.detach(), purepen.penalty(twin, None, x, kind="r1").detach())
        critic.uses_alias = True


@pytest.mark.parametrize("function", [purepen.value_and_grad, purepen.per_sample_grads])
def test_a_weight_computed_before_the_call_passes_its_gradient_on(function):
    critic, x = Net(lambda net, x: (x @ net.scaled.T).sin().sum(1), body=body()), data()
    critic.scaled = 2 * critic.body[0].weight
    found = function(critic, None, x, kind="r1")
    found = found[1]["body.0.weight"] if isinstance(found, tuple) else found["body.0.weight"].mean(0)
    assert_same(found, by_hand(critic, x)[0])


@pytest.mark.parametrize("function", [purepen.value_and_grad, purepen.per_sample_grads])
def test_asking_for_the_gradients_of_a_closed_over_module_raises(function):
    critic = body()
    with pytest.raises(ValueError, match=r"params must hold.*closes over"):
        function(lambda _, x: critic(x), None, data(), kind="r1")


@pytest.mark.parametrize("bag", [False, True])
@pytest.mark.parametrize("options", [{}, {"method": "vmap"}, {"chunk_size": 4}, {"backend": "jax"}], ids=str)
@pytest.mark.parametrize("use", [torch.mul, lambda x, bias: (x + bias).relu()], ids=["projection", "bias"])
def test_a_sparse_embedding_gets_a_sparse_gradient(use, options, bag):
    def run(net, x, labels):
        return use(x.sin(), net.table(labels[:, None] if bag else labels)).sum(1)

    critic = Net(run, table=(nn.EmbeddingBag if bag else nn.Embedding)(9, 4, sparse=True)).double()
    dense, x, labels = copy.deepcopy(critic), data(), torch.arange(6) % 4
    dense.table.sparse = False
    (3 * purepen.penalty(critic, None, x, kind="r1", args=(labels,), **options)).backward()
    (3 * purepen.penalty(dense, None, x, kind="r1", args=(labels,))).backward()
    assert critic.table.weight.grad.is_sparse
    assert_same(critic.table.weight.grad.to_dense(), dense.table.weight.grad)
    torch.optim.SparseAdam(critic.parameters()).step()


def test_a_backward_that_is_told_to_skip_weight_gradients_is_named():
    skipping = []

    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, w):
            ctx.save_for_backward(x, w)
            return x @ w

        @staticmethod
        def backward(ctx, g):
            x, w = ctx.saved_tensors
            return Product.apply(g, w.T), None if skipping else x.T @ g

    critic, x = Net(lambda net, x: Product.apply(x, net.w).relu().sum(1), w=nn.Parameter(data().T)), data()
    assert_same(purepen.value_and_grad(critic, None, x, kind="r1")[1]["w"], by_hand(critic, x)[0])
    skipping.append(True)
    with pytest.raises(ValueError, match=r"Product.*no_weight_gradients"):
        purepen.penalty(critic, None, x, kind="r1")


def test_a_straight_through_codebook_is_not_taken_for_that():
    class Nearest(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x, codes: codes[torch.cdist(x, codes).argmin(1)])
        backward = staticmethod(lambda ctx, g: (g, None))

    critic = Net(
        lambda net, x: net.body(Nearest.apply(x, net.codes)), body=body(), codes=nn.Parameter(data())
    )
    x = data()
    assert_same(tuple(purepen.value_and_grad(critic, None, x, kind="r1")[1].values()), by_hand(critic, x))


def test_a_layer_that_builds_itself_as_keras_does():
    class Dense(nn.Module):
        def __init__(self):
            super().__init__()
            self.built = False

        def forward(self, x):
            if not self.built:
                self.kernel, self.built = nn.Parameter(torch.randn(x.shape[1], dtype=x.dtype)), True
            return (x @ self.kernel).sin()

    critic, x = Dense(), data()
    purepen.penalty(critic, None, x, kind="r1").backward()
    assert_same((critic.kernel.grad,), by_hand(critic, x))


def test_a_loss_may_call_the_critic_or_purepen_and_keep_its_own_state():
    critic, real, fake = body(), data(), data()
    nn.utils.parametrizations.spectral_norm(critic[0])
    counter = Net(lambda net, step: net.count.add_(step), count=nn.Buffer(torch.zeros(())))

    def loss(on_real, on_fake):
        counter(1)
        return (critic(real.flip(1)) - on_real).square().mean() + purepen.penalty(
            critic, None, fake, kind="r1"
        )

    purepen.critic_loss(critic, None, real, fake, loss=loss, kind=None)
    assert counter.count == 1
    critic.eval()
    totals = purepen.critic_loss(critic, None, real, fake, loss=loss, kind=None)[0], loss(critic(real), None)
    assert_same(*([total, *torch.autograd.grad(total, list(critic.parameters()))] for total in totals))


def test_an_inner_gradient_is_refused_by_the_oracle_by_name():
    def force(net, x):
        return torch.autograd.grad(F.softplus(net(x)).sum(), x, create_graph=True)[0].sin().sum(1)

    with pytest.raises(ValueError, match=r"autograd\.grad"):
        purepen.crosscheck(force, body(), data(), kind="r1")
