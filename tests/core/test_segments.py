"""`segments`: samples of unequal size, against one call for each sample."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import purepen
from tests.core import routes
from tests.core.routes import draw, namespace, over
from tests.torch.critics.checks import assert_same

SIZES = [3, 1, 4]
SPANS = [slice(*pair) for pair in itertools.pairwise([0, *itertools.accumulate(SIZES)])]


def critic(p, x, members):
    """The rows of a sample interact. `members` has a row for each sample, or for each row."""
    xp = namespace(x)
    return members @ xp.tanh((members.T @ members) @ xp.tanh(x @ p["body"]) @ p["head"])


def problem(per_row):
    members = torch.block_diag(*(torch.ones(1, size, dtype=torch.float64) for size in SIZES))
    members = members.T @ members / 4 if per_row else members
    learned = {"body": draw(2, 5) / 2, "head": draw(5) / 2}
    return learned, draw(8, 2), draw(8, 2), members, torch.rand(3, dtype=torch.float64), torch.tensor(SIZES)


def by_hand(p, real, fake, members, alpha, sizes):
    mixed = torch.lerp(fake, real, alpha.repeat_interleave(sizes)[:, None])
    _, gradient = routes.input_gradient(lambda x: critic(p, x, members), mixed)
    norms = torch.stack([gradient[span].norm() for span in SPANS])
    return (critic(p, fake, members) - critic(p, real, members)).mean() + (
        (norms - 1) ** 2
    ).mean(), norms.detach()


def ours(p, real, fake, members, alpha, sizes, **options):
    value, stats = purepen.critic_loss(
        critic, p, real, fake, args=(members,), alpha=alpha, segments=sizes, **options
    )
    return value, stats.gradient_norms


@over(routes.WHOLE)
@pytest.mark.parametrize("per_row", [False, True])
def test_it_equals_the_hand_written_step(route, per_row):
    given = problem(per_row)
    assert_same(route(ours, *given), routes.by_hand(by_hand, *given))


@over({name: routes.WHOLE[name] for name in ("default", "oracle", "JAX")})
@pytest.mark.parametrize("kind", ["wgan-gp", "r1+r2", "dragan", "approx-r1", purepen.Kind(axes=1)], ids=str)
def test_equal_segments_are_a_pack(route, kind):
    def each(w, real, fake, pack=1, **options):
        chosen = (
            purepen.Kind.named(kind, pack=pack) if isinstance(kind, str) else purepen.Kind(axes=1, pack=pack)
        )
        options |= {"kind": chosen, "key": 3, "reduction": "none", "mask": real > -1, "loss": "hinge"}
        return purepen.critic_loss(lambda w, x: namespace(x).tanh(x @ w), w, real, fake, **options)[0], ()

    given = draw(4), draw(6, 2, 4), draw(6, 2, 4)
    found = route(lambda *args, **options: each(*args, segments=np.array([2, 2, 2]), **options), *given)
    assert found[0].shape == (3,)
    assert_same(found, routes.by_hand(lambda *args: each(*args, pack=2), *given))


def test_the_other_functions_take_it():
    p, x, _, members, _, sizes = problem(per_row=False)
    options = {"args": (members,), "segments": sizes}
    _, gradient = routes.input_gradient(lambda x: critic(p, x, members), x)
    assert_same(purepen.input_gradients(critic, p, x, **options), gradient)
    assert_same(purepen.gradient_loss(critic, p, x, loss=lambda _, g: g.sum(), **options)[0], gradient.sum())
    largest = max(gradient[span].square().sum() for span in SPANS)
    assert_same(purepen.value_and_grad(critic, p, x, x, kind="max-gp", **options)[0], largest)
    assert purepen.crosscheck(critic, p, x, x, **options).ok


def test_a_nan_stays_in_its_own_sample():
    x = draw(8, 2)
    x[3] = torch.nan
    values = purepen.penalty(
        lambda w, x: (x @ w).relu(), draw(2), x, kind="r1", segments=SIZES, reduction="none"
    )
    assert values.isnan().tolist() == [False, True, False]


def test_traced_sizes_compile_once_and_wrong_ones_give_nan():
    w, x, traces = jnp.ones(2), jnp.arange(16.0).reshape(8, 2), []

    @jax.jit
    def each(sizes):
        traces.append(1)
        return purepen.penalty(lambda w, x: x @ w, w, x, kind="r1", segments=sizes, reduction="none")

    assert [each(jnp.array(sizes)).tolist() for sizes in (SIZES, [2, 5, 1])] == [[6, 2, 8], [4, 10, 2]]
    assert jnp.isnan(each(jnp.array([2, 5, 2]))).all()
    assert len(traces) == 1


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"segments": torch.tensor([3.0, 5.0])}, TypeError, "integer array"),
        ({"segments": torch.tensor([[3, 5]])}, ValueError, "one axis"),
        ({"segments": torch.tensor([3, 4])}, ValueError, "add up to real's 8 rows"),
        ({"segments": torch.tensor([9, -1])}, ValueError, "positive"),
        ({"segments": torch.tensor([0, 0, 0, 1, 2, 2, 2, 2])}, ValueError, r"ptr\.diff"),
        ({"chunk_size": 2}, ValueError, "chunk_size needs samples of one size"),
        ({"method": "vmap"}, ValueError, "needs samples of one size"),
        ({"kind": purepen.Kind(pack=2)}, ValueError, "segments and Kind's pack"),
        ({"alpha": torch.ones(8)}, ValueError, r"alpha must have shape \(3,\)"),
        ({"fake": torch.ones(7, 2), "kind": "r1+r2"}, ValueError, "share segments"),
        ({"segments": None, "critic_fn": lambda w, x: x[:4] @ w}, ValueError, "segments=.*only if"),
    ],
)
def test_refusals(options, error, words):
    given = {
        "critic_fn": lambda w, x: x @ w,
        "real": torch.ones(8, 2),
        "fake": torch.ones(8, 2),
        "segments": SIZES,
    }
    with pytest.raises(error, match=words):
        purepen.penalty(params=torch.ones(2), **given | options)
