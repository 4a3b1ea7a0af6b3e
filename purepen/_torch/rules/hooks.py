"""Put the rules on the nodes of a graph, for one backward pass that records a graph of its own."""

import functools
import threading
from collections.abc import Iterable, Mapping
from types import TracebackType
from typing import Self

import torch
from torch.utils.hooks import RemovableHandle

from purepen._torch.compat import private
from purepen._torch.compat.private import Node
from purepen._torch.rules.node import Gradients, Rule, is_eager
from purepen._torch.rules.nodes import RULES


def rules_for(*, is_last: bool, prunes: bool) -> Mapping[type, Rule]:
    """The rules for a pass that begins now, by the type of node.

    Args:
        is_last: Whether its results will be differentiated only once.
        prunes: Whether to drop the second derivatives that are zero.
    """
    return _chosen(is_eager(), is_last, prunes)


@functools.cache
def _chosen(eager: bool, is_last: bool, prunes: bool) -> Mapping[type, Rule]:
    left_out = {"zeros": not prunes, "third": is_last and not eager}
    return {
        private.NODE_TYPES[name]: rule
        for name, rule in RULES.items()
        if name in private.NODE_TYPES and not left_out.get(rule.reason) and (eager or not rule.is_eager)
    }


class Hooks:
    """Each of `nodes` takes its rule until the `with` block ends. `special` rules are for single nodes.

    Attributes:
        nodes: Those that have a rule.
        pruned: Those that have run, and whose second derivative of zero was dropped.
    """

    def __init__(
        self, nodes: Iterable[Node], rules: Mapping[type, Rule], special: Mapping[Node, Rule] | None = None
    ) -> None:
        typed = [(node, rules[type(node)]) for node in nodes if type(node) in rules]
        self.nodes = {node: rule for node, rule in typed if not rule.applies or rule.applies(node)}
        self.nodes.update(special or ())
        self.pruned: list[Node] = []
        self._handles: list[RemovableHandle] = []
        self._paused: set[int] = set()
        """The threads whose running node is not being recorded."""

    def __enter__(self) -> Self:
        before, after, handles = self._before, self._after, self._handles
        for node, rule in self.nodes.items():
            if rule.is_unrecorded:
                handles.append(node.register_prehook(before))
            handles.append(handle := node.register_hook(after))
            if len(hooks := handle.hooks_dict_ref()) > 1:  # the user's must get the results as we leave them
                for key in list(hooks)[:-1]:
                    hooks[key] = hooks.pop(key)
        return self

    def __exit__(self, kind: object, error: object, traceback: TracebackType | None) -> None:
        for handle in self._handles:
            handle.remove()
        self._handles, self.nodes = [], {}

    def _before(self, given: Gradients) -> None:
        if torch.is_grad_enabled() and not (
            [g for g in given[1:] if g is not None] or private.in_forward_mode()
        ):
            self._paused.add(threading.get_ident())
            private.set_grad_enabled(False)

    def _after(self, results: Gradients, given: Gradients) -> Gradients | None:
        if self._paused and threading.get_ident() in self._paused:
            self._paused.remove(threading.get_ident())
            private.set_grad_enabled(True)
        for result in results:
            if result is not None and torch.is_grad_enabled():
                rule = self.nodes[node := private.running_node()]
                found = rule.gradients(node, given, results)
                if found is not None and rule.reason == "zeros":
                    self.pruned.append(node)
                return found if found is None else tuple(found)
        return None
