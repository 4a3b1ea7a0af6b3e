"""A critic with random data that it accepts."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from purepen._cli.check.loading import explain
from purepen._cli.usage import CommandError


class Trial(NamedTuple):
    critic: nn.Module
    real: Tensor
    fake: Tensor
    kind: str

    def scores(self, x: Tensor) -> Tensor:
        """The critic's one output, taken out of any tuple or dict."""
        return _tensors(self.critic(x))[0]


def prepare(critic: nn.Module, shape: tuple[int, ...], kind: str, device: torch.device) -> Trial:
    """Draw data from U[0, 1] in the critic's dtype, and call the critic once, which builds lazy layers."""
    floats = [parameter for parameter in critic.parameters() if parameter.is_floating_point()]
    if not floats:
        raise CommandError(f"{type(critic).__name__} has no parameters, so there is nothing to penalise.")
    try:
        real, fake = torch.rand(2, *shape, dtype=floats[0].dtype, device=device)
    except RuntimeError as error:
        raise CommandError(f"cannot make data of shape {shape}: {explain(error)}") from None
    try:
        with torch.no_grad():
            output = critic.to(device)(real.clone())
    except Exception as error:
        raise CommandError(
            f"the critic rejects an input of shape {shape}: {explain(error)} --shape starts with the batch "
            "size; a critic that takes more inputs needs a wrapper module that supplies them."
        ) from None
    if (count := len(_tensors(output))) != 1:
        raise CommandError(
            f"the critic must return one tensor of scores, but it returns {count}. Name a wrapper that "
            "picks out the scores, as score= does in a call."
        )
    if not any(parameter.requires_grad for parameter in floats):
        for parameter in floats:
            parameter.requires_grad_()
    return Trial(critic, real, fake, kind)


def _tensors(output: Any) -> list[Tensor]:
    if isinstance(output, Mapping):
        output = list(output.values())
    if isinstance(output, list | tuple):
        return [tensor for part in output for tensor in _tensors(part)]
    return [output] if isinstance(output, Tensor) else []
