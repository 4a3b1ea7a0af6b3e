"""Put the rules on the nodes of a graph, for the backward passes that record a graph of their own."""

import threading
from collections.abc import Iterable, Mapping
from typing import Self

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from purepen._torch import graph
from purepen._torch.compat import private
from purepen._torch.compat.private import Node
from purepen._torch.rules.rule import Gradients, Rule


class Hooks:
    """Gives `rules` to the nodes that it is `put_on`, until the end of a `with` block or else for good.

    Attributes:
        special: The rules of single nodes, which take the place of their type's.
        pruned: Within a `with` block, the nodes that ran, and whose second derivative of zero was dropped.
    """

    def __init__(self, rules: Mapping[type, Rule]) -> None:
        self._rules, self._handles = rules, list[RemovableHandle]()
        self.special: Mapping[Node, Rule] = {}
        self.pruned: list[Node] | None = None
        self._paused: set[int] = set()
        """The threads whose running node is not being recorded."""

    def put_on(self, nodes: Iterable[Node]) -> list[Node]:
        """Returns those that have a rule."""
        rules, special, after, ruled = self._rules, self.special, self._after, []
        for node in nodes:
            if not (special and node in special):
                if (rule := rules.get(type(node))) is None or (rule.applies and not rule.applies(node)):
                    continue
                if rule.is_unrecorded:
                    self._handles.append(node.register_prehook(self._before))
            self._handles.append(handle := node.register_hook(after))
            if len(hooks := handle.hooks_dict_ref()) > 1:  # the user's must get the results as we leave them
                for key in list(hooks)[:-1]:
                    hooks[key] = hooks.pop(key)
            ruled.append(node)
        return ruled

    def put_behind(self, tensors: Iterable[Tensor], first_node: int) -> list[Node]:
        """`put_on` the nodes since `first_node` that the tensors were computed from."""
        return self.put_on(graph.Subgraph(tensors, range(first_node, 2**64 - 1)).nodes)

    def __enter__(self) -> Self:
        self.pruned = []
        return self

    def __exit__(self, *error: object) -> None:
        for handle in self._handles:
            (handle.hooks_dict_ref() or {}).pop(handle.id, None)
        self._handles, self.special = [], {}

    def _before(self, given: Gradients) -> None:
        is_plain = not ([g for g in given[1:] if g is not None] or private.in_forward_mode())
        if is_plain and torch.is_grad_enabled():
            self._paused.add(threading.get_ident())
            private.set_grad_enabled(False)

    def _after(self, results: Gradients, given: Gradients) -> Gradients | None:
        if self._paused and threading.get_ident() in self._paused:
            self._paused.remove(threading.get_ident())
            private.set_grad_enabled(True)
        for result in results:
            if result is not None and torch.is_grad_enabled():
                node = private.running_node()
                rule = self.special.get(node) or self._rules[type(node)]
                found = rule.gradients(node, given, results)
                if found is not None and rule.reason == "zeros" and self.pruned is not None:
                    self.pruned.append(node)
                return found if found is None else tuple(found)
        return None
