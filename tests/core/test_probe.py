"""Samples that interact are refused wherever the batch is split, on both backends, and no others are."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import purepen
from purepen._core import probe


def spread(xp, h):
    return h * (1 + xp.sqrt(((h - h.mean(0)) ** 2).mean() + 1e-8))


INTERACTING = {
    "behind nan_to_num": lambda xp, h, labels: spread(xp, xp.nan_to_num(h)),
    "only in groups of four": lambda xp, h, labels: h if len(h) % 4 else spread(xp, h),
    "through the labels": lambda xp, h, labels: h / (labels[:, None] == labels).sum(1)[:, None],
    "with the next sample": lambda xp, h, labels: h + xp.concatenate([h[1:], xp.zeros_like(h[:1])]),
    "with the last sample": lambda xp, h, labels: h + xp.concatenate([xp.zeros_like(h[:1]), h[:-1]]),
    "in strided groups": lambda xp, h, labels: h + xp.roll(h, len(h) // 2, 0),
    "through a maximum": lambda xp, h, labels: h / abs(h).max(),
    "through a count": lambda xp, h, labels: h * (h > 0).sum(),
    "through the batch's size": lambda xp, h, labels: h / len(h),
}
SPLITS = {
    "chunk_size": lambda *args, **options: purepen.penalty(*args, chunk_size=1, **options),
    "per_sample_grads": purepen.per_sample_grads,
}


def problem(xp, middle, samples):
    numbers = np.random.default_rng(0).normal(size=(samples + 3, 3)).astype("float32")
    w, x, labels = (xp.asarray(array) for array in (numbers[:3], numbers[3:], np.arange(samples) % 2))
    return (lambda w, x, labels: xp.sin(middle(xp, x @ w, labels)), w, x), {"kind": "r1", "args": (labels,)}


@pytest.mark.parametrize("xp", [torch, jnp], ids=["torch", "jax"])
@pytest.mark.parametrize("samples", [4, 8, 20])
@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.parametrize("name", INTERACTING)
def test_interacting_samples_are_refused(name, split, samples, xp):
    args, options = problem(xp, INTERACTING[name], samples)
    with pytest.raises(ValueError, match=f"{split} needs a critic that scores each sample on its own"):
        SPLITS[split](*args, **options)


@pytest.mark.parametrize("name", ["behind nan_to_num", "through the labels", "with the next sample"])
def test_they_are_refused_under_jit_too(name):
    (critic, w, x), options = problem(jnp, INTERACTING[name], 8)
    with pytest.raises(ValueError, match="interact"):
        jax.jit(lambda w, x, args: purepen.penalty(critic, w, x, kind="r1", args=args, chunk_size=2))(
            w, x, options["args"]
        )


def test_mixup_is_refused_whatever_it_draws():
    args, options = problem(torch, lambda xp, h, labels: 0.7 * h + 0.3 * h[torch.randperm(len(h))], 8)
    for key in range(100):
        with pytest.raises(ValueError, match="interact"):
            purepen.penalty(*args, chunk_size=4, key=key, **options)


def rejecting_nan(xp, h, labels):
    assert h.isfinite().all()
    return h


def routed(xp, h, labels):
    """As a mixture of experts does it, so that each product's size depends on the other samples."""
    output = torch.zeros_like(h)
    for expert, rows in enumerate((h[:, 0] > 0, ~(h[:, 0] > 0))):
        output[rows] = h[rows] @ torch.full((3, 3), 0.3 + expert)
    return output


INDEPENDENT = {
    "rejecting NaN": rejecting_nan,
    "routed": routed,
    "dropout": lambda xp, h, labels: torch.nn.functional.dropout(h),
    "noise from NumPy": lambda xp, h, labels: h + torch.tensor(np.random.randn(*h.shape)).to(h),
    "a label each": lambda xp, h, labels: h * torch.tensor([1.0, 2.0])[labels, None],
}


@pytest.mark.parametrize("samples", [2, 3, 20])
@pytest.mark.parametrize("name", INDEPENDENT)
def test_independent_samples_are_accepted(name, samples):
    args, options = problem(torch, INDEPENDENT[name], samples)
    assert purepen.penalty(*args, chunk_size=1, reduction="none", **options).shape == (samples,)


@pytest.mark.parametrize("xp", [torch, jnp], ids=["torch", "jax"])
@pytest.mark.parametrize(("reader", "source"), [(3, 0), (0, 3), (1, 2), (2, 1), (7, 4), (5, 6)])
def test_one_sample_that_reads_one_other_is_found(reader, source, xp):
    def reading(xp, h, labels):
        return h + xp.asarray(np.arange(len(h)) == reader)[:, None] * h[source] if len(h) == 8 else h

    args, options = problem(xp, reading, 8)
    with pytest.raises(ValueError, match="interact"):
        purepen.penalty(*args, chunk_size=4, **options)


@pytest.mark.parametrize("count", range(2, 33))
def test_every_sample_is_spoiled_while_each_other_is_watched(count):
    patterns = np.array(list(probe._patterns(count)))
    assert ((patterns[:, :, None] & ~patterns[:, None]).any(0) | np.eye(count, dtype=bool)).all()


@pytest.mark.parametrize("function", [purepen.penalty, purepen.critic_loss])
def test_a_tensor_outside_the_critic_sees_only_the_chunks(function):
    running, layer = torch.zeros(()), torch.nn.utils.spectral_norm(torch.nn.Linear(3, 1))

    def critic(layer, x):
        running.add_(x.detach().sum())
        return layer(x)

    x = torch.randn(8, 3)
    function(critic, layer, x, x, kind="r1+r2", chunk_size=4)
    torch.testing.assert_close(running, 2 * x.sum())


@pytest.mark.parametrize("keep", [torch.Tensor.item, torch.Tensor.detach], ids=["a number", "a tensor"])
def test_what_cannot_be_taken_back_is_never_nan(keep):
    log, layer = [], torch.nn.utils.spectral_norm(torch.nn.Linear(3, 1))

    def critic(layer, x):
        log.append(keep((scores := layer(x)).mean()))
        return scores

    purepen.critic_loss(critic, layer, *torch.randn(2, 8, 3), kind="r1", chunk_size=4)
    assert torch.tensor(log).isfinite().all()
    with pytest.raises(ValueError, match="interact"):
        purepen.penalty(lambda D, x: critic(D, x + x[:1]), layer, torch.randn(8, 3), kind="r1", chunk_size=4)


@pytest.mark.parametrize("xp", [torch, jnp], ids=["torch", "jax"])
def test_vmap_refuses_a_shared_array_of_the_batchs_length(xp):
    (_, w, x), _ = problem(xp, None, 8)
    with pytest.raises(ValueError, match="shared and only happens"):
        purepen.penalty(lambda w, x, p: xp.sin(x @ w @ p.T), w, x, args=(x,), kind="r1", method="vmap")
    args, options = problem(xp, lambda xp, h, labels: spread(xp, h * (1 + labels[:, None])), 8)
    assert purepen.penalty(*args, method="vmap", **options) > 0
