"""The public functions. Each makes an objective of its arguments, and hands it to a backend."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias, TypeVar

import numpy as np

from purepen._core.arrays import Array, Tree
from purepen._core.errors import require_extra, require_torch
from purepen._core.kinds import Kind, KindName, as_kind, check_name
from purepen._core.losses import LOSSES, LossName
from purepen._core.objectives import (
    CriticLoss,
    GradientLoss,
    InputGradients,
    Objective,
    PathLength,
    Penalty,
    on_packed,
)
from purepen._core.options import (
    Backend,
    Compile,
    Function,
    Key,
    Method,
    Options,
    Reduction,
    SecondDerivative,
)
from purepen._core.report import Report
from purepen._core.stats import Outcome, Stats
from purepen._core.trees import Packed
from purepen._core.untraced import untraced

T = TypeVar("T")


class Shaped(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...


if TYPE_CHECKING:
    import typing_extensions

    A = typing_extensions.TypeVar("A", bound=Shaped, default=Any)
else:
    A = TypeVar("A", bound=Shaped)

Data: TypeAlias = A | np.ndarray | Mapping[Tree, Tree] | Sequence[Tree]
"""An array, whose type the results then have, or a pytree of arrays."""


@untraced
def penalty(
    critic_fn: Function,
    params: Tree,
    real: Data[A],
    fake: Tree = None,
    *,
    kind: KindName | str | Kind = "wgan-gp",
    backend: Backend = "auto",
    weight: float | Array = 1.0,
    key: Key = None,
    alpha: Array | None = None,
    noise: Tree = None,
    args: Sequence[object] = (),
    kwargs: Mapping[str, object] | None = None,
    fake_args: Sequence[object] | None = None,
    fake_kwargs: Mapping[str, object] | None = None,
    score: Function | None = None,
    mask: Tree = None,
    segments: Array | None = None,
    reduction: Reduction = "mean",
    method: Method = "batch",
    chunk_size: int | None = None,
    compile: Compile = False,
    detach: bool = True,
    detach_args: bool = False,
    second_derivative: SecondDerivative = "exact",
) -> A:
    """A gradient penalty, differentiable with respect to the critic's parameters.

    Each module's buffers and attributes are left as they were. A returned torch value holds no activations.

    Args:
        critic_fn: A function `(params, x, *args, **kwargs)` that scores a batch. Or a module, its method or
            another function that takes no `params`.
        params: Any pytree, or a module. None if `critic_fn` takes none; a module also accepts a dict by name.
        real: An array with the batch axis first, or a pytree of them.
        fake: Like `real`; needed by the kinds that use generated samples.
        kind: A name such as `"wgan-gp"`, `"r1"` or `"dragan"`, or a `Kind`.
        backend: Who computes. The other framework than the critic's takes both derivatives itself.
        weight: Multiplies the penalty. There is no hidden 10 or 1/2.
        key: Makes the random draws repeatable, a torch critic's dropout included.
        alpha: The weights of `real` in the mix, of shape `(batch,)` or the data's, instead of drawn ones.
        noise: For `"approx-r1"`, standard normal noise shaped like the data, instead of drawn noise.
        args: Passed to the critic after `x`. An array is per-sample if its first axis is the batch's.
        kwargs: Likewise, by name.
        fake_args: Used instead of `args` where the critic is evaluated on `fake` itself.
        fake_kwargs: Likewise, instead of `kwargs`.
        score: From the critic's output, the array or list of arrays to differentiate.
        mask: Multiplies the gradient before its norm; broadcasts to the data.
        segments: Each sample's number of rows, where they differ, as for the nodes of graphs.
        reduction: `"none"` gives one value a sample.
        method: `"vmap"` takes each sample's gradient alone; `"batch"` that of the summed scores.
        chunk_size: Work on this many samples at a time, in bounded memory.
        compile: Compile the critic and both derivatives, by `torch.compile`'s machinery or `jax.jit`.
            `"reduce-overhead"` also replays a torch critic's code as a CUDA graph.
        detach: False lets the gradient reach `real` and `fake` too.
        detach_args: True makes the arrays in `args` and `kwargs` constants.
        second_derivative: `"difference"` estimates that of the kernels that have none.

    A linear critic's input gradient is its weight, here of norm 5, so WGAN-GP is (5 - 1)²:

    >>> import purepen, torch
    >>> w = torch.tensor([3.0, 4.0], requires_grad=True)
    >>> gp = purepen.penalty(lambda w, x: x @ w, w, torch.randn(8, 2), torch.randn(8, 2))
    >>> gp.backward()
    >>> gp.item(), w.grad
    (16.0, tensor([4.8000, 6.4000]))
    """
    options = Options.of(locals())
    return _call(Penalty(as_kind(kind), reduction), options).value().value


@untraced
def value_and_grad(
    critic_fn: Function,
    params: Tree,
    real: Data[A],
    fake: Tree = None,
    *,
    kind: KindName | str | Kind = "wgan-gp",
    backend: Backend = "auto",
    weight: float | Array = 1.0,
    key: Key = None,
    alpha: Array | None = None,
    noise: Tree = None,
    args: Sequence[object] = (),
    kwargs: Mapping[str, object] | None = None,
    fake_args: Sequence[object] | None = None,
    fake_kwargs: Mapping[str, object] | None = None,
    score: Function | None = None,
    mask: Tree = None,
    segments: Array | None = None,
    method: Method = "batch",
    chunk_size: int | None = None,
    compile: Compile = False,
    detach: bool = True,
    detach_args: bool = False,
    second_derivative: SecondDerivative = "exact",
) -> tuple[A, Tree]:
    """`penalty` and its gradient, with no graph. The options are `penalty`'s, less `reduction`.

    The gradient has the structure of `params`; for a module it is a dict of the trainable parameters.

    >>> import jax.numpy as jnp, purepen
    >>> params = {"w": jnp.array([3.0, 4.0])}
    >>> purepen.value_and_grad(lambda p, x: x @ p["w"], params, jnp.ones((8, 2)), kind="r1")
    (Array(25., dtype=float32), {'w': Array([6., 8.], dtype=float32)})
    """
    options = Options.of(locals())
    return _call(Penalty(as_kind(kind)), options).value_and_grad()


@untraced
def input_gradients(
    critic_fn: Function,
    params: Tree,
    x: T,
    *,
    kind: KindName | str | Kind = "wgan-gp",
    backend: Backend = "auto",
    key: Key = None,
    args: Sequence[object] = (),
    kwargs: Mapping[str, object] | None = None,
    score: Function | None = None,
    mask: Tree = None,
    segments: Array | None = None,
    method: Method = "batch",
    chunk_size: int | None = None,
    compile: Compile = False,
) -> T:
    """Each sample's gradient of its summed scores, shaped like `x`.

    In torch the result is detached: train on it with `gradient_loss`. The options are `penalty`'s. Of `kind`,
    only the pack matters here.

    >>> import purepen, torch
    >>> purepen.input_gradients(lambda _, x: (x**2).sum(1), None, torch.tensor([[1.0, 2.0]]))
    tensor([[2., 4.]])
    """
    options = Options.of(locals(), data_name="x", detach=False)
    objective = InputGradients(Kind(points="real", pack=as_kind(kind).pack))
    (gradients,) = _call(objective, options).value().aux
    return gradients.unpacked()


@untraced
def gradient_loss(
    critic_fn: Function,
    params: Tree,
    x: Data[A],
    *,
    loss: Function,
    backend: Backend = "auto",
    weight: float | Array = 1.0,
    key: Key = None,
    args: Sequence[object] = (),
    kwargs: Mapping[str, object] | None = None,
    score: Function | None = None,
    mask: Tree = None,
    segments: Array | None = None,
    method: Method = "batch",
    chunk_size: int | None = None,
    compile: Compile = False,
    detach: bool = False,
    detach_args: bool = False,
    second_derivative: SecondDerivative = "exact",
) -> tuple[A, Tree]:
    """Any loss on a network's output and its input gradient, from one pass and with no graph kept.

    `loss(output, gradient)` is called once, on the whole batch. It gets all that the network returned, and
    each sample's gradient of its summed scores, shaped like `x`. It returns a 0-d array, or that and a
    pytree `aux`. The other options are `penalty`'s, but `x` gets a gradient unless `detach` is set, and
    neither `x` nor the scores need a batch axis unless the batch is split.
    The pass is an ordinary one, which advances the network's state.

    In torch, `loss` may call `autograd.grad` itself, by `x` or by the parameters. `aux` is for logging:
    `backward()` through it raises. To train on it, use `purepen.autograd.grad` in a loop of your own.

    Returns:
        `weight` times the array, and `aux` or None. This is the eikonal loss of a field of slope 5:

    >>> import purepen, torch
    >>> w = torch.tensor([3.0, 4.0], requires_grad=True)
    >>> eikonal = lambda distance, gradient: (gradient.norm(dim=1) - 1).square().mean()
    >>> total, _ = purepen.gradient_loss(lambda w, x: x @ w, w, torch.randn(8, 2), loss=eikonal)
    >>> total.backward()
    >>> total.item(), w.grad
    (16.0, tensor([4.8000, 6.4000]))
    """
    options = Options.of(locals(), data_name="x")
    outcome = _call(GradientLoss(Kind.named("r1"), loss=on_packed("loss", loss)), options).value()
    return outcome.value, outcome.aux and _unpacked(outcome.aux, outcome.value, options)


@untraced
def per_sample_grads(
    critic_fn: Function,
    params: Tree,
    real: Tree,
    fake: Tree = None,
    *,
    loss: LossName | str | Function | None = None,
    kind: KindName | str | Kind | None = "wgan-gp",
    backend: Backend = "auto",
    weight: float | Array = 1.0,
    key: Key = None,
    alpha: Array | None = None,
    noise: Tree = None,
    args: Sequence[object] = (),
    kwargs: Mapping[str, object] | None = None,
    fake_args: Sequence[object] | None = None,
    fake_kwargs: Mapping[str, object] | None = None,
    score: Function | None = None,
    mask: Tree = None,
    chunk_size: int | None = None,
    compile: Compile = False,
    detach: bool = True,
    detach_args: bool = False,
    second_derivative: SecondDerivative = "exact",
) -> Tree:
    """Each sample's own parameter gradient, batch axis first, not divided by the batch size.

    With `loss` (see `critic_loss`) it is that of loss and weighted penalty together, as private training
    clips them, and the call advances the critic's state as `critic_loss` does. The other
    options are `penalty`'s. A critic whose samples interact is refused.

    >>> import purepen, torch
    >>> critic = lambda w, x: w * x[:, 0] ** 2 / 2  # R1 is (w x)², whose gradient is 2 w x²
    >>> purepen.per_sample_grads(critic, torch.tensor(1.0), torch.tensor([[1.0], [2.0]]), kind="r1")
    tensor([2., 8.])
    """
    options = Options.of(locals())
    if kind is not None and as_kind(kind).points == "near-real":
        raise ValueError(
            "per_sample_grads cannot take a kind that perturbs by the batch's standard deviation (dragan), "
            "since each sample's gradient would depend on the others. Perturb real by a fixed scale "
            'yourself, and pass kind=Kind(points="real").'
        )
    only_penalty = loss is None and kind is not None
    objective = Penalty(as_kind(kind), "none") if only_penalty else _critic_loss(loss, kind, "none")
    return _call(objective, options).per_sample_grads()


@untraced
def critic_loss(
    critic_fn: Function,
    params: Tree,
    real: Data[A],
    fake: Tree = None,
    *,
    loss: LossName | str | Function | None = "wasserstein",
    extra: Function | None = None,
    kind: KindName | str | Kind | None = "wgan-gp",
    backend: Backend = "auto",
    weight: float | Array = 1.0,
    key: Key = None,
    alpha: Array | None = None,
    noise: Tree = None,
    args: Sequence[object] = (),
    kwargs: Mapping[str, object] | None = None,
    fake_args: Sequence[object] | None = None,
    fake_kwargs: Mapping[str, object] | None = None,
    score: Function | None = None,
    mask: Tree = None,
    segments: Array | None = None,
    reduction: Reduction = "mean",
    method: Method = "batch",
    chunk_size: int | None = None,
    compile: Compile = False,
    detach: bool = True,
    detach_args: bool = False,
    second_derivative: SecondDerivative = "exact",
) -> tuple[A, Stats[A]]:
    """The adversarial loss plus `weight` times the penalty, sharing passes where it can.

    `loss` is `"wasserstein"`, `"logistic"` (or `"non-saturating"`), `"hinge"`, `"least-squares"`,
    `"relativistic"`, or a function of `(real_scores, fake_scores)`. `loss=None` or `kind=None` leaves that
    part out.

    `extra(real_output, fake_output)` gets all that the critic returned, and gives a 0-d array to add to the
    total. Each function is called once, and may return `(array, aux)`. The other options are `penalty`'s.

    Returns:
        The total, and `Stats`. The passes are ordinary ones, which advance the critic's state:

    >>> import purepen, torch
    >>> critic = torch.nn.utils.parametrizations.spectral_norm(torch.nn.Linear(2, 1))
    >>> x = torch.randn(8, 2)
    >>> total, stats = purepen.critic_loss(critic, None, x, x, kind="r1", weight=5.0)
    >>> total.backward()
    >>> round(total.item(), 4), round(stats.penalty.item(), 4)
    (5.0, 1.0)
    """
    if reduction == "none" and callable(loss):
        raise ValueError('reduction="none" needs a named loss; got a function. Use reduction="mean".')
    options = Options.of(locals())
    outcome = _call(_critic_loss(loss, kind, reduction, extra, has_fake=fake is not None), options).value()
    auxes = tuple(_unpacked(aux, outcome.value, options) for aux in outcome.aux.aux if aux is not None)
    aux = auxes if len(auxes) > 1 else next(iter(auxes), None)
    stats = outcome.aux._replace(buffers=outcome.buffers or {}, aux=aux)
    return outcome.value, stats


@untraced
def path_length(
    generator_fn: Function,
    params: Tree,
    latents: Data[A],
    running_mean: float | Array,
    *,
    decay: float | Array = 0.01,
    noise: Array | None = None,
    channel_axis: int | None = None,
    key: Key = None,
    args: Sequence[object] = (),
    kwargs: Mapping[str, object] | None = None,
    score: Function | None = None,
    backend: Backend = "auto",
    detach_args: bool = False,
    second_derivative: SecondDerivative = "exact",
) -> tuple[A, A]:
    """StyleGAN2's path length penalty (Karras et al. 2020), and the new running mean.

    A sample's length is the root of the mean over layers of `‖J^T noise‖² / pixels`, for latents of shape
    `(batch, width)` or `(batch, layers, width)`. The penalty is the mean of `(length - new mean)²`. The
    latents stay attached, so its gradient reaches a mapping network.

    Args:
        generator_fn: A module, or a function `(params, latents, *args, **kwargs)`, that makes images.
        running_mean: The mean length so far; start at 0.
        decay: How far the mean moves towards this batch's.
        noise: Standard normal noise shaped like the images, instead of drawn noise.
        channel_axis: The images' axis that, like the batch's, does not count towards `pixels`. By default it
            is whichever of the second and the last has at most four entries; else, in torch, the second.
        score: Picks the images out of the generator's output, if that holds more.

    >>> import purepen, torch
    >>> noise = torch.tensor([[3.0, 4.0]])
    >>> purepen.path_length(lambda _, w: 2 * w, None, torch.ones(1, 2), 0.0, decay=0.5, noise=noise)
    (tensor(25.), tensor(5.))
    """
    own = {"running_mean": running_mean, "decay": decay}
    options = Options.of(locals(), data_name="latents", critic_fn=generator_fn, detach=False, constants=own)
    objective = PathLength(
        Kind.named("r1"), channel_axis=channel_axis, channels_first=options.framework == "torch"
    )
    return _call(objective, options).value()[:2]


@untraced
def crosscheck(
    critic_fn: Function,
    params: Tree,
    real: Tree,
    fake: Tree = None,
    *,
    kind: KindName | str | Kind = "wgan-gp",
    weight: float | Array = 1.0,
    key: Key = None,
    alpha: Array | None = None,
    noise: Tree = None,
    args: Sequence[object] = (),
    kwargs: Mapping[str, object] | None = None,
    fake_args: Sequence[object] | None = None,
    fake_kwargs: Mapping[str, object] | None = None,
    score: Function | None = None,
    mask: Tree = None,
    segments: Array | None = None,
    reduction: Reduction = "mean",
    method: Method = "batch",
    chunk_size: int | None = None,
    detach: bool = True,
    detach_args: bool = False,
    second_derivative: SecondDerivative = "exact",
) -> Report:
    """Compare torch with JAX in float64: the value, the input gradients and each parameter's gradient.

    The critic may be of either, and is left as it was. The options are `penalty`'s, less `backend` and
    `compile`.

    >>> import purepen, torch
    >>> report = purepen.crosscheck(torch.nn.Linear(2, 1), None, torch.randn(8, 2), kind="r1")
    >>> report.ok
    True
    """
    options = Options.of(locals())
    objective = Penalty(as_kind(kind), reduction)
    require_extra("jax", "crosscheck", "jax")
    require_torch("crosscheck")
    if options.framework == "jax":
        from purepen._bridge.jax_to_torch.crosscheck import compare
    else:
        from purepen._bridge.torch_to_jax.crosscheck import compare
    return compare(objective, options)


def _critic_loss(
    loss: str | Function | None,
    kind: str | Kind | None,
    reduction: Reduction,
    extra: Function | None = None,
    *,
    has_fake: bool = True,
) -> Objective:
    if kind is None and loss is None and (extra is None or reduction == "none"):
        raise ValueError("loss and kind are both None, which leaves nothing to compute. Give either.")
    if loss is not None:
        loss = on_packed("loss", loss) if callable(loss) else check_name("loss", loss, LOSSES)
    extra = None if extra is None else on_packed("extra", extra)
    return CriticLoss(None if kind is None else as_kind(kind), reduction, loss, extra, has_fake)


def _unpacked(aux: Packed, value: Array, options: Options) -> Tree:
    """What a loss returned beside its value. JAX differentiates that as usual; torch has freed its graph."""
    if options.framework == "jax":
        return aux.unpacked()
    from purepen._torch.attach import without_graph

    return without_graph(aux, value).unpacked()


class Call(Protocol):
    """What a backend can do with an objective."""

    def value(self) -> Outcome: ...
    def value_and_grad(self) -> tuple[Array, Tree]: ...
    def per_sample_grads(self) -> Tree: ...


def _call(objective: Objective, options: Options) -> Call:
    return _backend(options.framework, options.backend, options.compile)(objective, options)


@functools.cache
def _backend(framework: str, backend: str, compile: bool) -> Callable[[Objective, Options], Call]:
    """The backend's class, imported on first use so that a call loads no framework that it does not need."""
    match framework, backend:
        case "torch", "torch" if compile:
            from purepen._torch.compiled.call import CompiledCall

            return CompiledCall
        case "torch", "torch":
            from purepen._torch.call import TorchCall

            return TorchCall
        case "torch", "jax":
            from purepen._bridge.torch_to_jax.call import OracleCall

            return OracleCall
        case "jax", "torch":
            require_torch('backend="torch"')
            from purepen._bridge.jax_to_torch import call

            return call.OracleCall
        case _:
            from purepen._jax.call import JaxCall

            return JaxCall
