"""R1 through one long attention layer: the Triton kernel against the blocks, the textbook and no penalty."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from unittest import mock

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import purepen
from bench.harness import Ratio, Settings, Workload, distance, milliseconds, print_table
from purepen._cli.measure import peak_bytes, textbook_penalty
from purepen._torch.rules.attention import fused

ROWS = [
    *((tokens, 128, torch.bfloat16) for tokens in (2048, 8192, 32768)),
    (8192, 64, torch.bfloat16),
    (8192, 128, torch.float16),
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
    is_real = settings.device.type == "cuda"
    rows = ROWS if is_real else [(300, 32, torch.float32)]
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "The Triton kernel")
        print_table("R1 through long attention", (_measure(settings, *row) for row in rows))
        alone = [row for row in rows if row[0] == 8192] if is_real else rows
        print_table("The second derivative alone", (_measure_alone(settings, *row) for row in alone))


@contextlib.contextmanager
def _without_kernel() -> Iterator[None]:
    with mock.patch.object(fused, "_has_triton", return_value=False):
        yield


def _measure(settings: Settings, tokens: int, width: int, dtype: torch.dtype) -> dict[str, object]:
    torch.manual_seed(0)
    critic, x = Attending(width).to(settings.device), torch.randn(1, tokens, 16, device=settings.device)

    def step(loss: Callable[[], Tensor]) -> Callable[[], list[Tensor]]:
        autocast = torch.autocast(settings.device.type, dtype) if dtype.itemsize == 2 else lambda fn: fn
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
        "purepen": milliseconds(own),
        "speed against the blocks": Ratio.of(times["blocks"], own),
        "against the textbook": Ratio.of(times["textbook"], own) if "textbook" in times else "",
        "in ordinary steps": Ratio.of(own, times["ordinary"]),
        "peak": f"{peak_bytes(ours, settings.device) / 2**20:,.0f} MiB",
        "error": f"{error:.0e}",
    }


def _measure_alone(settings: Settings, tokens: int, width: int, dtype: torch.dtype) -> dict[str, object]:
    """With 2,048 channels over all heads. A pass from the gradients to the operands runs nothing else."""
    shape = 1, 2048 // width if settings.device.type == "cuda" else 2, tokens, width
    q, k, v, g, *tangents = (
        torch.randn(shape, dtype=dtype, device=settings.device, requires_grad=True) for _ in range(7)
    )

    def second(mask: Tensor | None = None, *, is_causal: bool = False) -> Callable[[], object]:
        output = F.scaled_dot_product_attention(q, k, v, mask, is_causal=is_causal)
        first = purepen.autograd.grad(output, (q, k, v), g, create_graph=True)
        return lambda: torch.autograd.grad(first, (q, k, v, g), tangents, retain_graph=True)

    padding = (torch.arange(tokens, device=settings.device) < 0.9 * tokens)[None, None, None]
    times = settings.time({"no mask": second(), "causal": second(is_causal=True), "padding": second(padding)})
    heads = f"{shape[1]} of {width}, {str(dtype).removeprefix('torch.')}"
    return {"tokens": f"{tokens:,}", "heads": heads} | {name: milliseconds(times[name]) for name in times}
