"""Every critic that works, through the other public functions and options."""

import pytest
import torch
from torch.nn import functional as F

import purepen
from tests.torch.critics.cases import cases_where
from tests.torch.critics.checks import assert_same, check, trained_by_hand, unchanged
from tests.torch.critics.harness import copies, reference, result

pytestmark = pytest.mark.usefixtures("exact_kernels")

WORKING = [pytest.param(row.values[0], id=row.id) for row in cases_where("batch", "yes")]


def those(condition):
    return pytest.mark.parametrize("case", [row for row in WORKING if condition(row.values[0])])


def scores_and_r1(critic, x, args, score):
    x = x.detach().requires_grad_()
    scores = score(critic(x.clone(), *copies(args)))
    (gradient,) = torch.autograd.grad(scores.sum(), x, create_graph=True)
    return scores, gradient.flatten(1).square().sum(1).mean()


@those(lambda case: case.repeatable)
def test_critic_loss_sharing_its_passes(case):
    def score(output):
        return output[0] if case.score else output

    plain, (real, fake, _) = case.critic(plain=True), case.data()
    (on_real, r1), (on_fake, r2) = (scores_and_r1(plain, x, case.args, score) for x in (real, fake))
    loss = F.softplus(-on_real).mean() + F.softplus(on_fake).mean()
    expected = result(loss + 3 * (r1 + r2), plain.parameters())

    critic = case.critic()
    options = {"args": case.args, "score": score, "loss": "logistic", "kind": "r1+r2", "weight": 3}
    with case.expected_warnings():
        value, stats = purepen.critic_loss(critic, None, real, fake, **options)
    assert_same(result(value, critic.parameters()), expected)
    assert_same([stats.buffers, dict(critic.named_buffers())], [dict(plain.named_buffers())] * 2)


@those(lambda case: True)
def test_a_value_for_each_sample(case):
    check(case, "yes", reduction="none")


@those(lambda case: not case.interacts and not case.random)
def test_chunks(case):
    check(case, "yes", chunk_size=2)


@those(lambda case: not case.interacts and not case.random)
def test_per_sample_grads_average_to_the_batch_s(case):
    critic, (real, fake, alpha) = case.critic(), case.data()
    with unchanged(critic, only_state=True):
        grads = purepen.per_sample_grads(
            critic, None, real, fake, alpha=alpha, args=case.args, score=case.score
        )
    assert_same([grad.mean(0) for grad in grads.values()], reference(case, "batch")[1:])


@those(lambda case: case.interacts)
def test_interacting_samples_are_not_split(case):
    critic, (real, fake, _) = case.critic(), case.data()
    with unchanged(critic):
        with pytest.raises(ValueError, match=r"chunk_size.*interact"):
            purepen.penalty(critic, None, real, fake, chunk_size=2)
        with pytest.raises(ValueError, match=r"per_sample_grads.*interact"):
            purepen.per_sample_grads(critic, None, real, fake)


@those(lambda case: True)
def test_a_dict_of_other_tensors_replaces_the_module_s_own(case):
    critic, (real, fake, alpha) = case.critic(), case.data()
    params = {name: tensor.detach().clone() for name, tensor in critic.named_parameters()}
    for tensor in critic.parameters():
        tensor.data.add_(1)
    with unchanged(critic), case.expected_warnings():
        value, grads = purepen.value_and_grad(
            critic, params, real, fake, alpha=alpha, args=case.args, score=case.score
        )
    assert_same([value, *grads.values()], reference(case, "batch"))
    assert_same(list(params.values()), list(trained_by_hand(case).parameters()))
