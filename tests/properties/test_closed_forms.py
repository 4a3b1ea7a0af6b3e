"""Opinions that involve no second derivative by autodiff: closed forms and finite differences."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import purepen
from tests.properties.checks import DIFFERENCES, assert_agree, examples
from tests.properties.critics import sample_shapes
from tests.properties.layers import names_of
from tests.properties.problems import SEEDS, problems
from tests.properties.running import Setup, solve

# For each kind: its points, its term as a function of the norm, and that function's derivative.
TWO_SIDED = (lambda n: (n - 1) ** 2, lambda n: 2 * (n - 1))
SQUARE = (np.square, lambda n: 2 * n)
FORMULAS = {
    "wgan-gp": (["between"], *TWO_SIDED),
    "wgan-lp": (["between"], lambda n: (n > 1) * (n - 1) ** 2, lambda n: (n > 1) * 2 * (n - 1)),
    "linear-lp": (["between"], lambda n: (n > 1) * (n - 1), lambda n: (n > 1) * 1.0),
    "zero-gp": (["between"], *SQUARE),
    "wgan-div": (["between"], lambda n: n**6, lambda n: 6 * n**5),
    "max-gp": (["between"], *SQUARE),
    "r1": (["real"], *SQUARE),
    "r2": (["fake"], *SQUARE),
    "r1+r2": (["real", "fake"], *SQUARE),
}


def quadratic(params, x):
    """`x A x / 2 + b x`, in either framework."""
    x = x.reshape(len(x), -1)
    return ((x @ params["A"]) * x).sum(1) / 2 + x @ params["b"]


def closed_form(kind, params, points):
    """The input gradient is `S x + b`, with `S` the symmetric part of `A`."""
    places, term, slope = FORMULAS[kind]
    value, by_s, by_b = 0, 0, 0
    for x in (points[place].reshape(len(points[place]), -1) for place in places):
        g = x @ (params["A"] + params["A"].T) / 2 + params["b"]
        norms = np.linalg.norm(g, axis=1)
        shares = np.eye(len(x))[norms.argmax()] if kind == "max-gp" else np.full(len(x), 1 / len(x))
        by_g = (shares * slope(norms) / norms)[:, None] * g
        value, by_s, by_b = value + shares @ term(norms), by_s + by_g.T @ x, by_b + by_g.sum(0)
    return {"value": value, "gradient": {"A": (by_s + by_s.T) / 2, "b": by_b}}


def value_and_grad(route, device, params, *data, **options):
    if route == "native":
        with jax.enable_x64(True):
            call = jax.jit(lambda *arrays: purepen.value_and_grad(quadratic, *arrays, **options))
            value, gradient = call(jax.tree.map(jnp.asarray, params), *data)
    else:
        params = jax.tree.map(lambda array: torch.tensor(array, device=device), params)
        value, gradient = purepen.value_and_grad(quadratic, params, *data, backend=route, **options)
    return {"value": value, "gradient": gradient}


@pytest.mark.parametrize("kind", FORMULAS)
@pytest.mark.parametrize(("route", "count"), [("torch", 6), ("jax", 1), ("native", 1)])
def test_a_quadratic_critic_equals_its_closed_form(device, route, count, kind):
    @examples(count)
    @given(st.sampled_from([4, 1, 2]), sample_shapes((3, 2, 4, 5)), SEEDS, st.sampled_from(["batch", "vmap"]))
    def check(rows, shape, seed, method):
        rng, size = np.random.default_rng(seed), np.prod(shape)
        params = {"A": rng.standard_normal((size, size)) / size, "b": rng.standard_normal(size) / size**0.5}
        (real, fake), alpha = rng.standard_normal((2, rows, *shape)), rng.random((rows, *[1] * len(shape)))
        points = {"real": real, "fake": fake, "between": alpha * real + (1 - alpha) * fake}
        found = value_and_grad(route, device, params, real, fake, kind=kind, alpha=alpha, method=method)
        assert_agree(found, closed_form(kind, params, points))

    check()


@pytest.mark.parametrize(("route", "count"), [("torch", 15), ("jax", 2), ("native", 2)])
def test_a_linear_critic_has_its_weights_norm_wherever_the_points_are(device, route, count):
    @examples(count)
    @given(st.sampled_from(["dragan", "wgan-gp"]), sample_shapes((3, 2, 4, 5)), SEEDS)
    def check(kind, shape, seed):
        rng, size = np.random.default_rng(seed), np.prod(shape)
        b, (real, fake) = rng.standard_normal(size), rng.standard_normal((2, 3, *shape))
        found = value_and_grad(
            route, device, {"A": np.zeros((size, size)), "b": b}, real, fake, kind=kind, key=seed
        )
        norm = np.linalg.norm(b)
        assert_agree(
            {"value": found["value"], "b": found["gradient"]["b"]},
            {"value": (norm - 1) ** 2, "b": 2 * (norm - 1) * b / norm},
        )

    check()


SMOOTH = (*names_of("linear", "attention"), "SiLU", "GELU", "gelu, tanh", "Tanh", "Softmax", "rms_norm")
STEP = 1e-6


def derivative(function):
    """At zero, to fourth order in the step."""
    return (8 * (function(STEP) - function(-STEP)) - function(2 * STEP) + function(-2 * STEP)) / (12 * STEP)


def direction_like(tensor, rng):
    return torch.tensor(rng.standard_normal(tuple(tensor.shape))).to(tensor)


@pytest.mark.parametrize(("backend", "count"), [("torch", 12), ("jax", 2)])
def test_the_gradient_equals_a_finite_difference_of_the_value(device, backend, count):
    kinds = ("wgan-gp", "r1+r2", "wgan-div", "dragan")

    @examples(count)
    @given(
        problems(
            palette=SMOOTH,
            kinds=kinds,
            losses=(None, "logistic"),
            reduction="mean",
            detach=False,
            chunk_size=None,
        )
    )
    def check(problem):
        result, rng = solve(problem, device, backend=backend), np.random.default_rng(problem.seed)
        gradients = [*result["parameters"].values(), *result["inputs"]]
        directions = [direction_like(gradient, rng) for gradient in gradients]

        @torch.no_grad()
        def value(step):
            setup = Setup(problem, device)
            for tensor, direction in zip(
                [*setup.critic.parameters(), *setup.inputs], directions, strict=True
            ):
                tensor += step * direction
            return setup.objective(backend=backend)[0] / 2

        slope = sum((g * direction).sum() for g, direction in zip(gradients, directions, strict=True))
        # Rounding in a difference is relative to the value, so the value is part of the scale.
        assert_agree(
            {"slope": [slope, result["value"]]},
            {"slope": [derivative(value), result["value"]]},
            DIFFERENCES,
        )

    check()


@examples(10)
@given(problems(palette=SMOOTH, heads=["vector"], kinds=["r1"], generated_kinds=False, tree=False, extras=()))
def test_the_input_gradient_equals_a_finite_difference_of_the_scores(device, problem):
    setup = Setup(problem, device)
    x = setup.arrays.real.detach()
    direction = direction_like(x, np.random.default_rng(problem.seed))
    slopes = (purepen.input_gradients(setup.critic, None, x) * direction).flatten(1).sum(1)
    expected, scores = derivative(lambda step: setup.critic(x + step * direction)), setup.critic(x)
    assert_agree({"slopes": [slopes, scores]}, {"slopes": [expected, scores]}, DIFFERENCES)
