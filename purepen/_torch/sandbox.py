"""Run the user's critic so that nothing of the caller's changes."""

import re
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn

from purepen._torch import arrays as xp
from purepen._torch import distributed, private, rng
from purepen._torch.isolation import Buffers, Isolation, Uninitialised
from purepen._torch.parameters import Parameters, dtype_mismatch
from purepen._torch.settings import NO_CHANGE, compiled_code_off
from purepen._torch.sources import Sources
from purepen._torch.watch import RuleSet, Watch
from purepen._torch.writes import UndoLog

_DTYPE_COMPLAINT = re.compile(r"same dtype|should be the same|expected scalar type", re.IGNORECASE)


class Sandbox:
    """The critic, bound to `tensors` in place of `parameters.tensors`.

    With `sources`, every other trainable tensor that it touches is given a stand-in too. Without, as inside
    a `torch.func` transform, those are used as they are.
    """

    def __init__(
        self, parameters: Parameters, tensors: Sequence[Tensor], sources: Sources | None, rules: RuleSet
    ) -> None:
        self.parameters, self.tensors, self.sources = parameters, tensors, sources
        self.undo = UndoLog(tensors, sources)
        self.watch = Watch(sources, self.undo)
        self._rules = rules
        self.wrappers = distributed.Wrappers(parameters.modules)
        self._leading, self._stand_ins = parameters.bind(tensors)
        if sources is not None:
            sources.stand_ins.update((id(own), self._stand_ins[id(own)]) for own in parameters.own)

    def run(self, buffers: Buffers, twice: bool, x: Any, /, *args: Any, **kwargs: Any) -> Any:
        """The critic's output. It starts from `buffers`, else the modules' own, and updates `buffers`."""
        parameters = self.parameters
        self.watch.buffer_ids.clear()
        order = self._rules.twice if twice else self._rules.once
        self.watch.rules, self.watch.put_off = self._rules.more if parameters.differentiates_inside else order
        if rng.is_waiting() and private.has_torchscript():
            rng.before_draw()
        if self.sources is not None:
            self.sources.begin_pass(xp.flatten(x)[0])
        isolation = Isolation(self._parameter, self._buffer, buffers, self.undo)
        cached = private.parametrize_cache().copy()
        try:
            isolation.enter(parameters.modules)
            closures = isolation.of_called_modules(self._met) if parameters.takes_params else NO_CHANGE
            with (
                closures,
                compiled_code_off(),
                private.patches,
                self.watch,
            ):
                output = parameters.critic_fn(*self._leading, x, *args, **kwargs)
        except RuntimeError as error:
            floats = [tensor for tensor in self.tensors if tensor.is_floating_point()]
            foreign = isinstance(x, Tensor) and floats and all(tensor.dtype != x.dtype for tensor in floats)
            if foreign and _DTYPE_COMPLAINT.search(str(error)):
                raise dtype_mismatch("The data", x, floats[0]) from error
            raise
        finally:
            isolation.leave()
            if self.sources is not None:
                self.sources.begin_pass([])
            for key in private.parametrize_cache().keys() - cached:  # made from our stand-ins
                del private.parametrize_cache()[key]
        self.wrappers.note_output(output)
        return output

    def watched(self, loss: Callable[..., Any], *, frozen: bool) -> Callable[..., Any]:
        """`loss`, with stand-ins for what it closes over. `frozen` ones get no gradient."""

        def watched_loss(*scores: Any) -> Any:
            scores = xp.tree_map(Tensor.clone, scores)  # a leaf would pass for a closed-over tensor
            with Watch(self.sources, self.undo, freezes=frozen):
                return loss(*scores)

        return watched_loss

    def named_buffers(self, buffers: Buffers) -> dict[str, Tensor]:
        """`buffers` under the names that `load_state_dict` expects."""
        if len(self.parameters.roots) != 1:
            return {}
        named = {}
        for prefix, module in self.parameters.roots[0].named_modules(remove_duplicate=False):
            for name, own in getattr(module, private.BUFFERS).items():
                tensor = buffers.get((id(module), name))
                if tensor is not None or own is not None:
                    named[f"{prefix}.{name}".lstrip(".")] = (
                        own.clone() if tensor is None else tensor
                    ).detach()
        return named

    def _parameter(self, tensor: Tensor) -> Tensor:
        known = self._stand_ins.get(id(tensor))
        if known is not None:
            return known
        if self.sources is None or nn.parameter.is_lazy(tensor) or private.is_wrapped(tensor):
            return tensor
        if tensor.requires_grad:
            return self.sources.stand_in(tensor)
        self.undo.frozen.append(tensor)
        return tensor

    def _buffer(self, tensor: Tensor) -> Tensor:
        if nn.parameter.is_lazy(tensor):
            return tensor
        tensor = self._stand_ins.get(id(tensor), tensor)
        dtype = self.sources.dtype if self.sources and tensor.is_floating_point() else None
        copy = tensor.clone() if dtype is None else tensor.to(dtype, copy=True)
        self.watch.buffer_ids.add(id(copy))
        return copy

    def _met(self, modules: list[nn.Module]) -> None:
        """Modules that the critic closes over are about to run."""
        if any(map(private.is_lazy, modules)) and not self.parameters.initialised:
            raise Uninitialised
        distributed.refuse_sharded(modules)
        self.wrappers.add(modules)
