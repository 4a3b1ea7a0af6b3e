"""torch equals JAX, in both directions and in every public function.

Compiling costs as much as a hundred runs. So an example is an architecture and the options that JAX compiles
for, and many weights, batches, keys and torch routes are then drawn for it.
"""

import copy
import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import purepen
from tests.properties import calls, twins
from tests.properties.checks import assert_agree, by_profile, examples
from tests.properties.critics import PLAIN, STATEFUL, reweight
from tests.properties.layers import pick
from tests.properties.problems import LOSSES, NAMED_LOSSES, NAMES, PRIVATE_NAMES, Problem, problems
from tests.properties.running import Setup, cotangent, solve, thresholds
from tests.properties.tally import Tally

ARCHITECTURES, DRAWS = {"quick": 6, "thorough": 25}, by_profile(quick=5, thorough=35)
UNSPLIT_DRAWS = {
    **dict.fromkeys([calls.per_sample_grads, calls.path_length], 150),
    calls.critic_loss: 250,
    **dict.fromkeys([calls.penalty, calls.value_and_grad, calls.gradient_loss], 600),
    calls.input_gradients: 1300,
}
"""The thorough profile's further draws of a JAX critic, without chunks or `vmap`: more where cheaper."""
NAMED = {"spelling": "dict", "weight_is_array": False}
ONE_BATCH = {"kinds": ["r1"], "generated_kinds": False, "packs": [1], "reduction": "mean"}
FUNCTIONS = {
    calls.penalty: {},
    calls.critic_loss: {"losses": LOSSES, "kinds": (*NAMES, None)},
    calls.value_and_grad: {"reduction": "mean", **NAMED},
    calls.per_sample_grads: {
        "reduction": "none",
        "losses": (None, *NAMED_LOSSES),
        "kinds": PRIVATE_NAMES,
        "detach": True,
        **NAMED,
    },
    calls.input_gradients: {"kinds": ["r1"]},
    calls.gradient_loss: ONE_BATCH,
    calls.path_length: {"method": "batch", "chunk_size": None, "weight_is_array": False, **ONE_BATCH},
}
"""What each needs of a problem."""
each_function = pytest.mark.parametrize("function", FUNCTIONS, ids=lambda function: function.__name__)
DIRECTIONS = ("torch critic", "JAX critic")
ROUTES = [{"method": method, "chunk_size": size} for method in ("batch", "vmap") for size in (None, 2)]


@pytest.fixture
def tally(request):
    counted = Tally()
    request.node.user_properties.append(counted.as_property())
    return counted


class Trial(NamedTuple):
    """`options` are those that a problem lacks. `routes` must change nothing; the first is unsplit."""

    problem: Problem
    options: dict
    routes: list

    def draws(self, count=DRAWS):
        """The problem with other numbers each time, and a route. JAX has no need to compile again."""
        rng, problem = np.random.default_rng(self.problem.seed), self.problem
        critic = copy.deepcopy(problem.critic)
        for seed in rng.integers(2**31, size=count).tolist():
            reweight(critic, seed)
            weight, large = rng.uniform(0.5, 10), rng.random() < 0.5
            route = self.routes[rng.integers(len(self.routes))]
            yield problem.but(critic=critic, seed=seed, key=seed, weight=weight, large=large), route


@st.composite
def trials(draw, function, palette, stateful=()):
    """Dropout's masks follow the route, so a critic with state keeps its own."""
    layers = pick(draw, (), (), stateful)
    problem = draw(problems(palette=layers + palette, **FUNCTIONS[function]))
    options = {"loss": problem.loss, "detach_args": pick(draw, True, False)}
    if function is calls.critic_loss and problem.reduction == "mean" and pick(draw, True, False):
        options["extra"] = calls.auxiliary
    can_segment = problem.critic.pack == 1 and problem.samples > 2 and problem.alpha != "sample"
    if can_segment and function not in (calls.per_sample_grads, calls.path_length) and pick(draw, 0, 0, 1):
        return Trial(
            problem.but(**ROUTES[0]), options | {"segments": np.array([problem.samples - 1, 1])}, [{}]
        )
    return Trial(problem, options, [{}] if layers or function is calls.path_length else ROUTES)


