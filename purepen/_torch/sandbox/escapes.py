"""Make `backward()` raise on a tensor that a hook, say, carried out of a call. Its graph is spent."""

from torch import Tensor

from purepen._torch.attach import Pullback
from purepen._torch.compat import private
from purepen._torch.sandbox.seen import Seen


class Seal:
    """A hook on the node of every such tensor. It is open while a deferred gradient of ours is taken."""

    def __init__(self) -> None:
        self.is_open = False

    def apply(self, seen: Seen, first_node: float) -> None:
        for reference in seen.activations.values():
            if (tensor := reference()) is None or (node := tensor.grad_fn) is None:
                continue
            if private.node_number(node) >= first_node:
                node.register_prehook(self._check)
        seen.activations.clear()

    def opened_for(self, pullback: Pullback) -> Pullback:
        def opened(cotangent: Tensor | None, *, again: bool) -> list[Tensor | None]:
            try:
                self.is_open = True
                return pullback(cotangent, again=again)
            finally:
                self.is_open = False

        return opened

    def _check(self, cotangents: tuple[Tensor | None, ...]) -> None:
        if not self.is_open:
            raise RuntimeError(
                "This tensor escaped from a purepen call, through a hook or an attribute, and the call keeps "
                "no graph, so backward() cannot pass through it. Detach it, or have critic_fn return it and "
                "compute its loss in critic_loss's extra=."
            )
