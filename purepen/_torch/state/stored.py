"""The tensors that a critic stores. A later `backward()` through one is right, or it raises."""

import contextlib
from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import NoReturn

import torch
from torch import Tensor
from torch.utils.hooks import unserializable_hook

from purepen._torch.attach import Pullback
from purepen._torch.compat import private
from purepen._torch.compat.private import Node

NO_GRAPH = (
    "The critic stored this tensor during a purepen call, which keeps no graph, so backward() cannot "
    "pass through it. Detach it; or have critic_fn return it, and compute its loss in extra= or in "
    "gradient_loss's loss=."
)


def _refuse(*_: object) -> NoReturn:
    raise RuntimeError(NO_GRAPH)


def close_leaves(leaves: Iterable[Tensor]) -> None:
    """Make `backward()` raise if it reaches one of these leaves of ours, where its gradient would be lost."""
    for leaf in leaves:
        if leaf.requires_grad and leaf.is_leaf and not (private.is_wrapped(leaf) or private.is_tracing()):
            leaf.register_post_accumulate_grad_hook(unserializable_hook(_refuse))


def saving_nothing() -> AbstractContextManager[object]:
    """Ops build their graph, at no cost in memory. `backward()` raises at the first that needs a tensor."""
    return torch.autograd.graph.saved_tensors_hooks(_forget, _refuse)


def release(nodes: Iterable[Node]) -> None:
    """Free what the nodes saved, as a backward pass through them would have."""
    for node in nodes:
        with contextlib.suppress(RuntimeError):  # it is freed already, or the user's hooks keep it
            for handle, _ in list(private.saved_tensors(node)):
                handle.register_hooks(_forget, _refuse)


def _forget(tensor: Tensor) -> None:
    return None


class Seal:
    """Makes `backward()` raise at the nodes of a chunk, whose tensors do not stand for the whole batch."""

    def __init__(self, nodes: Iterable[Node]) -> None:
        self._is_open = False
        for node in nodes:
            node.register_prehook(self._check)

    def opened_for(self, pullback: Pullback) -> Pullback:
        """Let a backward pass of our own through."""

        def opened(cotangent: Tensor | None, *, again: bool) -> list[Tensor | None]:
            try:
                self._is_open = True
                return pullback(cotangent, again=again)
            finally:
                self._is_open = False

        return opened

    def _check(self, cotangents: tuple[Tensor | None, ...]) -> None:
        if not self._is_open:
            _refuse()
