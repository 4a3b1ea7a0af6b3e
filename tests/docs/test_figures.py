"""The figures in docs/transformers.md that need a pretrained model: run with `-m download -s`."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import purepen
from tests.kernels import opaque
from tests.torch.critics.harness import Net


@pytest.mark.download
def test_the_difference_around_a_pretrained_networks_attention(monkeypatch):
    from transformers import AutoModel

    def run(net, x):
        return net.head(net.backbone(pixel_values=x).pooler_output)

    torch.manual_seed(0)
    backbone = AutoModel.from_pretrained("facebook/dinov2-small")
    critic, real = Net(run, backbone=backbone, head=nn.Linear(384, 1)).eval(), torch.randn(2, 3, 56, 56)

    def gradient(*, half=False, **options):
        with torch.autocast(real.device.type, torch.bfloat16, enabled=half):
            _, grads = purepen.value_and_grad(critic, None, real, kind="r1", **options)
        return torch.cat([grad.flatten() for grad in grads.values()]).double()

    exact, exact_in_half = gradient(), gradient(half=True)
    kernel = opaque(F.scaled_dot_product_attention)
    monkeypatch.setattr(F, "scaled_dot_product_attention", lambda q, k, v, **_: kernel(q, k, v))
    estimates = [gradient(half=half, second_derivative="difference") for half in (False, True)]
    single, half, rounding = (
        ((found - exact).norm() / exact.norm()).item() for found in (*estimates, exact_in_half)
    )

    print(f"float32: difference {single:.3%}; bfloat16: difference {half:.0%}, exact {rounding:.0%}")
    assert single < 0.01
    assert half < 0.5
