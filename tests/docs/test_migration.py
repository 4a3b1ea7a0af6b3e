"""Each call in docs/migration.md, run as it is printed, against its formula written out; and the kinds.

The critics are small stand-ins that take and return what each project's own does.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import linen
from torch import nn
from torch.nn import functional as F

import purepen
from purepen import Kind
from purepen._core.kinds import KINDS
from tests.docs.test_docs import blocks, table
from tests.torch.critics.checks import assert_same
from tests.torch.critics.harness import Net, mix, result

CALLS = {project: call.strip("`") for project, _, call in table("migration.md", "project")[1:]}

RNG = np.random.default_rng(0)
REAL, FAKE, UNIFORM = torch.tensor(RNG.random((3, 20, 2, 3, 3)))
ALPHA, LABELS = torch.tensor(RNG.random(20)), torch.tensor(RNG.integers(3, size=20))
MASK = torch.tensor(RNG.random((20, 1, 3, 3)) < 0.7).double()
Z, NOISE = torch.tensor(RNG.normal(size=(20, 18))), torch.tensor(RNG.normal(size=REAL.shape))
RGBS = [torch.tensor(RNG.random((20, 2, 2, 2)))]
GAMMA, TARGET, PL_MEAN, PL_WEIGHT, SIGMA = 0.7, 1.08, 0.3, 2, 0.1
TIMES, FEATURES = ALPHA.flip(0), torch.no_grad()(lambda x: x.sin())
SHAPES = {"positions": (5, 3), "cell": (6, 3), "energy": (2,), "forces": (5, 3), "stress": (2, 3, 3)}
CRYSTALS = {name: torch.tensor(RNG.normal(size=shape)) for name, shape in SHAPES.items()}
CRYSTALS |= {"batch": torch.tensor([0, 0, 1, 1, 1]), "edge_index": torch.tensor([[0, 1, 2, 3], [1, 0, 4, 2]])}
IMAGES = torch.tensor(RNG.integers(-1, 2, size=(4, 1, 3))).double()  # of the cell, for each bond
CRYSTALS["shifts"] = (IMAGES @ CRYSTALS["cell"].view(2, 3, 3)[[0, 0, 1, 1]])[:, 0]


def plain(net, x):
    return 4 * net.last(net.first(x.flatten(1)).tanh())


def conditional(net, x, labels):
    return net.last(net.first(x.flatten(1)).tanh() * (1 + labels[:, None]))[:, 0]


def with_heads(net, x, labels):
    hidden = net.first(x.flatten(1)).tanh()
    return {"h": hidden, "adv_output": conditional(net, x, labels), "embed": None, "label": labels}


def packed(net, x):
    return net.last(
        net.first(x.flatten(1)).tanh().view(-1, 10, 18).prod(1).tanh() + x.view(-1, 10, 18).mean(1)
    )


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(18, 18), nn.Linear(18, 1)


class MultiScale(Layers):
    def real_images_to_rgbs(self, x):
        return [F.avg_pool2d(x, 2, stride=1)]

    def forward(self, x, rgbs, calc_aux_loss=True):
        (resized,) = rgbs
        hidden = self.first(torch.cat([x, F.pad(resized, (0, 1, 0, 1))]).flatten(1)).tanh()
        multiscale = [hidden[: len(x)].view(-1, 2, 3, 3), hidden.sin()]
        return self.last(hidden).view(2, -1), multiscale, [hidden.square().mean()] if calc_aux_loss else []


class Agent(Layers):
    def act(self, inputs, *, role=""):
        assert role == "discriminator"
        return plain(self, inputs["observations"]), {}


class Amp(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.mlp = nn.BatchNorm2d(2, affine=False).eval(), small(plain)
        self.norm.running_var.fill_(4)


def timed(net, x, labels, times):
    return conditional(net, x * (1 + times.view(-1, 1, 1, 1)), labels)


def mace(net, data, compute_force=True):
    sender, receiver = data["edge_index"]
    lengths = (data["positions"][receiver] - data["positions"][sender] + data["shifts"]).norm(dim=1)
    bonds = plain(net, lengths[:, None].expand(-1, 18))[:, 0]
    return {"energy": bonds.new_zeros(2).index_add(0, data["batch"][sender], bonds)}


def synthesis(net, ws):
    return (net.first(ws.flatten(1)).tanh() * net.last(ws.flatten(1))).view(-1, 2, 3, 3)


def small(run):
    return Net(run, first=nn.Linear(18, 18), last=nn.Linear(18, 1))


def generator():
    mapping = nn.Sequential(nn.Linear(18, 18), nn.Unflatten(1, (3, 6)))
    return nn.ModuleDict({"mapping": mapping, "synthesis": small(synthesis)})


NETWORKS = {
    "StyleGAN3, R1": lambda: small(conditional),
    "StyleGAN3, path length": generator,
    "R3GAN": lambda: small(conditional),
    "StudioGAN": lambda: small(with_heads),
    "CTGAN": lambda: small(packed),
    "gigagan-pytorch": MultiScale,
    "GAN_stability": lambda: small(conditional),
    "skrl": Agent,
    "FastGen": lambda: small(lambda net, x: net.first(x.flatten(1)).tanh()),
    "Adversarial Flow Models": lambda: small(timed),
    "ProtoMotions": Amp,
    "MACE": lambda: small(mace),
}


def network(row):
    torch.manual_seed(0)
    build = NETWORKS.get(row) or NETWORKS.get(row.split(",")[0])
    return (build() if build else small(plain)).double()


def augment(x):
    return 1.5 * x.flip(3) - 0.2


def documented(project, net, alpha=ALPHA, **options):
    """The table's call, with the random draws fixed."""
    names = {"D": net, "real": REAL, "fake": FAKE, "labels": LABELS, "mask": MASK, "rgbs": RGBS}
    names |= {"u": UNIFORM, "gamma": GAMMA, "t": TARGET, "augment": augment, "Kind": Kind}
    if hasattr(net, "mapping"):
        names |= {"G": net, "ws": net.mapping(Z), "pl_mean": PL_MEAN, "pl_weight": PL_WEIGHT}
    names |= {"sigma": SIGMA, "features": FEATURES, "times": TIMES, "n": 5, "w": ALPHA, "batch": CRYSTALS}
    names |= {"real_velocity": NOISE, "fake_velocity": FAKE, "strain": torch.zeros(2, 3, 3).double()}
    noise = {"FastGen": NOISE, "Adversarial Flow Models, R1": NOISE[:5]}.get(project)
    names["penalty"] = functools.partial(purepen.penalty, alpha=alpha, noise=noise, **options)
    names["gradient_loss"] = functools.partial(purepen.gradient_loss, **options)
    names["critic_loss"] = functools.partial(purepen.critic_loss, **options)
    names["path_length"] = functools.partial(purepen.path_length, noise=NOISE, **options)
    exec("".join(block for block in blocks("migration.md") if block.startswith("def ")), names)
    return eval(CALLS[project], names)


