"""Other libraries' wrappers, whose hooks take each of our passes for a training step's own."""

import sys
from collections.abc import Sequence

from torch import Tensor, nn

from purepen._core.errors import UnsupportedCritic
from purepen._core.frameworks import is_instance
from purepen._torch.compat import private
from purepen._torch.distributed.ddp import refused

Overrides = list[tuple[nn.Module, dict[str, object]]]
"""Attributes that modules are given for the length of a pass."""


def overrides(modules: Sequence[nn.Module]) -> Overrides:
    """The attributes that switch off Lightning Fabric's guard and Opacus's hooks. DeepSpeed's are refused."""
    found: Overrides = []
    if "deepspeed" in sys.modules:
        _refuse_deepspeed(modules)
    if "lightning_fabric" in sys.modules or "lightning.fabric" in sys.modules:
        guarded = [module for module in modules if hasattr(type(module), private.FABRICS_GUARD)]
        found += [(module, {private.FABRICS_GUARD: lambda tensor: tensor}) for module in guarded]
    for module in modules if "opacus" in sys.modules else ():
        for name in private.CALL_HOOKS:
            hooks = vars(module).get(name, {})
            others = {key: hook for key, hook in hooks.items() if not _is_from_opacus(hook)}
            found += [(module, {name: others})] if len(others) < len(hooks) else []
    return found


def refuse_private_optimiser(tensors: Sequence[Tensor]) -> None:
    """Raise if Opacus's optimiser would drop the `.grad` that `backward()` is to give these tensors."""
    if "opacus" in sys.modules and any("grad_sample" in vars(tensor) for tensor in tensors):
        raise UnsupportedCritic(
            "critic_fn is prepared by Opacus, whose optimiser reads .grad_sample and would drop what "
            "backward() puts in .grad. Take grads = purepen.per_sample_grads(critic, None, real, fake, "
            "loss=...), and set p.grad_sample = grads[name] for each of critic.named_parameters()."
        )


def _is_from_opacus(hook: object) -> bool:
    return (getattr(getattr(hook, "func", hook), "__module__", None) or "").startswith("opacus.")


def _refuse_deepspeed(modules: Sequence[nn.Module]) -> None:
    if any(hasattr(p, "ds_id") for module in modules for p in module.parameters(recurse=False)):
        raise refused("DeepSpeed's ZeRO stage 3,")
    if any(is_instance(module, "deepspeed", "DeepSpeedEngine") for module in modules):
        raise UnsupportedCritic(
            "critic_fn or params is a DeepSpeed engine, whose hooks take each of purepen's passes for a "
            "step's own. Pass engine.module instead, and then call engine.backward(total) as usual."
        )
