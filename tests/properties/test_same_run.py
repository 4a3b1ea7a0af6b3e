"""The rule: training with purepen gives the run that plain torch gives.

The hand-written side shares the critic's code and nothing else, except with `purepen.autograd.grad`, where
the two sides differ by that one name.
"""

import copy
import dataclasses
import functools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint

import purepen
from tests import inductor
from tests.properties.checks import assert_agree, examples
from tests.properties.layers import pick
from tests.properties.running import thresholds

STEPS, BATCH, WIDTH = 4, 6, 4


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("passes", torch.zeros(()))
        self.gain = 1.0

    def forward(self, x):
        self.passes += 1
        self.gain *= 0.95
        return x * (self.gain + self.passes / 50)


LAYERS = {
    "linear": lambda: nn.Linear(WIDTH, WIDTH),
    "spectral norm": lambda: nn.utils.spectral_norm(nn.Linear(WIDTH, WIDTH)),
    "parametrised spectral norm": lambda: parametrizations.spectral_norm(nn.Linear(WIDTH, WIDTH)),
    "batch norm": lambda: nn.BatchNorm1d(WIDTH),
    "counter": Counter,
    "layer norm": lambda: nn.LayerNorm(WIDTH),
    "convolution": lambda: nn.Sequential(nn.Unflatten(1, (1, -1)), nn.Conv1d(1, 1, 3, 1, 1), nn.Flatten()),
    "average": lambda: nn.Sequential(nn.Unflatten(1, (1, -1)), nn.AvgPool1d(3, 1, 1), nn.Flatten()),
    "maximum": lambda: nn.Sequential(nn.Unflatten(1, (1, -1)), nn.MaxPool1d(3, 1, 1), nn.Flatten()),
    "ReLU": nn.ReLU,
    "LeakyReLU": lambda: nn.LeakyReLU(0.2),
    "Hardtanh": nn.Hardtanh,
    "PReLU": nn.PReLU,
    "SiLU": nn.SiLU,
    "Tanh": nn.Tanh,
}
STATEFUL = ("spectral norm", "parametrised spectral norm", "batch norm", "counter")
# Adam's eps is large so that it does not blow up the rounding error in a gradient that is really zero.
OPTIMISERS = {
    "Adam": functools.partial(torch.optim.Adam, lr=0.01, betas=(0.5, 0.9), eps=1e-2, weight_decay=0.1),
    "AdamW": functools.partial(torch.optim.AdamW, lr=0.01, eps=1e-2, weight_decay=0.1),
    "SGD": functools.partial(torch.optim.SGD, lr=0.003, momentum=0.9, weight_decay=0.1),
}
ROUTES = {
    "default": {},
    "chunks": {"chunk_size": 4},
    "vmap": {"method": "vmap"},
    "compiled": {"compile": True},
    "oracle": {"backend": "jax"},
}


@dataclasses.dataclass(frozen=True)
class Plan:
    """A training run.

    Attributes:
        function: The one of purepen's whose objective is trained; or "unrolled", for a step of descent.
        lazy: Steps alternate between the loss alone and the penalty alone.
        runs_again: The critic has a pass of the user's own between the call and `backward()`.
        skips: Every other step has no `backward()`.
        logs: The critic stores a differentiable number, which the loop reads after each call.
    """

    layers: tuple
    frozen: int | None
    checkpointed: bool
    adapters: bool
    stores_loss: bool
    learned: tuple
    function: str
    kind: str
    lazy: bool
    runs_again: bool
    skips: bool
    logs: bool
    accumulated: int
    optimiser: str
    seed: int


