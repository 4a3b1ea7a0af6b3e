"""`purepen.autograd.grad` is `torch.autograd.grad`, with second derivatives where torch has none."""

import copy
import inspect

import pytest
import torch
from torch import nn
from torch.autograd.graph import get_gradient_edge
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import purepen
from purepen._torch import arrays
from purepen.autograd import grad
from tests.memory import peak_of
from tests.torch.by_hand import data
from tests.torch.critics.cases import cases_where
from tests.torch.critics.checks import assert_same, left_out, trained_by_hand
from tests.torch.critics.harness import Net, copies, mix, quietly, reference, result, total

pytestmark = pytest.mark.usefixtures("exact_kernels")


@pytest.fixture(params=["small", "large"])
def either_size(request, monkeypatch):
    if request.param == "large":
        monkeypatch.setattr(arrays, "SMALL", 0)


def rectified():
    layers = nn.Conv2d(2, 3, 3), nn.ReLU(), nn.AvgPool2d(2), nn.Conv2d(3, 4, 2), nn.LeakyReLU(0.2)
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(4, 1)).double()


def attending(net, x):
    q, k, v = net.qkv(F.layer_norm(x, x.shape[-1:])).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
    return x + F.silu(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))


def both(step, net):
    """What `step(grad, net)` returns and leaves in `.grad`, with our function and with torch's."""
    found = []
    for function in (grad, torch.autograd.grad):
        twin = copy.deepcopy(net)
        torch.manual_seed(1)
        with sdpa_kernel(SDPBackend.MATH) if function is not grad else quietly():
            found.append([step(function, twin), [parameter.grad for parameter in twin.parameters()]])
    return found


def test_the_positional_arguments_are_torchs():
    ours, theirs = (inspect.signature(function).parameters for function in (grad, torch.autograd.grad))
    assert [(name, p.default) for name, p in ours.items() if p.kind is not p.VAR_KEYWORD] == [
        (name, p.default) for name, p in theirs.items() if p.kind is not p.KEYWORD_ONLY
    ]


REFUSED_BY_TORCH = ("Activation checkpointing, reentr", "A torch.compiled")
"""What a forward pass that has already run cannot be rid of."""


@pytest.mark.parametrize(("case", "outcome"), [c for c in cases_where("batch") if "Script" not in c.id])
def test_each_critic_of_the_manual(case, outcome, request):
    critic = case.critic()

    def step():
        x = mix(*case.data()).requires_grad_()
        (gradient,) = grad(total(critic(x.clone(), *copies(case.args)), case.score), x, create_graph=True)
        return result((gradient.flatten(1).norm(dim=1) - 1).square().mean(), critic.parameters())

    if outcome == "raises":
        with pytest.raises(purepen.UnsupportedCritic, match=case.culprit):
            step()
        return
    try:
        with quietly():
            found = step()
    except RuntimeError:
        if not request.node.callspec.id.startswith(REFUSED_BY_TORCH):
            raise
    else:
        assert_same(found, reference(case, "batch"))
        assert left_out(critic) == left_out(trained_by_hand(case))


def test_the_arguments_mean_what_they_mean_to_torch():
    net, x, unused = rectified(), data(3, 2, 6, 6).requires_grad_(), data(2).requires_grad_()
    weights = data(3, 1)
    for arguments, options in [
        (lambda y: (y, x, weights), {}),
        (lambda y: (iter([y.sum(), y]), (t for t in (x, unused)), [None, weights]), {"allow_unused": True}),
        (lambda y: (y.sum(), [x, unused]), {"materialize_grads": True}),
        (lambda y: ([get_gradient_edge(y)], [get_gradient_edge(x)], [weights]), {}),
        (lambda y: (y, x, torch.stack([weights, weights.cos()])), {"is_grads_batched": True}),
    ]:
        for create_graph in (False, True):
            ours, theirs = (
                function(*arguments(net(x)), create_graph=create_graph, **options)
                for function in (grad, torch.autograd.grad)
            )
            assert_same(ours, theirs)
            assert type(ours) is tuple
            assert ours[0].requires_grad == theirs[0].requires_grad == create_graph


@pytest.mark.parametrize(
    "arguments",
    [
        lambda y, x: (y, x),
        lambda y, x: (y.sum(), x.detach()),
        lambda y, x: (y.sum().detach(), x),
        lambda y, x: (y.sum(), [x, data(2).requires_grad_()]),
        lambda y, x: (y, x, y[:1]),
        lambda y, x: (y.sum(), [3]),
    ],
)
def test_a_bad_argument_gets_torchs_error(arguments):
    net, x, errors = rectified(), data(3, 2, 6, 6).requires_grad_(), []
    for function in (grad, torch.autograd.grad):
        with pytest.raises((RuntimeError, TypeError)) as error:
            function(*arguments(net(x), x), create_graph=True)
        errors.append(str(error.value))
    assert errors[0] == errors[1]


