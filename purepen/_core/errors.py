"""Errors and warnings that more than one backend raises."""

import inspect
import warnings
from importlib.util import find_spec
from types import FrameType


class UnsupportedCritic(ValueError, NotImplementedError):
    """The critic does something that cannot be differentiated in the way that was asked for."""


def no_path() -> ValueError:
    return ValueError(
        "critic_fn needs a differentiable path from its input to its score, but the score does not depend "
        "on the input, so the gradient would be zero. Look for a stray detach(), .data, no_grad or "
        "stop_gradient in the critic or in score=. If zeros are right, as for a batch of lone atoms, take "
        "the gradient with purepen.autograd.grad(..., materialize_grads=True), or with jax.grad."
    )


def interacting(needed_by: str) -> ValueError:
    return ValueError(
        f"{needed_by} needs a critic that scores each sample on its own, but the samples of critic_fn "
        "interact: changing one sample changed another's score (batch norm in training mode, minibatch "
        "standard deviation). Use layer, group or instance norm or eval mode; or call penalty() without "
        "chunk_size; or declare rows that belong together: Kind(pack=...) for groups of one size, and "
        "segments=, without chunks, for graphs and sequences."
    )


def shared_array(needed_by: str) -> ValueError:
    return ValueError(
        f"{needed_by} needs a critic that scores each sample on its own row of the arrays in args and "
        "kwargs, but critic_fn uses the other rows too. If one is shared and only happens to have the "
        "batch's length, let critic_fn close over it. Otherwise its samples interact, and cannot be split."
    )


def scale_lost_in_rounding() -> ValueError:
    return ValueError(
        "approx-r1 subtracts the scores at two points, and in half precision its default noise scale, 0.01, "
        'is lost in their rounding. Choose a larger one, as in Kind.named("approx-r1", noise=0.1); or run '
        'this call in float32; or use kind="r1", which is exact.'
    )


def one_for_both(name: str) -> TypeError:
    return TypeError(
        f"{name} is one for the whole call; got a pair. For one on real and another on fake, add up two "
        f'calls, each with its own {name}: penalty(critic, None, real, kind="r1") and penalty(critic, None, '
        'fake, kind="r1"), or likewise with "approx-r1". critic_loss can be one of them, and adds the loss.'
    )


def library_of(frame: FrameType) -> str:
    """The package whose code a frame runs, even if that is a module which was started with `python -m`."""
    spec = frame.f_globals.get("__spec__")
    return (spec.name if spec else frame.f_globals.get("__name__", "")).partition(".")[0]


def install_command(extra: str) -> str:
    return f'pip install "purepen[{extra}]" (in a checkout: pip install ".[{extra}]")'


def require_extra(extra: str, needed_by: str, *modules: str) -> None:
    """Raise with the install command unless all of `modules` can be imported."""
    for module in modules:
        if find_spec(module) is None:
            raise MissingExtra(
                f"{needed_by} needs {module}, which is not installed. Install the extra: "
                + install_command(extra),
                name=module,
            )


def require_torch(needed_by: str) -> None:
    """Raise unless torch is there. An install that was made for JAX alone lacks it."""
    if find_spec("torch") is None:
        raise MissingExtra(
            f"{needed_by} needs torch, which is not installed: pip install torch", name="torch"
        )


class MissingExtra(ModuleNotFoundError, ValueError):
    """An option was chosen whose packages are not installed."""

    def __init__(self, message: str, name: str | None = None) -> None:
        super().__init__(message, name=name)


def warn(message: str) -> None:
    """Warn at the caller's line, so that Python's default filter shows it once."""
    frame, depth, outermost = inspect.currentframe(), 0, 0
    while frame is not None:
        depth += 1
        outermost = depth if frame.f_globals.get("__name__", "").startswith("purepen.") else outermost
        frame = frame.f_back
    warnings.warn(message, UserWarning, stacklevel=outermost + 1)
