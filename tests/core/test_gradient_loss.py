"""`gradient_loss`: any function of the output and the input gradient."""

import gc
import weakref

import jax
import numpy as np
import pytest
import torch
from torch import nn

import purepen
from tests.core import routes
from tests.core.routes import draw, namespace, over
from tests.torch.critics.checks import assert_same, unchanged


def field(p, x, shift):
    h = namespace(shift).tanh(x["points"] @ p["body"] + x["time"][:, None] + shift)
    return h @ p["head"], h


def surface(output, gradient):
    """It pairs samples, and branches on the gradient's own values."""
    (distance, features), normals = output, gradient["points"]
    lengths = (normals**2).sum(1) ** 0.5
    eikonal = ((lengths - 1) ** 2 * (lengths > lengths.mean())).mean()
    smooth = ((normals[1:] - normals[:-1]) ** 2).mean() + (gradient["time"] * distance).mean() ** 2
    return eikonal + smooth + (features**2).mean(), {"eikonal": eikonal}


def problem():
    learned = {"body": draw(3, 5), "head": draw(5), "weight": draw(())}
    return learned | {"x": {"points": draw(6, 3), "time": draw(6)}, "shift": draw(6, 5)}, draw(6, 3) > 0


def by_hand(p, mask):
    output = field(p, p["x"], p["shift"])
    points, time = torch.autograd.grad(output[0].sum(), [p["x"]["points"], p["x"]["time"]], create_graph=True)
    value, aux = surface(output, {"points": points * (mask + 0.5), "time": time})
    return p["weight"] * value, jax.tree.map(torch.detach, aux)


def ours(p, mask, **options):
    masks = {"points": mask + 0.5, "time": mask[:, 0] | True}
    options |= {"weight": p["weight"], "args": (p["shift"],), "mask": masks, "score": lambda out: out[0]}
    own = {name: p[name] for name in ("body", "head")}
    return purepen.gradient_loss(field, own, p["x"], loss=surface, **options)


@over(routes.ALL)
def test_it_equals_the_hand_written_loss(route):
    given = problem()
    assert_same(route(ours, *given), routes.by_hand(by_hand, *given))


@over({name: routes.ALL[name] for name in ("default", "JAX")})
def test_with_a_difference(route):
    given = problem()
    found = route(lambda *args, **options: ours(*args, second_derivative="difference", **options), *given)
    torch.testing.assert_close(found, routes.by_hand(by_hand, *given), rtol=1e-6, atol=1e-7)


def network():
    return nn.Sequential(nn.Linear(3, 8), nn.Softplus(), nn.Linear(8, 1)).double()


@pytest.mark.parametrize("options", [{}, {"chunk_size": 2}, {"method": "vmap"}, {"backend": "jax"}], ids=str)
def test_it_is_pure_runs_the_loss_once_and_keeps_no_graph(options):
    model, x, seen = network(), draw(6, 3), []

    def loss(output, gradient):
        seen.append((weakref.ref(output), gradient.detach().clone()))
        return gradient.square().sum(1).mean()

    with unchanged(model, x):
        value, aux = purepen.gradient_loss(model, None, x, loss=loss, **options)
    gc.collect()
    ((output, gradient),) = seen
    assert (aux, output()) == (None, None)
    assert_same(gradient, purepen.input_gradients(model, None, x))
    assert_same(value, purepen.penalty(model, None, x, kind="r1"))
    assert all(hasattr(node, "variable") for node, _ in value.grad_fn.next_functions)


def test_the_network_runs_once_and_under_no_grad_the_value_is_the_same():
    model, x, runs = network(), draw(6, 3), []
    model.register_forward_hook(lambda *_: runs.append(1))
    loss = lambda output, gradient: (output * gradient).mean()  # noqa: E731
    value, _ = purepen.gradient_loss(model, None, x, loss=loss)
    assert runs == [1]
    with torch.inference_mode():
        assert_same(purepen.gradient_loss(model, None, x, loss=loss)[0], value.detach())


def test_a_nan_in_the_data_shows_through_a_relu():
    model, x = nn.Sequential(nn.Linear(3, 8), nn.ReLU(), nn.Linear(8, 1)).double(), draw(6, 3)
    x[2, 1] = torch.nan
    _, rows = purepen.gradient_loss(model, None, x, loss=lambda _, g: (g.sum(), g.sum(1)))
    assert rows.isnan().tolist() == [False, False, True, False, False, False]


@pytest.mark.parametrize(("loss", "error"), [("eikonal", TypeError), (lambda _, g: g, ValueError)])
def test_bad_losses(loss, error):
    with pytest.raises(error, match="loss must"):
        purepen.gradient_loss(network(), None, draw(6, 3), loss=loss)