def g(critic, x):
    x = x.clone().requires_grad_()
    return torch.autograd.grad(critic(x).sum(), x, create_graph=True)[0]


def squares(critic, x):
    return g(critic, x).square().sum((1, 2, 3))


def gp(squares):
    return (squares.sqrt() - 1).square().mean()


def labelled(D, prepare=torch.clone):
    return lambda x: D(prepare(x), LABELS)


def adversarial(D, prepare=torch.clone):
    return lambda x: D(prepare(x), LABELS)["adv_output"]


def path_lengths(G):
    lengths = g(lambda ws: G.synthesis(ws) * NOISE / 3, G.mapping(Z)).square().sum(2).mean(1).sqrt()
    return 4 * PL_WEIGHT * (lengths - (0.99 * PL_MEAN + 0.01 * lengths.mean())).square().mean()


def r3gan(net):
    D = labelled(net, augment)
    return F.softplus(D(FAKE) - D(REAL)).mean() + GAMMA / 2 * (squares(D, REAL) + squares(D, FAKE)).mean()


def tf_gan(D):
    return (squares(D, BETWEEN) + 1e-10).sqrt() / TARGET - 1


def gigagan(D, images, rgbs_of):
    def summed(x):
        logits, multiscale, _ = D(x, rgbs_of(x))
        return logits.sum() + 0.1 * sum(maps.sum() for maps in multiscale)

    return 10 * squares(summed, images).mean()


