"""The figures in docs/transformers.md that need a pretrained model: run with `-m download -s`."""

import pytest
import torch
from torch import nn

import purepen
from tests.torch.critics.harness import Net


@pytest.mark.download
def test_the_difference_on_a_pretrained_network_is_close_in_float32_alone():
    from transformers import AutoModel

    def run(net, x):
        return net.head(net.backbone(pixel_values=x).pooler_output)

    torch.manual_seed(0)
    backbone = AutoModel.from_pretrained("facebook/dinov2-small")
    critic, real = Net(run, backbone=backbone, head=nn.Linear(384, 1)).eval(), torch.randn(2, 3, 56, 56)

    def gradient(second_derivative, *, half):
        with torch.autocast(real.device.type, torch.bfloat16, enabled=half):
            _, grads = purepen.value_and_grad(
                critic, None, real, kind="r1", second_derivative=second_derivative
            )
        return torch.cat([grad.flatten() for grad in grads.values()]).double()

    exact = gradient("exact", half=False)
    in_float32, exact_in_half, in_half = (
        ((gradient(method, half=half) - exact).norm() / exact.norm()).item()
        for method, half in (("difference", False), ("exact", True), ("difference", True))
    )

    print(
        f"float32: difference {in_float32:.2%}; bfloat16: difference {in_half:.0%}, exact {exact_in_half:.0%}"
    )
    assert in_float32 < 0.01
    assert in_half > exact_in_half > 0.03