@pytest.mark.usefixtures("either_size")
def test_zeros_and_none_are_torchs():
    def step(grad, nets):
        x = [data(3, 2, 6, 6).requires_grad_() for _ in nets]
        first, _ = grad([net(own).sum() for net, own in zip(nets, x, strict=True)], x, create_graph=True)
        first.square().sum().backward()
        return [own.grad for own in x]

    ours, theirs = both(step, nn.ModuleList([rectified(), rectified()]))
    assert_same(ours, theirs)
    assert [g is None for g in ours[1][:6]] == [False] * 5 + [True]


def test_zeros_hold_no_second_copy_of_the_weights():
    layers = [layer for _ in range(6) for layer in (nn.Linear(512, 512), nn.ReLU())]
    net, x = nn.Sequential(*layers, nn.Linear(512, 1)), torch.randn(128, 512, requires_grad=True)

    def loss(output, gradient):
        return output.square().mean() + gradient.square().sum()

    def own_loop(grad):
        output = net(x)
        return loss(output, grad(output.sum(), x, create_graph=True)[0])

    by_hand = peak_of(lambda: own_loop(torch.autograd.grad), net)
    assert peak_of(lambda: own_loop(grad), net) < 1.1 * by_hand
    assert peak_of(lambda: purepen.gradient_loss(net, None, x, loss=loss)[0], net) < 1.1 * by_hand


@pytest.mark.usefixtures("either_size")
def test_a_gradient_that_is_only_zeros_can_be_written_to():
    net, x = rectified(), data(3, 2, 6, 6).requires_grad_()
    positions = data(2, 6, 6).requires_grad_()
    (gradient,) = grad(net(x + positions).sum(), x, create_graph=True)
    found = torch.autograd.grad(gradient.square().sum(), [x, positions, net[0].bias])
    assert all(zeros.add_(1).eq(1).all() for zeros in found)


@pytest.mark.usefixtures("either_size")
def test_zeros_are_torchs_after_a_jvp_by_two_backward_passes():
    def step(grad, net):
        scores = net(x := data(3, 2, 6, 6).requires_grad_())
        (vjp,) = grad(scores, x, v := torch.zeros_like(scores, requires_grad=True), create_graph=True)
        grad(vjp, v, torch.ones_like(x), create_graph=True)[0].square().sum().backward()
        return x.grad

    assert_same(*both(step, rectified()))


@pytest.mark.usefixtures("either_size")
@pytest.mark.parametrize(
    "columns", [lambda x: x.split(1, 1), lambda x: (x[:, :1], x[:, 1:])], ids=["split", "sliced"]
)
def test_a_second_derivative_by_columns_of_the_input(columns):
    def step(grad, net):
        x, t = columns(data(5, 2).requires_grad_())
        u = net(torch.cat([x, t], 1)).sum()
        alone, together = (grad(u, ends, create_graph=True)[0].sum() for ends in ([x], [x, t]))
        return [grad(u_x, end, create_graph=True) for u_x in (alone, together) for end in (x, t)]

    assert_same(*both(step, nn.Sequential(nn.Linear(2, 4), nn.ReLU(), nn.Linear(4, 1)).double()))


@pytest.mark.usefixtures("either_size")
def test_the_laplacian_of_a_piecewise_linear_net_is_a_zero_that_can_be_trained_on():
    def step(grad, net):
        x = data(3, 2, 6, 6).requires_grad_()
        (slope,) = grad(net(x).sum(), x, create_graph=True)
        (curvature,) = grad(slope.sum(), x, create_graph=True)
        return curvature, grad((curvature - 1).square().sum(), list(net.parameters()), materialize_grads=True)

    assert_same(*both(step, rectified()))


@pytest.mark.usefixtures("either_size")
@pytest.mark.parametrize("by", ["data", "weights"])
def test_unrolled_descent(by):
    net = nn.Sequential(
        nn.Conv2d(2, 2, 1), nn.GroupNorm(1, 2), nn.GELU(), nn.MaxPool2d(1), rectified()
    ).double()

    def step(grad, net):
        x, weights = data(3, 2, 6, 6).requires_grad_(), dict(net.named_parameters())
        for _ in range(3):
            energy = torch.func.functional_call(net, weights, x).sin().sum()
            if by == "data":
                x = x - 0.3 * grad(energy, x, create_graph=True)[0]
            else:
                steps = grad(energy, list(weights.values()), create_graph=True)
                weights = {name: w - 0.1 * g for (name, w), g in zip(weights.items(), steps, strict=True)}
        (loss := torch.func.functional_call(net, weights, x).square().sum()).backward()
        return loss

    assert_same(*both(step, net))


