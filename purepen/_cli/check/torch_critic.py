"""The part of `purepen check` that is particular to a torch critic."""

import numpy as np
import torch
from torch import Tensor, nn

import purepen
from purepen._cli import measure
from purepen._cli.check.loading import explain
from purepen._cli.check.merging import merging
from purepen._cli.check.results import Result
from purepen._cli.check.scores import pick
from purepen._cli.check.trial import Costs, Trial
from purepen._cli.usage import torch_device
from purepen._core.arrays import Tree
from purepen._core.frameworks import Framework
from purepen._core.options import Function


class TorchCritic:
    """`trial.Critic`."""

    framework: Framework = "torch"

    def __init__(self, module: nn.Module, device: str) -> None:
        self._module, self._device, self.name = module, torch_device(device), type(module).__name__
        self.fn: Function = module
        self.params: Tree = None

    def _floats(self) -> list[Tensor]:
        return [parameter for parameter in self._module.parameters() if parameter.is_floating_point()]

    def array(self, values: np.ndarray) -> Tensor:
        dtype = next((p.dtype for p in self._floats()), None) if values.dtype.kind == "f" else None
        return torch.as_tensor(values, dtype=dtype, device=self._device)

    def first_call(self, x: Tensor, args: tuple[Tensor, ...], kwargs: dict[str, Tensor]) -> Tree:
        with torch.no_grad():
            output = self._module.to(self._device)(x.clone(), *args, **kwargs)
        if not any(parameter.requires_grad for parameter in self._floats()):
            for parameter in self._floats():
                parameter.requires_grad_()
        return output

    def sizes(self) -> list[int]:
        return [parameter.numel() for parameter in self._floats()]

    def is_training(self) -> bool:
        return self._module.training

    def not_finite(self, gradients: dict[str, Tensor]) -> list[str]:
        return [name for name, gradient in gradients.items() if not gradient.isfinite().all()]

    def merging(self, trial: Trial) -> Result:
        return merging(trial, list(self._module.parameters()))

    def costs(self, trial: Trial) -> Costs:
        module, real, kind = self._module, trial.real, purepen.Kind.named(trial.kind)

        def scores(x: Tensor) -> Tensor:
            first, *rest = found = pick(trial.score, module(x, *trial.args, **trial.kwargs))
            return torch.cat([part.reshape(len(x), -1) for part in found], 1) if rest else first

        def ours() -> None:
            trial.call(purepen.penalty, key=None).backward()
            module.zero_grad()

        def textbook() -> None:
            alpha = torch.rand(len(real), dtype=real.dtype, device=real.device)
            measure.textbook_penalty(scores, real, trial.fake, alpha, kind).backward()
            module.zero_grad()

        steps: dict[str, measure.Step] = {"purepen": ours}
        failure = None
        try:
            textbook()
            steps["textbook"] = textbook
        except Exception as error:
            module.zero_grad()
            failure = explain(error)
        return Costs(
            steps, {who: measure.peak_bytes(step, real.device) for who, step in steps.items()}, failure
        )

    def wait(self) -> None:
        measure.synchronise(self._device)
