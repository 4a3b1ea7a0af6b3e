"""The public functions. Each checks its request and hands it to the backend of the critic's framework."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from importlib import import_module
from types import ModuleType
from typing import Any, Literal, TypeAlias

from purepen._arrays import Array, Tree
from purepen._kinds import Kind
from purepen._objective import Stats
from purepen._report import Report
from purepen._request import Loss, Request
from purepen._untraced import untraced

Backend: TypeAlias = Literal["auto", "torch", "jax"]
Key: TypeAlias = Any
"""None, an int (traced or not), a `torch.Generator` or a JAX key."""


@untraced
def penalty(
    critic_fn: Callable[..., Any],
    params: Tree,
    real: Tree,
    fake: Tree = None,
    *,
    kind: str | Kind = "wgan-gp",
    backend: Backend = "auto",
    weight: float | Array = 1.0,
    key: Key = None,
    alpha: Array | None = None,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    fake_args: Sequence[Any] | None = None,
    score: Callable[[Any], Any] | None = None,
    mask: Tree = None,
    reduction: Literal["mean", "none"] = "mean",
    method: Literal["batch", "vmap"] = "batch",
    chunk_size: int | None = None,
    compile: bool = False,
    detach: bool = True,
) -> Array:
    """A gradient penalty, differentiable with respect to the critic's parameters.

    The call changes nothing that it is given, and a returned torch value holds no activations.

    Args:
        critic_fn: A module, or a function `(params, x, *args, **kwargs)`, that scores a batch.
        params: Any pytree, or a module. For a module as `critic_fn`, None or a dict by name.
        real: An array with the batch axis first, or a pytree of them.
        fake: Like `real`; needed by the kinds that use generated samples.
        kind: A name such as `"wgan-gp"`, `"r1"` or `"dragan"`, or a `Kind`.
        backend: Who computes. `"jax"` on a torch critic has JAX take both derivatives.
        weight: Multiplies the penalty. There is no hidden 10 or 1/2.
        key: Makes the random draws repeatable, a torch critic's dropout included.
        alpha: The weights of `real` in the mix, of shape `(batch,)` or the data's, instead of drawn ones.
        args: Passed to the critic after `x`. Arrays in it are per-sample, batch axis first.
        kwargs: Likewise, by name.
        fake_args: Used instead of `args` where the critic is evaluated on `fake` itself.
        score: From the critic's output, the array or list of arrays to differentiate.
        mask: Multiplies the gradient before its norm; broadcasts to the data.
        reduction: `"none"` gives one value a sample.
        method: `"vmap"` takes each sample's gradient alone; `"batch"` that of the summed scores.
        chunk_size: Work on this many samples at a time, in bounded memory.
        compile: Compile once for each critic, shape and mode.
        detach: False lets the gradient reach `real` and `fake` too.

    A linear critic's input gradient is its weight, here of norm 5, so WGAN-GP is (5 - 1)²:

    >>> import purepen, torch
    >>> w = torch.tensor([3.0, 4.0], requires_grad=True)
    >>> gp = purepen.penalty(lambda w, x: x @ w, w, torch.randn(8, 2), torch.randn(8, 2))
    >>> gp.backward()
    >>> gp.item(), w.grad
    (16.0, tensor([4.8000, 6.4000]))
    """
    return _perform("value", locals())[0]


@untraced
def value_and_grad(
    critic_fn: Callable[..., Any],
    params: Tree,
    real: Tree,
    fake: Tree = None,
    *,
    kind: str | Kind = "wgan-gp",
    backend: Backend = "auto",
    weight: float | Array = 1.0,
    key: Key = None,
    alpha: Array | None = None,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    fake_args: Sequence[Any] | None = None,
    score: Callable[[Any], Any] | None = None,
    mask: Tree = None,
    reduction: Literal["mean", "none"] = "mean",
    method: Literal["batch", "vmap"] = "batch",
    chunk_size: int | None = None,
    compile: bool = False,
    detach: bool = True,
) -> tuple[Array, Tree]:
    """`penalty` and its gradient, with no graph. The options are `penalty`'s.

    The gradient has the structure of `params`; for a module it is a dict of the trainable parameters.

    >>> import jax.numpy as jnp, purepen
    >>> params = {"w": jnp.array([3.0, 4.0])}
    >>> purepen.value_and_grad(lambda p, x: x @ p["w"], params, jnp.ones((8, 2)), kind="r1")
    (Array(25., dtype=float32), {'w': Array([6., 8.], dtype=float32)})
    """
    if reduction == "none":
        raise ValueError(
            'reduction must be "mean" in value_and_grad, which differentiates one number; got "none". '
            "per_sample_grads gives each sample's gradient."
        )
    return _perform("value_and_grad", locals())


@untraced
def input_gradients(
    critic_fn: Callable[..., Any],
    params: Tree,
    x: Tree,
    *,
    kind: str | Kind = "wgan-gp",
    backend: Backend = "auto",
    key: Key = None,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    score: Callable[[Any], Any] | None = None,
    mask: Tree = None,
    method: Literal["batch", "vmap"] = "batch",
    chunk_size: int | None = None,
    compile: bool = False,
) -> Tree:
    """Each sample's gradient of its summed scores, shaped like `x`, with no graph.

    The options are `penalty`'s. Of `kind`, only the pack matters here.

    >>> import purepen, torch
    >>> purepen.input_gradients(lambda _, x: (x**2).sum(1), None, torch.tensor([[1.0, 2.0]]))
    tensor([[2., 4.]])
    """
    options = dict(locals())
    pack = (kind if isinstance(kind, Kind) else Kind.named(kind)).pack
    options.update(real=options.pop("x"), kind=Kind(points="real", pack=pack), goal="input-gradients")
    return _perform("value", options)[1]


@untraced
def per_sample_grads(
    critic_fn: Callable[..., Any],
    params: Tree,
    real: Tree,
    fake: Tree = None,
    *,
    loss: Loss | None = None,
    kind: str | Kind | None = "wgan-gp",
    backend: Backend = "auto",
    weight: float | Array = 1.0,
    key: Key = None,
    alpha: Array | None = None,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    fake_args: Sequence[Any] | None = None,
    score: Callable[[Any], Any] | None = None,
    mask: Tree = None,
    method: Literal["batch", "vmap"] = "batch",
    chunk_size: int | None = None,
    compile: bool = False,
    detach: bool = True,
) -> Tree:
    """Each sample's own parameter gradient, batch axis first, not divided by the batch size.

    With `loss` (see `critic_loss`) it is that of loss and weighted penalty together, as private training
    clips them. The other options are `penalty`'s. A critic whose samples interact is refused.

    >>> import purepen, torch
    >>> critic = lambda w, x: w * x[:, 0] ** 2 / 2  # R1 is (w x)², whose gradient is 2 w x²
    >>> purepen.per_sample_grads(critic, torch.tensor(1.0), torch.tensor([[1.0], [2.0]]), kind="r1")
    tensor([2., 8.])
    """
    return _perform(
        "per_sample_grads",
        {
            **locals(),
            "goal": "penalty" if loss is None and kind is not None else "critic-loss",
            "reduction": "none",
        },
    )


@untraced
def critic_loss(
    critic_fn: Callable[..., Any],
    params: Tree,
    real: Tree,
    fake: Tree = None,
    *,
    loss: Loss | None = "wasserstein",
    kind: str | Kind | None = "wgan-gp",
    backend: Backend = "auto",
    weight: float | Array = 1.0,
    key: Key = None,
    alpha: Array | None = None,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    fake_args: Sequence[Any] | None = None,
    score: Callable[[Any], Any] | None = None,
    mask: Tree = None,
    reduction: Literal["mean", "none"] = "mean",
    method: Literal["batch", "vmap"] = "batch",
    chunk_size: int | None = None,
    compile: bool = False,
    detach: bool = True,
) -> tuple[Array, Stats]:
    """The adversarial loss plus `weight` times the penalty, sharing passes where it can.

    `loss` is `"wasserstein"`, `"logistic"`, `"hinge"`, `"least-squares"`, `"relativistic"`, or a function
    of `(real_scores, fake_scores)`. `loss=None` or `kind=None` leaves that part out. The other options are
    `penalty`'s.

    Returns:
        The total, and a named tuple with no graph: `loss`, `penalty` (unweighted), `real_scores`,
        `fake_scores`, `gradient_norms` and `buffers`. The call is pure, so load the buffers yourself:

    >>> import purepen, torch
    >>> critic = torch.nn.utils.parametrizations.spectral_norm(torch.nn.Linear(2, 1))
    >>> x = torch.randn(8, 2)
    >>> total, stats = purepen.critic_loss(critic, None, x, x, kind="r1", weight=5.0)
    >>> total.backward()
    >>> _ = critic.load_state_dict(stats.buffers, strict=False)
    >>> round(total.item(), 4), round(stats.penalty.item(), 4)
    (5.0, 1.0)
    """
    if reduction == "none" and callable(loss):
        raise ValueError('reduction="none" needs a named loss; got a function. Use reduction="mean".')
    return _perform("value", {**locals(), "goal": "critic-loss"})


@untraced
def path_length(
    generator_fn: Callable[..., Any],
    params: Tree,
    latents: Tree,
    running_mean: float | Array,
    *,
    decay: float | Array = 0.01,
    noise: Array | None = None,
    key: Key = None,
    args: Sequence[Any] = (),
    backend: Backend = "auto",
) -> tuple[Array, Array]:
    """StyleGAN2's path length penalty (Karras et al. 2020), and the new running mean.

    A sample's length is the root of the mean over layers of `‖J^T noise‖² / pixels`, for latents of shape
    `(batch, width)` or `(batch, layers, width)`. The penalty is the mean of `(length - new mean)²`. The
    latents stay attached, so its gradient reaches a mapping network.

    Args:
        generator_fn: A module, or a function `(params, latents, *args)`, that makes images.
        running_mean: The mean length so far; start at 0.
        decay: How far the mean moves towards this batch's.
        noise: Standard normal noise shaped like the images, instead of drawn noise. `pixels` is the product
            of their axes after the second, as for `(batch, channels, height, width)`.

    >>> import purepen, torch
    >>> noise = torch.tensor([[3.0, 4.0]])
    >>> purepen.path_length(lambda _, w: 2 * w, None, torch.ones(1, 2), 0.0, decay=0.5, noise=noise)
    (tensor(25.), tensor(5.))
    """
    options = dict(locals())
    options.update(critic_fn=options.pop("generator_fn"), real=options.pop("latents"))
    return _perform("value", {**options, "goal": "path-length", "kind": "r1", "detach": False})


@untraced
def crosscheck(
    critic_fn: Callable[..., Any],
    params: Tree,
    real: Tree,
    fake: Tree = None,
    *,
    kind: str | Kind = "wgan-gp",
    backend: Backend = "auto",
    weight: float | Array = 1.0,
    key: Key = None,
    alpha: Array | None = None,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    fake_args: Sequence[Any] | None = None,
    score: Callable[[Any], Any] | None = None,
    mask: Tree = None,
    reduction: Literal["mean", "none"] = "mean",
    method: Literal["batch", "vmap"] = "batch",
    chunk_size: int | None = None,
    compile: bool = False,
    detach: bool = True,
) -> Report:
    """Compare torch with JAX in float64: the value, the input gradients and each parameter's gradient.

    The critic must be torch's, and is left as it was. The options are `penalty`'s; both backends always run.

    >>> import purepen, torch
    >>> report = purepen.crosscheck(torch.nn.Linear(2, 1), None, torch.randn(8, 2), kind="r1")
    >>> report.ok
    True
    """
    request = Request(**locals())
    if request.framework == "jax":
        raise ValueError(
            "critic_fn must be a torch critic for crosscheck, since torch cannot run a JAX one; got a JAX "
            "critic. jax.test_util.check_grads compares JAX code with finite differences."
        )
    request = dataclasses.replace(request, backend="jax")
    return import_module("purepen._oracle.crosscheck").crosscheck(request)


def _perform(function: str, options: dict[str, Any]) -> Any:
    request = Request(**options)
    return getattr(_backend(request.framework), function)(request)


@functools.cache
def _backend(framework: str) -> ModuleType:
    """Not from `sys.modules`, where a module that another thread is still importing already stands."""
    return import_module(f"purepen._{framework}.backend")