def weighted_differences(D):
    change = D(REAL + SIGMA * NOISE, LABELS, TIMES) - D(REAL, LABELS, TIMES)
    return (ALPHA * (change / SIGMA) ** 2)[:5].mean()


def along_velocities(D):
    (scores, real), (_, fake) = (
        torch.autograd.functional.jvp(
            lambda x, times: D(x, LABELS, times),
            (REAL, TIMES),
            (v, torch.ones_like(TIMES)),
            create_graph=True,
        )
        for v in (NOISE, FAKE)
    )
    return (real - 1).square().mean() + (fake + 1).square().mean() + 0.001 * scores.square().mean()


def forces_and_stress(D):
    positions, strain = CRYSTALS["positions"].clone(), torch.zeros(2, 3, 3).double()
    deformation = torch.eye(3) + (strain.requires_grad_() + strain.mT) / 2
    cell = CRYSTALS["cell"].view(2, 3, 3) @ deformation
    moved = torch.einsum("ni,nij->nj", positions.requires_grad_(), deformation[CRYSTALS["batch"]])
    energy = D(CRYSTALS | {"positions": moved, "shifts": (IMAGES @ cell[[0, 0, 1, 1]])[:, 0]})["energy"]
    slopes, virials = torch.autograd.grad(energy.sum(), (positions, strain), create_graph=True)
    found = {"energy": energy, "forces": -slopes, "stress": virials / cell.det().abs().view(2, 1, 1)}
    return sum(F.mse_loss(found[name], CRYSTALS[name]) for name in found)


def soundstream(D):
    waves = real, fake = REAL.clone().requires_grad_(), FAKE.clone().requires_grad_()
    loss = (F.relu(1 + D(fake)) + F.relu(1 - D(real))).mean()
    slopes = torch.autograd.grad(loss, waves, create_graph=True)
    return loss + sum(10 * (slope.flatten(1).norm(dim=1) ** 2).mean() for slope in slopes)


BETWEEN = mix(REAL, FAKE, ALPHA)
IN_PACKS = mix(REAL, FAKE, ALPHA[:2].repeat_interleave(10))
JITTERED = (REAL + (REAL - REAL.mean()).square().mean().sqrt() * (UNIFORM - 0.5)).clip(0, 1)
FORMULAS = {
    "improved_wgan_training": lambda D: 10 * gp(squares(D, BETWEEN)),
    "StyleGAN3, R1": lambda D: 8 * GAMMA * squares(labelled(D, augment), REAL).mean(),
    "StyleGAN3, path length": path_lengths,
    "R3GAN": r3gan,
    "StudioGAN, GP": lambda D: gp(squares(adversarial(D), BETWEEN)),
    "StudioGAN, R1": lambda D: squares(adversarial(D, augment), REAL).mean() / 2,
    "StudioGAN, max-GP": lambda D: squares(adversarial(D), BETWEEN).max(),
    "MMagic, BasicSR": lambda D: ((g(D, BETWEEN) * MASK).norm(dim=1) - 1).square().mean() / MASK.mean(),
    'MMagic, `norm_mode="HWC"`': lambda D: gp((g(D, BETWEEN) * MASK).square().sum((1, 2, 3))) / MASK.mean(),
    "BasicSR, `r1_penalty`": lambda D: squares(D, REAL).mean(),
    "TorchGAN": lambda D: gp(squares(D, mix(REAL, FAKE, ALPHA[:1])).sum()),
    "TF-GAN": lambda D: tf_gan(D).square().mean(),
    "TF-GAN, `one_sided=True`": lambda D: tf_gan(D).relu().square().mean(),
    "compare_gan, GP": lambda D: gp(squares(D, BETWEEN) + 1e-4),
    "compare_gan, DRAGAN": lambda D: gp(squares(D, JITTERED) + 1e-4),
    "CTGAN": lambda D: 10 * gp(squares(D, IN_PACKS).view(2, 10).sum(1)),
    "gigagan-pytorch, reals": lambda D: gigagan(D, REAL, D.real_images_to_rgbs),
    "gigagan-pytorch, fakes": lambda D: gigagan(D, FAKE, lambda _: RGBS),
    "GAN_stability, `real`": lambda D: 10 * squares(labelled(D), REAL).mean(),
    "GAN_stability, `wgangp0`": lambda D: 10 * squares(labelled(D), BETWEEN).mean(),
    "FastGen": lambda D: F.mse_loss(D(FEATURES(REAL)), D(FEATURES(REAL + SIGMA * NOISE))),
    "Adversarial Flow Models, R1": weighted_differences,
    "Adversarial Flow Models, continuous": along_velocities,
    "ProtoMotions, AMP": lambda D: squares(D.mlp, D.norm(REAL)).mean(),
    "audiolm-pytorch, SoundStream": soundstream,
    "MACE": forces_and_stress,
    "skrl, AMP": lambda D: squares(functools.partial(plain, D), REAL).mean(),
}


