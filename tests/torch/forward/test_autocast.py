"""Under `vmap` and autocast, each op returns the dtype that it does in an ordinary pass."""

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.nn import functional as F

import purepen
from tests.torch.critics.harness import quietly
from tests.torch.rules.rewrites.harness import replaced


def ones(x, *shape):
    return torch.ones(shape, device=x.device)


OPS = {
    "linear": lambda x: F.linear(x, ones(x, 3, 6), ones(x, 3)),
    "convolution": lambda x: F.conv2d(x, ones(x, 2, 4, 1, 1), ones(x, 2)),
    "prelu": lambda x: F.prelu(x, ones(x, 1) / 4),
    "layer norm": lambda x: F.layer_norm(x, (6,), ones(x, 6), ones(x, 6)),
    "plain layer norm": lambda x: torch.layer_norm(x, (6,)),
    "group norm": lambda x: F.group_norm(x, 2, ones(x, 4), ones(x, 4)),
    "plain group norm": lambda x: F.group_norm(x, 2),
    "rms norm": lambda x: F.rms_norm(x, (6,), ones(x, 6)),
    "instance norm": lambda x: F.instance_norm(x, weight=ones(x, 4)),
    "batch norm": lambda x: F.batch_norm(x, None, None, ones(x, 4), ones(x, 4), True),
    "frozen batch norm": lambda x: F.batch_norm(x, *(ones(x, 4) for _ in range(4))),
    "softmax": lambda x: x.softmax(-1),
    "log_softmax": lambda x: x.log_softmax(-1),
    "cosine": lambda x: F.cosine_similarity(x, x.flip(2)),
    "cdist": lambda x: torch.cdist(x.select(1, 0), x.select(1, 1)),
    "max pool": lambda x: F.max_pool3d(x.unsqueeze(1), 2),
    "adaptive max pool": lambda x: F.adaptive_max_pool3d(x.unsqueeze(1), 2),
    "attention": lambda x: F.scaled_dot_product_attention(x, x, x),
    "bilinear": lambda x: F.bilinear(x.float(), x.float(), ones(x, 2, 6, 6)),
    "renorm": lambda x: x.renorm(2, 0, 1.0),
}
both_dtypes = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])


@both_dtypes
@pytest.mark.parametrize("name", OPS)
def test_in_the_passes_of_a_step(name, dtype, device):
    seen = []

    def critic(w, x):
        seen.append((y := OPS[name]((x * w).to(dtype))).dtype)
        return y.float().sin().flatten(1).sum(1)

    w, (real, fake) = torch.ones(1, requires_grad=True), torch.randn(2, 3, 4, 6, 6)
    with torch.autocast(device.type, torch.bfloat16), quietly():
        critic(w, real)
        purepen.critic_loss(critic, w, real, fake, method="vmap")[0].backward()
    assert len(seen) > 2
    assert set(seen) == {seen[0]}
    assert w.grad.isfinite().all()


@both_dtypes
@pytest.mark.parametrize(
    "name", [name for name in OPS if name not in ("cdist", "attention") and "pool" not in name]
)
def test_with_cudas_lists(name, dtype):
    """They differ from a CPU's. Fake tensors show that without a GPU, for the ops that need no kernel."""
    with FakeTensorMode(), torch.no_grad(), quietly():
        torch.set_autocast_enabled("cuda", True)
        try:
            x = torch.empty(
                2, 3, 4, 6, 6, device="cuda", dtype=dtype if dtype.itemsize > 2 else torch.float16
            )
            assert torch.vmap(replaced(OPS[name]))(x).dtype == OPS[name](x.select(0, 0)).dtype
        finally:
            torch.set_autocast_enabled("cuda", False)
