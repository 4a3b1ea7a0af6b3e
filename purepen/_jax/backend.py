"""The public functions for a JAX critic."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array

from purepen._errors import interacting
from purepen._jax import arrays as xp
from purepen._jax import batch_norm, compiled, probe
from purepen._jax.chunks import in_chunks
from purepen._jax.critics import JaxCritic
from purepen._jax.parameters import Parameters
from purepen._objective import reduce
from purepen._pieces import by_sample
from purepen._plan import Job, Shared, Site, make_job
from purepen._readings import read
from purepen._request import Request


def value(request: Request) -> tuple[Any, Any]:
    """The differentiable value, and what the public function returns beside it."""
    run = Run.of(request)
    result, extra = run.perform(run.evaluate)
    if request.goal == "input-gradients":
        cast = [xp.cast(g, x.dtype) for g, x in zip(extra, run.job.sites[0].x, strict=True)]
        return None, xp.unflatten(run.job.callers[0].structure, cast)
    return result, extra


def value_and_grad(request: Request) -> tuple[Array, Any]:
    run = Run.of(request)
    (result, _), gradients = run.perform(jax.value_and_grad(run.evaluate, has_aux=True))
    return result, run.parameters.gradient_tree(gradients)


def per_sample_grads(request: Request) -> Any:
    run = Run.of(request, independence_for="per_sample_grads")
    plan, samples = run.job.plan, run.job.plan.visits[0].samples
    plan = plan._replace(reduction="mean", visits=tuple(visit._replace(samples=1) for visit in plan.visits))
    gradient = jax.grad(dataclasses.replace(run, job=run.job._replace(plan=plan)).evaluate, has_aux=True)

    def gradients(arrays: Sequence[Array], sites: list[Site], shared: Shared) -> list[Array]:
        alone = jax.tree.map(lambda array: by_sample(array, samples), sites)
        return jax.lax.map(
            lambda sites: gradient(arrays, sites, shared)[0], alone, batch_size=request.chunk_size or samples
        )

    return run.parameters.gradient_tree(run.perform(gradients), (samples,))


@dataclasses.dataclass
class Run:
    """A checked request."""

    request: Request
    parameters: Parameters
    job: Job

    @staticmethod
    def of(request: Request, independence_for: str | None = None) -> "Run":
        parameters, job = Parameters(request.critic_fn, request.params), make_job(xp, request, None)
        if independence_for is None and (request.chunk_size or 0) in range(
            1, max(v.samples for v in job.plan.visits)
        ):
            independence_for = "chunk_size"
        critic = JaxCritic(parameters.bind(parameters.arrays, parameters.state), job.callers[0], "batch")
        if independence_for and probe.samples_interact(
            critic.forward, job.sites[0], job.plan.visits[0].samples, request.chunk_size
        ):
            raise interacting(independence_for)
        return Run(request, parameters, job)

    def perform(self, fn: Callable[..., Any]) -> Any:
        request, inputs = self.request, (self.parameters.arrays, self.job.sites, self.job.shared)
        if request.goal == "path-length":
            return fn(*inputs)
        with batch_norm.warning_of_it(request.critic_fn, request.params):
            return compiled.run(fn, *inputs) if request.compile else fn(*inputs)

    def evaluate(self, arrays: Sequence[Array], sites: list[Site], shared: Shared) -> tuple[Array, Any]:
        parameters, plan = self.parameters, self.job.plan
        readings, state = [], parameters.state
        for visit, caller, site in zip(plan.visits, self.job.callers, sites, strict=True):
            chained = visit.place in ("real", "fake")
            critic = JaxCritic(
                parameters.bind(arrays, state if chained else parameters.state), caller, self.request.method
            )
            reader = functools.partial(read, xp, critic, plan, visit, shared=shared)
            readings.append(in_chunks(reader, site, visit.samples, self.request.chunk_size))
            if chained and state and (plan.goal == "critic-loss" or site is not sites[-1]):
                visited = functools.partial(caller, xp, x=xp.constant(site.x), arrays=site.arrays)
                state = parameters.state_after(arrays, state, visited)
        result, extra = reduce(xp, plan, readings, shared)
        return result, extra._replace(buffers=state) if state and plan.goal == "critic-loss" else extra
