"""The other ways to spend less: `critic_loss`, `gradient_loss`, `chunk_size` and `per_sample_grads`."""

import functools

import torch
from torch import Tensor, nn
from torch.nn.functional import cosine_similarity, softplus

import purepen
from bench.harness import Ratio, Settings, Workload, check_agreement, print_table
from bench.penalty import ours, textbook
from purepen._cli.measure import peak_bytes, textbook_penalty

GAMMA = 10.0


def critic_loss(settings: Settings) -> None:
    rows = []
    for name in settings.among("mlp", "dcgan", "resnet"):
        work = Workload.named(name, settings.device)
        for kind, sides in (("r1", 1), ("r1+r2", 2)):
            steps = {
                "by hand": work.step(functools.partial(_step_by_hand, work, sides)),
                "critic_loss": work.step(functools.partial(_our_step, work, kind)),
            }
            check_agreement(name, {contender: step() for contender, step in steps.items()})
            times = settings.time(
                {**steps, "no penalty": work.step(functools.partial(_step_by_hand, work, 0))}
            )
            rows.append(
                {
                    "workload": name,
                    "kind": kind,
                    "speed against by hand": Ratio.of(times["by hand"], times["critic_loss"]),
                    "cost over no penalty": Ratio.of(times["critic_loss"], times["no penalty"]),
                    "by hand's cost": Ratio.of(times["by hand"], times["no penalty"]),
                }
            )
    print_table("critic_loss", rows)


def _step_by_hand(work: Workload, sides: int) -> Tensor:
    """The logistic loss, with the first `sides` of real and fake penalised from the same forward pass."""
    data = [x.detach().requires_grad_(side < sides) for side, x in enumerate((work.real, work.fake))]
    scores = [work.critic(x) for x in data]
    total = softplus(-scores[0]).mean() + softplus(scores[1]).mean()
    for x, score in zip(data[:sides], scores, strict=False):
        (gradient,) = torch.autograd.grad(score.sum(), x, create_graph=True)
        total = total + GAMMA / 2 * gradient.square().flatten(1).sum(1).mean()
    return total


def _our_step(work: Workload, kind: str) -> Tensor:
    return purepen.critic_loss(
        work.critic, None, work.real, work.fake, loss="logistic", kind=kind, weight=GAMMA / 2
    )[0]


def gradient_loss(settings: Settings) -> None:
    """A signed distance field's step: on the surface, of unit slope, and along the given normals."""
    torch.manual_seed(0)
    layers = nn.Linear(3, 128), nn.Softplus(100), nn.Linear(128, 128), nn.Softplus(100), nn.Linear(128, 1)
    field, points = nn.Sequential(*layers).to(settings.device), torch.randn(2048, 3, device=settings.device)

    def loss(distance: Tensor, gradient: Tensor) -> Tensor:
        eikonal = (gradient.norm(dim=1) - 1).square().mean()
        return distance.abs().mean() + 0.1 * eikonal + (1 - cosine_similarity(gradient, points)).mean()

    def by_hand() -> Tensor:
        distance = field(x := points.detach().requires_grad_())
        return loss(distance, *torch.autograd.grad(distance.sum(), x, create_graph=True))

    work = Workload(field, points, points, points, ())
    steps = {
        "by hand": work.step(by_hand),
        "purepen": work.step(lambda: purepen.gradient_loss(field, None, points, loss=loss)[0]),
    }
    check_agreement("eikonal", {contender: step() for contender, step in steps.items()})
    times, (theirs, own) = (
        settings.time(dict(steps)),
        (peak_bytes(s, settings.device) for s in steps.values()),
    )
    speed = Ratio.of(times["by hand"], times["purepen"])
    print_table(
        "gradient_loss", [{"workload": "eikonal", "speed": speed, "peak memory": f"{own / theirs:.2f}"}]
    )


def chunks(settings: Settings) -> None:
    rows = []
    for name in settings.among("resnet", "resnet_gn"):
        work = Workload.named(name, settings.device)
        larger = Workload.named(name, settings.device, (10 * len(work.real), *work.real.shape[1:]))
        size = len(work.real) // 8
        steps = {"textbook": textbook(work), "chunks": ours(work, chunk_size=size)}
        check_agreement(name, {contender: step() for contender, step in steps.items()})
        steps["larger"] = ours(larger, chunk_size=size)
        times = settings.time(dict(steps))
        peaks = {contender: peak_bytes(step, settings.device) for contender, step in steps.items()}
        rows.append(
            {
                "workload": name,
                "speed": Ratio.of(times["textbook"], times["chunks"]),
                "peak memory": f"{peaks['chunks'] / peaks['textbook']:.2f}",
                "time at ten times the batch": Ratio.of(times["larger"], times["chunks"]),
                "its peak memory": f"{peaks['larger'] / peaks['chunks']:.2f}",
            }
        )
    print_table("Eight chunks against the textbook", rows)


def per_sample(settings: Settings) -> None:
    rows = []
    for name in settings.among("tiny", "dcgan"):
        work = Workload.named(name, settings.device)
        steps = {
            "loop": functools.partial(_loop, work),
            "per_sample_grads": functools.partial(_per_sample, work),
        }
        check_agreement(name, {contender: step() for contender, step in steps.items()})
        times = settings.time(dict(steps))
        rows.append(
            {"workload": name, "speed against a loop": Ratio.of(times["loop"], times["per_sample_grads"])}
        )
    print_table("per_sample_grads", rows)


def _loop(work: Workload) -> list[Tensor]:
    parameters, found = list(work.critic.parameters()), []
    for one in zip(work.real.split(1), work.fake.split(1), work.alpha.split(1), strict=True):
        value = textbook_penalty(work.critic, *one, attends=False)
        found.append(torch.autograd.grad(value, parameters, materialize_grads=True))
    return [torch.stack(gradients) for gradients in zip(*found, strict=True)]


def _per_sample(work: Workload) -> list[Tensor]:
    return list(purepen.per_sample_grads(work.critic, None, work.real, work.fake, alpha=work.alpha).values())