def of_torch_critic(function, problem, device, **options):
    setup = Setup(problem, device)
    if options["detach_args"] is False:
        setup.inputs += [gain.requires_grad_() for gain in setup.arrays.kwargs.values()]
    value, rest = setup.call(function, **options)
    found = {} if value is None else setup.differentiated(value)
    return {**found, **rest, "state": dict(setup.critic.named_buffers())}


def of_jax_critic(function, problem, **options):
    """A jitted function of another draw of the problem. It differentiates by all that a call may reach."""
    critic, options = twins.twin_of(problem.critic), problem.options() | options

    def differentiated(learned, constants):
        def call(learned):
            return function(critic, **(options | constants | learned))

        if function in (calls.value_and_grad, calls.per_sample_grads, calls.input_gradients):
            return call(learned)[1]
        value, pull, rest = jax.vjp(call, learned, has_aux=True)
        (gradients,) = pull(jnp.asarray(cotangent(value)))
        return {"value": value, "parameters": gradients.pop("params"), "inputs": gradients, **rest}

    def run(problem):
        constants = {**problem.arrays()._asdict(), "key": problem.key}
        learned = {name: constants.pop(name) for name in ("real", "fake", "kwargs")}
        return compiled(learned | {"params": problem.weights(), "weight": problem.weight}, constants)

    compiled = jax.jit(differentiated)
    return run


def given_to(problem, trial, route):
    return problem.options() | problem.arrays()._asdict() | trial.options | route


@each_function
def test_a_torch_critic_equals_itself_in_jax(device, function, tally):
    @examples(**ARCHITECTURES)
    @given(trials(function, PLAIN, STATEFUL))
    def check(trial):
        for problem, route in trial.draws():
            expected = of_torch_critic(function, problem, device, **trial.options, backend="jax")
            assert_agree(
                of_torch_critic(function, problem, device, **trial.options, **route, backend="torch"),
                expected,
            )
            tally.add(problem, "torch critic", function, given_to(problem, trial, route))

    check()


@each_function
def test_a_jax_critic_equals_itself_in_torch(x64, function, tally):
    counts = DRAWS, by_profile(quick=0, thorough=UNSPLIT_DRAWS[function])

    @examples(**ARCHITECTURES)
    @given(trials(function, twins.TWINNED), st.data())
    def check(trial, data):
        by_jax = of_jax_critic(function, trial.problem, **trial.options, backend="jax")
        draws = trial.draws(sum(counts))
        for route, count in zip((pick(data.draw, *trial.routes), trial.routes[0]), counts, strict=True):
            by_torch = of_jax_critic(function, trial.problem, **trial.options, **route, backend="torch")
            for problem, _ in itertools.islice(draws, count):
                with thresholds(trial.problem.large):
                    assert_agree(by_torch(problem), by_jax(problem))
                tally.add(problem, "JAX critic", function, given_to(problem, trial, route))

    check()


@pytest.mark.parametrize("kind", NAMES)
def test_every_named_kind_agrees_in_both_directions(x64, device, kind, tally):
    """The tests above draw their kinds, and may miss one."""
    function, options = calls.penalty, {"loss": None, "detach_args": False}
    named = {"kinds": [kind], "generated_kinds": False, "packs": [1], "reduction": "mean"}

    @examples(1)
    @given(problems(each=["SiLU"], ranks=[2, 3], **named, **ROUTES[0]))
    def check(drawn):
        of_twin = [of_jax_critic(function, drawn, **options, backend=name) for name in ("torch", "jax")]
        for problem, _ in Trial(drawn, options, [{}]).draws():
            assert_agree(*(solve(problem, device, backend=name) for name in ("torch", "jax")))
            assert_agree(*(run(problem) for run in of_twin))
            for direction in DIRECTIONS:
                tally.add(problem, direction, function, problem.options() | problem.arrays()._asdict())

    check()


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_crosscheck_passes_a_correct_critic(device, direction, tally):
    @examples(3)
    @given(
        problems(
            palette=STATEFUL + PLAIN if direction == "torch critic" else twins.TWINNED, spelling="module"
        )
    )
    def check(problem):
        options = problem.options() | problem.arrays()._asdict()
        if direction == "torch critic":
            report = Setup(problem, device).call(purepen.crosscheck)
        else:
            report = purepen.crosscheck(
                twins.twin_of(problem.critic), twins.params_of(problem.but(dtype="float32")), **options
            )
        assert report.ok, str(report)
        tally.add(problem, direction, purepen.crosscheck, options)

    check()
