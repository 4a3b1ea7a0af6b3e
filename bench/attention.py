"""R1 through one long attention layer: the Triton kernel against the blocks, the textbook and no penalty."""

import contextlib
import statistics
import warnings
from collections.abc import Callable, Iterator
from unittest import mock

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import purepen
from bench.harness import Ratio, Settings, Workload, distance, print_table
from purepen._cli.measure import peak_bytes, textbook_penalty
from purepen._torch.rules.attention import fused

ROWS = [
    *((tokens, 128, torch.bfloat16) for tokens in (2048, 8192, 32768)),
    (8192, 64, torch.bfloat16),
]
HEADS, TEXTBOOK_AT_MOST = 8, 8192
"""The textbook keeps some ten whole matrices, of 32 GiB each at the next length."""


class Attending(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.qkv, self.head = nn.Linear(16, 3 * HEADS * width), nn.Linear(width, 1)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        return self.head(F.scaled_dot_product_attention(q, k, v).tanh()).sum((1, 2, 3))


def run(settings: Settings) -> None:
    """On a CPU this is a rehearsal, on a short sequence and with no kernel."""
    rows = ROWS if settings.device.type == "cuda" else [(300, 32, torch.float32)]
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "The Triton kernel")
        print_table("R1 through long attention", (_measure(settings, *row) for row in rows))


@contextlib.contextmanager
def _without_kernel() -> Iterator[None]:
    with mock.patch.object(fused, "_has_triton", return_value=False):
        yield


def _measure(settings: Settings, tokens: int, width: int, dtype: torch.dtype) -> dict[str, object]:
    torch.manual_seed(0)
    critic, x = Attending(width).to(settings.device), torch.randn(1, tokens, 16, device=settings.device)

    def step(loss: Callable[[], Tensor]) -> Callable[[], list[Tensor]]:
        autocast = torch.autocast(settings.device.type, torch.bfloat16, dtype == torch.bfloat16)
        return Workload(critic, x, x, x, ()).step(autocast(loss))

    ours = step(lambda: purepen.penalty(critic, None, x, kind="r1"))
    steps = {"purepen": ours, "blocks": _without_kernel()(ours), "ordinary": step(lambda: critic(x).sum())}
    if tokens <= TEXTBOOK_AT_MOST:
        steps["textbook"] = step(lambda: textbook_penalty(critic, x, x, x[:, 0, 0], purepen.Kind.named("r1")))
    if not (error := distance(ours()[1:], steps["blocks"]()[1:])) <= (
        1e-3 if dtype == torch.float32 else 2e-2
    ):
        raise SystemExit(f"At {tokens} tokens, the kernel differs from the blocks by {error:.1e}.")
    times = settings.time(dict(steps))
    own = times["purepen"]
    return {
        "tokens": f"{tokens:,}",
        "heads": f"{HEADS} of {width}, {str(dtype).removeprefix('torch.')}",
        "purepen": f"{statistics.median(own) * 1e3:,.1f} ms",
        "speed against the blocks": Ratio.of(times["blocks"], own),
        "against the textbook": Ratio.of(times["textbook"], own) if "textbook" in times else "",
        "in ordinary steps": Ratio.of(own, times["ordinary"]),
        "peak": f"{peak_bytes(ours, settings.device) / 2**20:,.0f} MiB",
        "error": f"{error:.0e}",
    }
