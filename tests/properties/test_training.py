"""Several optax steps on a JAX twin, and the same torch.optim steps, stay together."""

from functools import partial

import jax
import optax
import torch
from hypothesis import given
from hypothesis import strategies as st

import purepen
from tests.properties import twins
from tests.properties.checks import assert_agree, examples
from tests.properties.problems import NAMED_LOSSES, problems
from tests.properties.running import Setup

STEPS = 5
# Adam divides by the gradient's size plus eps. The default eps would blow up the rounding error in a
# gradient that is really zero, such as that of a bias before a norm.
OPTIMISERS = {
    "adam": (
        partial(torch.optim.Adam, lr=0.01, betas=(0.5, 0.9), eps=1e-3),
        optax.adam(0.01, 0.5, 0.9, 1e-3),
    ),
    "momentum": (partial(torch.optim.SGD, lr=1e-4, momentum=0.9), optax.sgd(1e-4, 0.9)),
}


@examples(2)
@given(
    problems(
        palette=twins.TWINNED,
        kinds=("wgan-gp", "r1", "r1+r2", "wgan-lp", "dragan"),
        generated_kinds=False,
        losses=NAMED_LOSSES,
        reduction="mean",
        alpha=None,
    ),
    st.sampled_from(list(OPTIMISERS)),
)
def test_optax_and_torch_optim_take_the_same_steps(device, problem, name):
    make_optimiser, transform = OPTIMISERS[name]
    setup, values = Setup(problem, device), []
    optimiser = make_optimiser(setup.critic.parameters())
    for step in range(STEPS):
        optimiser.zero_grad()
        values.append(setup.objective(key=step)[0])
        values[-1].backward()
        optimiser.step()
    found = {"values": torch.stack(values), "parameters": dict(setup.critic.named_parameters())}

    def total(params, step):
        options = {**problem.options(), **problem.arrays()._asdict(), "weight": problem.weight, "key": step}
        return purepen.critic_loss(twins.twin_of(problem.critic), params, loss=problem.loss, **options)[0]

    def train(carry, step):
        params, state = carry
        value, gradient = jax.value_and_grad(total)(params, step)
        updates, state = transform.update(gradient, state)
        return (optax.apply_updates(params, updates), state), value

    with jax.enable_x64(True):
        params = twins.params_of(problem)
        (params, _), values = jax.lax.scan(train, (params, transform.init(params)), jax.numpy.arange(STEPS))
    assert_agree(found, {"values": values, "parameters": params})