@pytest.mark.parametrize("checkpoints", [0, 1, 2])
def test_through_attention_and_torchs_checkpoint(checkpoints):
    def run(net, x, depth=checkpoints):
        return checkpoint(run, net, x, depth - 1, use_reentrant=False) if depth else attending(net, x)

    def step(grad, net):
        x = data(2, 5, 8).requires_grad_()
        scores = (run if grad is purepen.autograd.grad else attending)(net, x.sin()).sin().sum()
        (first,), (again,) = (grad(scores, x, create_graph=True) for _ in range(2))
        (scores + (first * again).sum()).backward()
        return first

    assert_same(*both(step, Net(attending, qkv=nn.Linear(8, 24)).double()))


def test_memory_is_linear_in_the_length():
    net = Net(attending, qkv=nn.Linear(16, 48))

    def peak(tokens):
        x = torch.randn(1, tokens, 16, requires_grad=True)
        return peak_of(lambda: grad(net(x).sum(), x, create_graph=True)[0].square().sum(), net)

    assert peak(2048) < 4.5 * peak(512)


@pytest.mark.usefixtures("either_size")
def test_a_later_pass_over_the_same_graph_is_torchs_own():
    net, x = nn.Sequential(nn.SiLU(), rectified()), data(3, 2, 6, 6).requires_grad_()
    scores = net(x).sum()
    before = torch.autograd.grad(scores, x, create_graph=True)[0]
    grad(scores, x, create_graph=True)
    after = torch.autograd.grad(scores, x, create_graph=True)[0]
    assert torch.equal(before, after)
    assert before.grad_fn.name() == after.grad_fn.name()


@pytest.mark.usefixtures("either_size")
def test_hooks_on_tensors_and_nodes_act_as_by_hand():
    def step(grad, net):
        x = data(3, 2, 6, 6).requires_grad_()
        h = F.silu(net[0](x))
        h.register_hook(torch.sin)
        h.grad_fn.register_prehook(lambda given: (given[0].tanh(),))
        h.grad_fn.register_hook(lambda results, given: (results[0] * 3,))
        (gradient,) = grad(net[1:](h).sum(), x, create_graph=True)
        gradient.mul_(2).square().sum().backward()
        return gradient

    assert_same(*both(step, rectified()))


@pytest.mark.usefixtures("either_size")
def test_a_batch_of_cotangents_in_either_pass():
    def step(grad, net):
        x = data(1, 2, 8).requires_grad_()
        y = F.leaky_relu(net(x)).sum(2)
        (rows,) = grad(y, x, torch.eye(2).double()[:, None], create_graph=True, is_grads_batched=True)
        rows.square().sum().backward()
        (slope,) = grad(F.leaky_relu(F.gelu(F.layer_norm(x, [8]))).square().sum(), x, create_graph=True)
        return rows, grad(slope, x, data(3, 1, 2, 8), is_grads_batched=True)

    assert_same(*both(step, Net(attending, qkv=nn.Linear(8, 24)).double()))


def test_a_sparse_embedding_stays_sparse():
    def step(grad, net):
        x = data(3, 4).requires_grad_()
        scores = net[1]((x + net[0](torch.arange(3))).relu()).sum()
        (scores + grad(scores, x, create_graph=True)[0].square().sum()).backward()

    assert_same(*both(step, nn.ModuleList([nn.Embedding(5, 4, sparse=True), nn.Linear(4, 1)]).double()))


def keeping(compute, use):
    class Kernel(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, taps):
            ctx.save_for_backward(x, taps, compute(x, taps))
            return x.sin()

        @staticmethod
        def backward(ctx, g):
            return g * use(*ctx.saved_tensors), None

    x = data(4, 4).requires_grad_()
    return Kernel.apply(x, data(4, 4)[0]).square().sum(), x


@pytest.mark.parametrize("compute", [lambda x, _: x.cos(), lambda x, _: x.norm(dim=1, keepdim=True)])
def test_a_function_that_keeps_an_intermediate_value_is_refused(compute):
    with pytest.raises(purepen.UnsupportedCritic, match=r"Kernel uses a value.*gradient_loss"):
        grad(*keeping(compute, lambda x, taps, kept: kept), create_graph=True)