@pytest.mark.parametrize("activation", [nn.SiLU, nn.Softplus, nn.ReLU, lambda: nn.LayerNorm(8)])
def test_a_loss_may_differentiate_again_by_the_input_that_the_network_returns(activation):
    net, x = nn.Sequential(nn.Linear(2, 8), activation(), nn.Linear(8, 1)).double(), draw(5, 2)
    plain = net if not isinstance(net[1], nn.LayerNorm) else lambda x: net[2](standardised(net[0](x)))

    def standardised(h):
        return (h - h.mean(1, True)) / (h.var(1, False, True) + 1e-5).sqrt() * net[1].weight + net[1].bias

    def poisson(output, gradient):
        second = [torch.autograd.grad(g.sum(), output[1], create_graph=True)[0] for g in gradient.T]
        return (second[0][:, 0] + second[1][:, 1] - output[0][:, 0]).square().mean()

    total, _ = purepen.gradient_loss(
        lambda net, x: (net(x), x), net, x, loss=poisson, score=lambda out: out[0]
    )
    expected = poisson(*routes.input_gradient(lambda x: (plain(x), x), x, lambda out: out[0]))
    assert_same(*((value, torch.autograd.grad(value, list(net.parameters()))) for value in (total, expected)))


OWNERS = [0, 0, 1, 1, 1]


def _energies(w, x):
    positions, strain = x
    atoms = namespace(w).tanh((positions + (positions[:, None] @ strain[np.array(OWNERS)])[:, 0]) @ w).sum(1)
    return namespace(w).stack([atoms[:2].sum(), atoms[2:].sum()])


UNBATCHED = {
    "forces and stress": (_energies, [(5, 3), (2, 3, 3)], {}),
    "with segments": (_energies, [(5, 3), (2, 3, 3)], {"segments": [2, 3]}),
    "one energy": (lambda w, x: _energies(w, x).sum(), [(5, 3), (2, 3, 3)], {}),
    "a 0-d input": (lambda w, x: namespace(w).tanh(x[0] * x[1] @ w), [(), (5, 3)], {}),
}


@pytest.mark.parametrize(("energy", "shapes", "given"), UNBATCHED.values(), ids=UNBATCHED)
@over(routes.WHOLE)
def test_it_needs_no_batch_axis(route, energy, shapes, given):
    def loss(energies, gradients):
        return energies.sum() + (gradients[0] ** 2).sum() + (gradients[1] ** 3).sum()

    def ours(learned, **options):
        return purepen.gradient_loss(energy, *learned, loss=loss, **given, **options)[0], ()

    def by_hand(learned):
        energies = energy(*learned)
        return loss(energies, torch.autograd.grad(energies.sum(), learned[1], create_graph=True)), ()

    learned = draw(3, 4), tuple(map(draw, shapes))
    assert_same(route(ours, learned), routes.by_hand(by_hand, learned))


@pytest.mark.parametrize("option", [{"chunk_size": 2}, {"method": "vmap"}], ids=str)
def test_unless_the_batch_is_split(option):
    with pytest.raises(ValueError, match="x needs a leading batch axis"):
        purepen.gradient_loss(_energies, draw(3, 4), (draw(5, 3), draw(2, 3, 3)), loss=max, **option)


def test_a_nan_shows_without_a_batch_axis_too():
    x = torch.tensor(torch.nan)
    assert purepen.gradient_loss(torch.relu, None, x, loss=lambda _, gradient: gradient)[0].isnan()


def test_a_network_that_frees_its_own_graph_is_told_so():
    def with_forces(w, x):
        energy = (x @ w).tanh()
        return energy, torch.autograd.grad(energy.sum(), x)[0]

    with pytest.raises(ValueError, match=r"own autograd\.grad or backward\(\) has freed the graph"):
        purepen.gradient_loss(with_forces, draw(3), draw(5, 3), score=lambda out: out[0], loss=max)


def test_lone_atoms_are_refused_with_a_remedy_that_works():
    bias, x = draw(5).requires_grad_(), draw(5, 3).requires_grad_()
    with pytest.raises(ValueError, match=r"purepen\.autograd\.grad\(\.\.\., materialize_grads=True\)"):
        purepen.gradient_loss(lambda bias, x: 2 * bias, bias, x, loss=max)
    (forces,) = purepen.autograd.grad((2 * bias).sum(), x, create_graph=True, materialize_grads=True)
    assert_same(forces.detach(), torch.zeros_like(x))
