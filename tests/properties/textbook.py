"""The documented formulas with `create_graph=True` and torch's own derivatives, sharing no code with purepen.

Both backends use one statement of the formulas, so their agreement says nothing about those. Only the random
draws are purepen's: they are read off the points at which it calls a critic.
"""

import contextlib
from unittest import mock

import jax
import torch
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import purepen
from purepen import Kind
from tests.properties.modules import Warp
from tests.properties.problems import described
from tests.properties.running import Setup

LOSSES = {
    "wasserstein": lambda real, fake: fake - real,
    "logistic": lambda real, fake: -F.logsigmoid(real) - F.logsigmoid(-fake),
    "hinge": lambda real, fake: (1 - real).clamp(min=0) + (1 + fake).clamp(min=0),
    "least-squares": lambda real, fake: (real - 1) ** 2 + fake**2,
    "relativistic": lambda real, fake: -F.logsigmoid(real - fake),
}
leaves = jax.tree.leaves


@contextlib.contextmanager
def twice_differentiable():
    with sdpa_kernel(SDPBackend.MATH), mock.patch.object(Warp, "forward", Warp.as_matrix), right_norms():
        yield


def right_norms():
    """On a CPU, torch's gradient can be wrong for an input that has several spatial axes."""

    def flat(norm):
        return lambda x, *args, **kwargs: norm(x.flatten(2) if x.ndim > 3 else x, *args, **kwargs).view_as(x)

    return mock.patch.multiple(F, batch_norm=flat(F.batch_norm), instance_norm=flat(F.instance_norm))


def solve(problem, device):
    setup = Setup(problem, device)
    with twice_differentiable():
        loss, penalty = _loss(setup), _penalty(setup)
    result = setup.differentiated(loss + setup.weight * penalty)
    if problem.loss is not None:
        zero = torch.zeros_like(result["value"])
        result.update(loss=loss + zero, penalty=penalty + zero)
    return result


def points_seen(real, fake, **options):
    """The batches on which purepen calls a critic."""
    seen = []

    def spy(_, x):
        seen.append(jax.tree.map(lambda leaf: leaf.detach().clone(), x))
        return sum(leaf.flatten(1).sum(1) for leaf in leaves(x))

    purepen.penalty(spy, None, real, fake, **options)
    return seen


def _data(setup):
    data = (setup.arrays.real, setup.arrays.fake)
    return jax.tree.map(torch.detach, data) if setup.problem.detach else data


def _scores(setup, x, place):
    arrays, score = setup.arrays, setup.problem.score or (lambda output: output)
    args = arrays.fake_args if place == "fake" and arrays.fake_args is not None else arrays.args
    return score(setup.critic(x, *args, **arrays.kwargs))


def _loss(setup):
    problem, (real, fake) = setup.problem, _data(setup)
    if problem.loss is None:
        return 0
    real, fake = _scores(setup, real, "real"), _scores(setup, fake, "fake")
    if callable(problem.loss):
        return problem.loss(real, fake)
    pairs = zip(leaves(real), leaves(fake), strict=True)
    values = sum(LOSSES[problem.loss](*pair).reshape(problem.samples, -1).mean(1) for pair in pairs)
    return values if problem.reduction == "none" else values.mean()


def _penalty(setup):
    kind = described(setup.problem.kind)
    if kind is None:
        return 0
    places = ("real", "fake") if kind.points == "both" else (kind.points,)
    terms = [_terms(setup, kind, place) for place in places]
    if setup.problem.reduction == "none":
        return sum(terms)
    return sum(term.amax() if kind.term == "max" else term.mean() for term in terms)


def _terms(setup, kind, place):
    samples, x = setup.problem.samples, _points(setup, kind, place)

    def totals(x):
        return sum(scores.reshape(samples, -1).sum(1) for scores in leaves(_scores(setup, x, place)))

    if kind.term == "difference":
        sigma = kind.noise or 0.01
        masks = iter(leaves(setup.arrays.mask) or [1] * len(leaves(x)))
        moved = jax.tree.map(lambda leaf, n: leaf + sigma * n * next(masks), x, _normal(setup, place))
        vectors = ((totals(moved) - totals(x)) / sigma)[:, None, None]
    else:
        x = jax.tree.map(lambda leaf: leaf if leaf.requires_grad else leaf.detach().requires_grad_(), x)
        gradients = torch.autograd.grad(totals(x).sum(), leaves(x), create_graph=True)
        masks = leaves(setup.arrays.mask) or [1] * len(gradients)
        vectors = torch.cat(
            [_vectors(g * m, kind, samples) for g, m in zip(gradients, masks, strict=True)], 2
        )
    norms = torch.linalg.vector_norm(F.pad(vectors, (0, 1), value=kind.eps**0.5), dim=2)
    excess = norms - kind.target
    return ((excess.relu() if kind.term == "one-sided" else excess.abs()) ** kind.power).mean(1)


def _vectors(gradient, kind, samples):
    """With the axes (sample, those that are averaged, those of the norm)."""
    inside = [axis % gradient.ndim for axis in kind.axes or range(1, gradient.ndim)]
    outside = [axis for axis in range(1, gradient.ndim) if axis not in inside]
    packs = gradient.unflatten(0, (samples, kind.pack))
    ordered = packs.permute(0, *(axis + 1 for axis in outside), 1, *(axis + 1 for axis in inside))
    return ordered.flatten(1 + len(outside)).unsqueeze(1).flatten(1, -2)


def _points(setup, kind, place):
    real, fake = _data(setup)
    if place in ("real", "fake"):
        return real if place == "real" else fake
    alpha, key = _alpha(setup, kind), setup.problem.key
    if place == "between":
        return jax.tree.map(lambda a, r, f: a * r + (1 - a) * f, alpha, real, fake)
    ones, fixed = jax.tree.map(torch.ones_like, real), jax.tree.map(torch.detach, real)
    (seen,) = points_seen(fixed, None, kind=Kind(points="near-real", noise=1), alpha=ones, key=key)
    uniform = jax.tree.map(lambda moved, x: (moved - x) / x.std(), seen, fixed)
    return jax.tree.map(lambda x, a, u: x + a * (kind.noise or 0.5) * x.std() * u, real, alpha, uniform)


def _alpha(setup, kind):
    real, alpha = setup.arrays.real, setup.arrays.alpha
    if alpha is None:
        ones, zeros = jax.tree.map(torch.ones_like, real), jax.tree.map(torch.zeros_like, real)
        return points_seen(ones, zeros, kind=Kind(pack=kind.pack), key=setup.problem.key)[0]
    if setup.problem.alpha == "element":
        return alpha
    return jax.tree.map(lambda x: alpha.repeat_interleave(kind.pack).view(-1, *[1] * (x.ndim - 1)), real)


def _normal(setup, place):
    zeros = jax.tree.map(torch.zeros_like, setup.arrays.real)
    kind = Kind(points=place, term="difference", noise=1)
    seen = points_seen(zeros, zeros, kind=kind, key=setup.problem.key)
    return jax.tree.map(torch.add, *seen)  # one of the two is the zeros themselves