@pytest.mark.parametrize("compute", [lambda x, _: (x > 0).to(x), lambda _, taps: taps.flip(0)])
def test_one_that_keeps_a_mask_or_a_filter_is_not(compute):
    scores, x = keeping(compute, lambda x, taps, kept: x.cos() * kept)
    assert_same(grad(scores, x, create_graph=True), torch.autograd.grad(scores, x))


def test_a_statistic_of_each_feature_is_an_intermediate_value():
    class Columns(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x, norms := x.norm(dim=0))
            return x / norms

        @staticmethod
        def backward(ctx, g):
            x, norms = ctx.saved_tensors
            return g / norms - x * (g * x).sum(0) / norms**3

    x = data(8, 5).requires_grad_()
    with pytest.raises(purepen.UnsupportedCritic, match="Columns uses a value"):
        grad(Columns.apply(x).sum(), x, create_graph=True)


def test_labels_do_not_account_for_an_intermediate_value():
    class CrossEntropy(torch.autograd.Function):
        @staticmethod
        def forward(ctx, logits, labels):
            ctx.save_for_backward(logits.softmax(1), labels)
            return F.cross_entropy(logits, labels, reduction="sum")

        @staticmethod
        def backward(ctx, g):
            weights, labels = ctx.saved_tensors
            return g * (weights - F.one_hot(labels, 5)), None

    x = data(4, 5).requires_grad_()
    with pytest.raises(purepen.UnsupportedCritic, match="CrossEntropy uses a value"):
        grad(CrossEntropy.apply(x, torch.arange(4)), x, create_graph=True)


def test_an_intermediate_value_is_told_from_a_constant_of_its_shape():
    class Gated(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, gate):
            ctx.save_for_backward(s := x.sigmoid(), gate)
            return s * gate

        @staticmethod
        def backward(ctx, g):
            s, gate = ctx.saved_tensors
            return g * gate * s * (1 - s), None

    x = data(4, 5).requires_grad_()
    with pytest.raises(purepen.UnsupportedCritic, match="Gated uses a value"):
        grad(Gated.apply(x, data(4, 5)).sum(), x, create_graph=True)


@pytest.mark.usefixtures("either_size")
@pytest.mark.parametrize("computed", [lambda p: p - 0.1, torch.clone], ids=["a step", "a clone"])
def test_computed_weights_get_their_zeros(computed):
    def step(grad, net):
        x = data(4, 2, 6, 6).requires_grad_()
        fast = {name: computed(p) for name, p in net.named_parameters()}
        (gradient,) = grad(torch.func.functional_call(net, fast, x).sum(), x, create_graph=True)
        return grad(gradient.square().sum(), list(fast.values())[:-1])

    assert_same(*both(step, rectified()))


@pytest.mark.usefixtures("either_size")
def test_a_parameters_hook_is_called_only_where_torch_calls_it():
    def step(grad, net):
        called, x = [], data(4, 2, 6, 6).requires_grad_()
        for number, parameter in enumerate(net.parameters()):
            parameter.register_hook(lambda g, number=number: called.append(number) or g.clamp(-0.01, 0.01))
        grad(net(x).sum(), x, create_graph=True)[0].square().sum().backward()
        return sorted(called)

    assert_same(*both(step, rectified()))


def test_under_torch_compile_it_is_a_graph_break():
    def step(grad, net):
        forces = torch.compile(lambda x: grad(net(x).sum(), x, create_graph=True)[0], backend="eager")
        forces(data(4, 2, 4).requires_grad_()).square().sum().backward()

    norms = nn.LayerNorm(4), nn.SiLU(), nn.GroupNorm(1, 2), nn.InstanceNorm1d(2), nn.Tanh()
    assert_same(*both(step, nn.Sequential(nn.Linear(4, 4), *norms).double()))


@pytest.mark.usefixtures("either_size")
@pytest.mark.parametrize(
    "layer", [nn.MaxPool2d(2), lambda h: F.scaled_dot_product_attention(h, h, h)], ids=["pool", "attention"]
)
def test_a_vectorised_hessian(layer):
    def step(grad, net):
        x = data(2, 2, 6, 6).requires_grad_()
        (slope,) = grad(layer(net(x)).tanh().sum(), x, create_graph=True)
        return grad(slope, x, data(3, *x.shape), is_grads_batched=True)

    assert_same(*both(step, nn.Conv2d(2, 3, 3).double()))