@st.composite
def plans(draw, route):
    is_split = route in ("chunks", "vmap")
    last = "unrolled" if route == "own loop" else "penalty"
    function = pick(draw, "critic_loss", "critic_loss", "gradient_loss", last)
    names = [name for name in LAYERS if not (is_split and name == "batch norm")]
    if function == "penalty":  # which leaves the state to the user's own passes
        names = [name for name in names if name not in STATEFUL]
    layers = tuple(pick(draw, *names) for _ in range(pick(draw, 1, 2, 3, 4)))
    return Plan(
        layers=layers,
        frozen=pick(draw, None, *range(len(layers))),
        checkpointed=function != "unrolled" and set(layers).isdisjoint(STATEFUL) and pick(draw, False, True),
        adapters=route != "compiled" and pick(draw, False, False, True),
        stores_loss=function != "penalty" and not (is_split or route == "oracle") and pick(draw, False, True),
        learned=tuple(name for name in ("condition", "mask", "alpha", "weight") if pick(draw, False, True)),
        function=function,
        kind=pick(draw, "r1", "r1+r2", "wgan-gp"),
        lazy=pick(draw, False, True),
        runs_again=pick(draw, False, True),
        skips=pick(draw, False, True),
        logs=function != "penalty" and pick(draw, False, True),
        accumulated=pick(draw, 1, 2),
        optimiser=pick(draw, *OPTIMISERS),
        seed=draw(st.integers(0, 2**16)),
    )


class Critic(nn.Module):
    def __init__(self, plan):
        super().__init__()
        self.checkpointed, self.stores_loss, self.selects = plan.checkpointed, plan.stores_loss, plan.adapters
        self.logs = plan.logs
        self.first, self.unused, self.gate = nn.Linear(3, WIDTH), nn.Linear(2, 2), nn.Linear(WIDTH, 2)
        self.body = nn.Sequential(*(LAYERS[name]() for name in plan.layers))
        self.heads = nn.ModuleList(nn.Linear(WIDTH, 1) for _ in range(2))
        if plan.frozen is not None:
            self.body[plan.frozen].requires_grad_(False)

    def select(self, chosen):
        for number, head in enumerate(self.heads if self.selects else ()):
            head.requires_grad_(number == chosen)

    def forward(self, x, condition):
        self.select(0)
        h = self.first(x) + condition
        h = checkpoint(self.body, h, use_reentrant=False) if self.checkpointed else self.body(h)
        if self.stores_loss:
            self.balance = self.gate(h).square().mean()
        if self.logs:
            self.logged = h.square().mean()
        return self.heads[0](h)[:, 0]


class Model(nn.Module):
    def __init__(self, plan):
        super().__init__()
        self.critic, self.condition = Critic(plan), nn.Embedding(3, WIDTH)
        self.condition.requires_grad_("condition" in plan.learned)
        self.pose = nn.Parameter(torch.randn(3) / 10)
        for name, shape in (("mask", (3,)), ("alpha", (BATCH,)), ("weight", ())):
            setattr(self, name, nn.Parameter(0.2 + torch.rand(shape) / 2, name in plan.learned))

    def stored(self, *outputs):
        return self.critic.balance if self.critic.stores_loss else outputs[0].new_zeros(())

    def eikonal(self, output, gradient):
        return output.square().mean() + (gradient.square().sum(1) - 1).square().mean() + self.stored(output)


def after_descent(critic, real, fake, condition, grad):
    """The scores of `fake`, under the parameters that one step on `real` leads to."""
    scores = critic(real, condition)
    start = {name: tensor for name, tensor in critic.named_parameters() if tensor.requires_grad}
    slopes = grad(scores.mean(), list(start.values()), create_graph=True, allow_unused=True)
    moved = {name: start[name] - g / 10 for name, g in zip(start, slopes, strict=True) if g is not None}
    critic.selects, selects = False, critic.selects  # a computed tensor cannot be frozen
    scores = torch.func.functional_call(critic, moved, (fake, condition))
    critic.selects = selects
    return scores


