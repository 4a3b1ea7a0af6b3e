"""What to tell the user when a forward pass cannot be replayed."""

import inspect

from purepen._core.errors import library_of

_LIBRARIES = ("torch", "purepen", "runpy")
_REMEDY = 'Write that step with other torch operations, or use backend="torch".'


def _user_line() -> str:
    frame = inspect.currentframe()
    while frame is not None and library_of(frame) in _LIBRARIES:
        frame = frame.f_back
    return "a layer of torch's" if frame is None else f"{frame.f_code.co_filename}, line {frame.f_lineno}"


def untranslated(op: object) -> str:
    return f"The critic calls {op} ({_user_line()}), which has no JAX translation. {_REMEDY}"


def left_torch(method: str) -> str:
    return (
        f"A custom autograd.Function takes a differentiable value out of torch with `{method}` "
        f"({_user_line()}), where JAX cannot follow it. {_REMEDY}"
    )


def computed_elsewhere() -> str:
    return (
        f"A custom autograd.Function or extension computes a tensor outside torch (it is used at "
        f"{_user_line()}), or forward mode or another thread does, where JAX cannot follow it. {_REMEDY}"
    )


def reinterpreted() -> str:
    return (
        f"The critic reads a tensor ({_user_line()}) that was changed in place through a view of another "
        f"dtype or a conjugate view, which has no JAX translation. {_REMEDY}"
    )


def subclassed(kind: type) -> str:
    return (
        f"The critic computes on a {kind.__name__} ({_user_line()}), a subclass of Tensor that JAX cannot "
        'follow. Pass x.as_subclass(torch.Tensor), or use backend="torch".'
    )
