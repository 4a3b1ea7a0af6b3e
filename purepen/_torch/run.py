"""One request for a torch critic: choose its route and its engine, and shape the result."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from purepen._errors import interacting, warn_batch_norm
from purepen._pieces import Outcome
from purepen._plan import Job, make_job
from purepen._request import Request
from purepen._torch import arrays as xp
from purepen._torch import attach, chunks, eager, functional, merge, private, probe, rng, rules, settings
from purepen._torch.call import Call, Engine, Solution
from purepen._torch.critics import FuncCritic
from purepen._torch.isolation import Buffers, Uninitialised, initialise_lazy
from purepen._torch.parameters import Parameters
from purepen._torch.sandbox import Sandbox
from purepen._torch.sources import Sources
from purepen._torch.watch import NO_RULES, DifferentiatesInside, RuleSet


@dataclasses.dataclass
class Run:
    """A checked request. `dtype`, if set, is the precision in which the parameters are used."""

    request: Request
    parameters: Parameters
    job: Job
    dtype: torch.dtype | None = None

    @staticmethod
    def perform(request: Request, task: Callable[["Run"], Any]) -> Any:
        return settings.run_settled(Run._perform, request, task)

    @staticmethod
    def _perform(request: Request, task: Callable[["Run"], Any]) -> Any:
        parameters = Parameters(request.critic_fn, request.params)
        job = make_job(xp, request, parameters.device)
        like = job.sites[0].x[0]
        parameters.check_against(request.data_name, like)
        run = Run(request, parameters, job)
        key = xp.drawn_key(request.key)
        attempt = functools.partial(rng.run_seeded, lambda: run._once_initialised(task), key, like.device)
        try:
            return attempt()
        except DifferentiatesInside:
            run.parameters.differentiates_inside = True
            return attempt()

    def _once_initialised(self, task: Callable[["Run"], Any]) -> Any:
        if self.parameters.initialised or not self.parameters.lazy:
            with contextlib.suppress(Uninitialised):
                return task(self)
        rng.before_draw()
        initialise_lazy(self.parameters, self.job)
        inside = self.parameters.differentiates_inside
        self.parameters = Parameters(self.request.critic_fn, self.request.params, initialised=True)
        self.parameters.differentiates_inside = inside
        return task(self)

    @property
    def chunk(self) -> int | None:
        """The chunk size, if it splits anything."""
        size = self.request.chunk_size
        return size if size and size < max(visit.samples for visit in self.job.plan.visits) else None

    def value(self) -> tuple[Any, Any]:
        if private.in_transform() or private.in_forward_mode():
            outcome, buffers = self._in_transform(self.parameters.tensors)
            result = outcome.value
            result = None if result is None else functional.tied(result, self.parameters.tensors)
        else:
            tracks = torch.is_grad_enabled() and self.request.goal != "input-gradients"
            call = self.open(
                [tracks and tensor.requires_grad for tensor in self.parameters.tensors], tracks=tracks
            )
            outcome, pull, buffers = self.solve(call, tracks)
            result, sources, wrappers = outcome.value, call.sources, call.sandbox.wrappers
            if sources.originals:
                idle = wrappers.idle(sources.originals, sources.leaves)
                result = wrappers.announce(attach.attach(result, sources.originals, pull, idle))
        if self.request.goal == "input-gradients":
            cast = [xp.cast(g, x.dtype) for g, x in zip(outcome.extra, self.job.sites[0].x, strict=True)]
            return None, xp.unflatten(self.job.callers[0].structure, cast)
        return result, outcome.extra._replace(buffers=buffers) if buffers else outcome.extra

    def value_and_grad(self) -> tuple[Tensor, Any]:
        result, gradients = self.gradients()
        return result, self.parameters.gradient_tree(gradients)

    def gradients(self) -> tuple[Tensor, list[Tensor | None]]:
        """The value, and a gradient or None for each of the parameters' tensors."""
        tensors, wanted = self.parameters.tensors, self.parameters.asked_for()
        if private.in_transform() or private.in_forward_mode():
            found, result = functional.gradient_of(
                lambda ours: self._in_transform(ours)[0].value, tensors, wanted
            )()
            return result, functional.spread(found, wanted, [None] * len(wanted))
        call = self.open(wanted, tracks=False)
        outcome, pull, _ = self.solve(call, any(wanted))
        return outcome.value, self.by_tensor(call, pull(None, False))

    def open(self, wanted: Sequence[bool], *, tracks: bool) -> Call:
        """Make the stand-ins. `wanted` marks the parameters' tensors whose gradients are needed."""
        request, job = self.request, self.job
        deferred = job.plan.reduction == "none" and (tracks or any(wanted))
        sources = Sources(tracks=tracks, copies=deferred, dtype=self.dtype)
        tensors = [
            sources.add(tensor, want) for tensor, want in zip(self.parameters.tensors, wanted, strict=True)
        ]
        if job.shared.spreads or isinstance(job.shared.weight, Tensor):
            job = job._replace(shared=xp.tree_map(sources.add_input, job.shared))
        table = self._rules(merging=merge.wanted(request.method, job.plan))
        return Call(request, job, Sandbox(self.parameters, tensors, sources, table), sources)

    def solve(self, call: Call, differentiates: bool) -> Solution:
        if self.chunk is not None:
            self.refuse_interaction(call.sandbox, "chunk_size")
        separate = self.job.plan.reduction == "none" or self.job.plan.goal == "input-gradients"
        drive = chunks.solve_each if separate else chunks.solve_mean
        solution = drive(self._engine(), call, self.chunk, differentiates)
        return solution._replace(buffers=self._finish(call.sandbox, solution.buffers))

    def by_tensor(self, call: Call, gradients: Sequence[Tensor | None]) -> list[Tensor | None]:
        """From a gradient for each source, one for each of the parameters' tensors."""
        by_leaf = dict(zip(map(id, call.sources.leaves), gradients, strict=False))
        found: list[Tensor | None] = []
        for original, stand_in in zip(self.parameters.tensors, call.sandbox.tensors, strict=True):
            parts = [by_leaf.get(id(stand_in)), by_leaf.get(id(original)) if stand_in.requires_grad else None]
            known = [part.to(stand_in.dtype) for part in parts if part is not None]
            found.append(sum(known[1:], known[0]) if known else None)
        return found

    def _engine(self) -> Engine:
        if self.request.backend == "jax":
            from purepen._oracle.engine import solve
        elif self.request.compile:
            from purepen._torch.compiled import solve
        else:
            return eager.solve
        return solve

    def bind(self, tensors: Sequence[Tensor]) -> Sandbox:
        return Sandbox(self.parameters, tensors, None, self._rules(merging=False))

    def _rules(self, *, merging: bool) -> RuleSet:
        if self.request.backend == "jax":
            return NO_RULES
        return rules.rule_set(merging=merging, forward_mode=private.in_forward_mode())

    def _in_transform(self, tensors: Sequence[Tensor]) -> tuple[Outcome, dict[str, Tensor]]:
        sandbox = self.bind(tensors)
        sandbox.wrappers.refuse_transform(self.parameters.sharded)
        if self.request.backend == "jax":
            from purepen._torch.opaque import evaluate

            return evaluate(self, tensors)
        if self.chunk is not None:
            self.refuse_interaction(sandbox, "chunk_size")
        with sandbox.undo:
            outcome, buffers = functional.evaluate(sandbox, self.job, self.request.method, self.chunk)
        return outcome, self._finish(sandbox, buffers)

    def refuse_interaction(self, sandbox: Sandbox, needed_by: str) -> None:
        if xp.is_capturing(self.job.sites[0].x[0].device):
            raise ValueError(
                f"{needed_by} must read the critic's scores to check that samples do not interact, which "
                "cannot be done while a CUDA graph is being captured. Capture the call without it."
            )
        if probe.samples_interact(sandbox, self.job, self.request.chunk_size):
            raise interacting(needed_by)

    def _finish(self, sandbox: Sandbox, buffers: dict[str, Tensor]) -> dict[str, Tensor]:
        """Warn of batch norm, and give the buffers, which under `vmap` or in chunks took no statistics."""
        watch = sandbox.watch
        if watch.saw_batch_norm and self.request.goal != "path-length":
            warn_batch_norm()
        if not (buffers and watch.saw_statistics and (self.request.method == "vmap" or self.chunk)):
            return buffers
        seen: Buffers = {}
        for visit, caller, site in zip(self.job.plan.visits, self.job.callers, self.job.sites, strict=True):
            if visit.place in ("real", "fake"):
                with torch.no_grad(), rng.forked(site.x[0].device):
                    FuncCritic(sandbox, caller, "batch", seen).scores(site.x, site.arrays)
        return sandbox.named_buffers(seen)
