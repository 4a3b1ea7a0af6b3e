"""The public functions for a torch critic."""

from typing import Any

from torch import Tensor

from purepen._request import Request
from purepen._torch import per_sample
from purepen._torch.run import Run


def value(request: Request) -> tuple[Any, Any]:
    """The differentiable value, and what the public function returns beside it."""
    return Run.perform(request, Run.value)


def value_and_grad(request: Request) -> tuple[Tensor, Any]:
    return Run.perform(request, Run.value_and_grad)


def per_sample_grads(request: Request) -> Any:
    return Run.perform(request, per_sample.gradients)