def by_hand(model, plan, real, fake, labels, has_loss, has_penalty, grad=torch.autograd.grad):
    condition = model.condition(labels)

    def gradient(scores, x):
        return grad(scores.sum(), x, create_graph=True)[0] * model.mask

    if plan.function == "unrolled":
        return after_descent(model.critic, real, fake, condition, grad).tanh().mean() + model.stored(real)
    if plan.function == "gradient_loss":
        scores = model.critic(x := real + model.pose, condition)
        return model.weight * model.eikonal(scores, gradient(scores, x))
    data = {"real": real.requires_grad_(), "fake": fake.requires_grad_()}
    data["mixed"] = torch.lerp(fake, real, model.alpha[:, None])
    penalised = {"r1": ["real"], "r1+r2": ["real", "fake"], "wgan-gp": ["mixed"]}[plan.kind] * has_penalty
    sees_both = has_loss or plan.stores_loss
    places = [place for place in data if place in penalised or (sees_both and place != "mixed")]
    scores = {place: model.critic(data[place], condition) for place in places}
    total = F.softplus(scores["fake"] - scores["real"], threshold=40).mean() if has_loss else 0
    for place in penalised:
        squares = gradient(scores[place], data[place]).square().sum(1)
        terms = (squares.clamp(min=1e-37).sqrt() - 1).square() if place == "mixed" else squares
        total = total + model.weight * terms.mean()
    return total + model.stored(real)


def with_purepen(route, model, plan, real, fake, labels, has_loss, has_penalty):
    if route == "own loop":
        return by_hand(model, plan, real, fake, labels, has_loss, has_penalty, purepen.autograd.grad)
    options = {
        "args": (model.condition(labels),),
        "mask": model.mask,
        "weight": model.weight,
        **ROUTES[route],
    }
    if plan.function == "gradient_loss":
        return purepen.gradient_loss(model.critic, None, real + model.pose, loss=model.eikonal, **options)[0]
    options |= {"kind": plan.kind if has_penalty else None, "alpha": model.alpha}
    if plan.function == "penalty":
        penalty = purepen.penalty(model.critic, None, real, fake, **options) if has_penalty else 0
        return penalty + (by_hand(model, plan, real, fake, labels, True, False) if has_loss else 0)
    options |= {
        "loss": "relativistic" if has_loss else None,
        "extra": model.stored if plan.stores_loss else None,
    }
    return purepen.critic_loss(model.critic, None, real, fake, **options)[0]


def train(model, plan, total):
    """What there is to see at the end, and which gradients were None at each step."""
    optimiser, missing = OPTIMISERS[plan.optimiser](model.parameters()), []
    log = []
    generator, device = torch.Generator().manual_seed(plan.seed), model.pose.device
    for step in range(STEPS):
        optimiser.zero_grad()
        for _ in range(plan.accumulated):
            model.critic.select(1)
            real, fake = torch.randn(2, BATCH, 3, generator=generator, dtype=torch.float64).to(device)
            labels = torch.randint(3, (BATCH,), generator=generator).to(device)
            parts = (step % 2 == 0, step % 2 == 1) if plan.lazy else (True, True)
            value = total(model, plan, real, fake, labels, *parts)
            log += [model.critic.logged.detach()] if plan.logs else []
            if plan.runs_again:
                value = value + model.critic(real.detach().flip(1), model.condition(labels)).tanh().mean()
            if not (plan.skips and step % 2):
                (value / plan.accumulated).backward()
        missing.append([name for name, parameter in model.named_parameters() if parameter.grad is None])
        optimiser.step()
    gains = [layer.gain for layer in model.critic.body if isinstance(layer, Counter)]
    state = {"model": dict(model.state_dict()), "optimiser": optimiser.state_dict()["state"], "gains": gains}
    state["log"] = log
    return state, missing


@pytest.mark.filterwarnings("ignore:compile=True keeps compiling.*gain")
@pytest.mark.parametrize(
    ("route", "size", "count"),
    [
        ("default", "small", 150),
        ("default", "large", 50),
        ("own loop", "small", 50),
        ("own loop", "large", 80),
        ("chunks", "small", 25),
        ("vmap", "small", 40),
        ("compiled", "small", 6),
        ("oracle", "small", 8),
    ],
)
def test_the_run_is_the_hand_written_one(device, route, size, count):
    @examples(count)
    @given(plans(route))
    def check(plan):
        torch.manual_seed(plan.seed)
        model = Model(plan).to(device, torch.float64)
        expected, left_out = train(copy.deepcopy(model), plan, by_hand)
        with inductor.left_out(), thresholds(size == "large"):
            found, missing = train(model, plan, functools.partial(with_purepen, route))
        assert missing == left_out
        assert_agree(found, expected)

    check()
