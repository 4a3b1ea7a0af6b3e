"""Pretrained backbones with a small head. These download their weights: run with `-m download`."""

import pytest
import torch
from torch import nn

import purepen
from tests.torch.critics.harness import Net


@pytest.mark.download
@pytest.mark.parametrize(
    ("name", "width", "side"), [("microsoft/resnet-50", 2048, 32), ("facebook/dinov2-small", 384, 28)]
)
def test_torch_and_jax_agree(name, width, side):
    from transformers import AutoModel

    def run(net, x):
        return net.head(net.backbone(pixel_values=x).pooler_output.flatten(1))

    head = nn.Sequential(nn.Linear(width, 8), nn.LeakyReLU(0.2), nn.Linear(8, 1))
    critic = Net(run, backbone=AutoModel.from_pretrained(name), head=head).eval()
    real, fake = torch.randn(2, 2, 3, side, side)
    before = {key: tensor.clone() for key, tensor in critic.state_dict().items()}

    report = purepen.crosscheck(critic, None, real, fake)

    print(report)
    assert report.ok, report
    assert len(report.rows) == 2 + len(list(critic.parameters()))
    torch.testing.assert_close(critic.state_dict(), before, rtol=0, atol=0)
