"""Notice Flax's batch norm in training mode. Other JAX code has no such layer to recognise."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

from purepen._core.errors import warn_batch_norm
from purepen._core.frameworks import is_instance


@contextlib.contextmanager
def warning_of_it(*models: Any) -> Iterator[None]:
    """Warn after the block if one of `models` (NNX) holds one, or if one ran in it (Linen)."""
    seen = [
        part.use_running_average
        for model in models
        if is_instance(model, "flax.nnx", "Module")
        for _, part in sys.modules["flax.nnx"].iter_graph(model)
        if is_instance(part, "flax.nnx", "BatchNorm")
    ]

    def intercept(method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        if is_instance(context.module, "flax.linen", "BatchNorm") and context.method_name == "__call__":
            given = args[1] if len(args) > 1 else kwargs.get("use_running_average")
            seen.append(context.module.use_running_average if given is None else given)
        return method(*args, **kwargs)

    linen = sys.modules.get("flax.linen")
    with linen.intercept_methods(intercept) if linen else contextlib.nullcontext():
        yield
    if any(running is False for running in seen):
        warn_batch_norm()
