"""The figures in docs/large-models.md that need a pretrained model: run with `-m download -s`."""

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

    def error(**options):
        found = gradient(second_derivative="difference", **options)
        return ((found - exact).norm() / exact.norm()).item()

    exact, kernel = gradient(), opaque(F.scaled_dot_product_attention)
    monkeypatch.setattr(F, "scaled_dot_product_attention", lambda q, k, v, **_: kernel(q, k, v))
    print(f"float32: {(single := error()):.2%}")
    assert single < 0.01
    try:
        print(f"bfloat16: {(half := error(half=True)):.0%}")
    except purepen.UnsupportedCritic:
        print("bfloat16: refused")
    else:
        assert half < 0.2