def test_every_row_is_tested():
    assert set(CALLS) == {*FORMULAS, "StudioGAN, DRAGAN", "MAGVIT"}


@pytest.mark.parametrize(
    ("project", "backend"),
    [(project, "torch") for project in FORMULAS]
    + [
        (project, "jax")
        for project in ("StyleGAN3, path length", "MMagic, BasicSR", "gigagan-pytorch, reals")
    ],
)
def test_the_call_gives_the_project_s_number(project, backend):
    ours, theirs = network(project), network(project)
    samples = {"TorchGAN": 1, "CTGAN": 2}.get(project, 20)
    value = documented(project, ours, ALPHA[:samples], backend=backend)
    assert_same(result(value, ours.parameters()), result(FORMULAS[project](theirs), theirs.parameters()))


def test_the_one_sided_row_sees_both_sides():
    assert set(tf_gan(network("TF-GAN")).sign().tolist()) == {-1, 1}


def test_studiogan_s_dragan():
    ours, theirs, seen = network("StudioGAN"), network("StudioGAN"), []
    ours.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].detach().clone()))
    value = documented("StudioGAN, DRAGAN", ours, key=0)
    (points,) = seen
    expected = gp(squares(adversarial(theirs), points))
    assert_same(result(value, ours.parameters()), result(expected, theirs.parameters()))

    draws = ((points - REAL) / (ALPHA.view(-1, 1, 1, 1) * 0.5 * REAL.std())).flatten().sort().values
    assert 0 <= draws[0] < draws[-1] < 1
    # Kolmogorov and Smirnov's bound for uniform draws, at the 1% level.
    assert (draws - torch.linspace(0, 1, len(draws))).abs().max() < 1.63 / len(draws) ** 0.5


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_magvit(dtype):
    model = linen.Sequential([linen.Dense(4, dtype=dtype), jnp.tanh, linen.Dense(1, dtype=dtype)])
    real = jnp.asarray(REAL.float().numpy(force=True), dtype)
    params = jax.jit(model.init)(jax.random.key(0), real)["params"]

    def ours(params):
        return eval(
            CALLS["MAGVIT"], {"penalty": purepen.penalty, "model": model, "params": params, "real": real}
        )

    def theirs(params):
        gradient = jax.grad(lambda x: model.apply({"params": params}, x).sum())(real)
        return (gradient.astype(jnp.float32) ** 2).sum() / len(real)

    both = (jax.tree.leaves(jax.jit(jax.value_and_grad(f))(params)) for f in (ours, theirs))
    for actual, expected in zip(*both, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-5, strict=True)


def test_the_documented_kinds_and_fields_are_the_real_ones():
    for name, _, _, spelt_out, _ in table("reference.md", "name")[1:]:
        assert Kind.named(name.strip("`")) == eval(spelt_out.strip("`"))
    defaults = {
        field.strip("`"): eval(default.strip("`")) for field, default, _ in table("reference.md", "field")[1:]
    }
    assert defaults == dataclasses.asdict(Kind())


def test_every_kind_has_a_paper():
    assert [
        name.strip("`") for name, *_, paper in table("reference.md", "name")[1:] if "arxiv.org" in paper
    ] == list(KINDS)
