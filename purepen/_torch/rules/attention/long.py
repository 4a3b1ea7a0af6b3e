"""Attention as one autograd Function, whose backward is the same Function at the next derivative."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from purepen._torch.arrays import Argument, Context
from purepen._torch.compat import private
from purepen._torch.random.generators import Position, rewound
from purepen._torch.rules.attention import fused, spelled_out
from purepen._torch.rules.attention.blocks import Blocks
from purepen._torch.rules.attention.launch import launch
from purepen._torch.rules.common import in_front
from purepen._torch.rules.rule import vjp
from purepen._torch.settings import NO_CHANGE, attention_kernels, autocast_off


class Attention:
    """What the derivatives of one call share: the `start` of its draws, or the graph of its fused kernel."""

    def __init__(self, blocks: Blocks, start: Position | None, *, learns_mask: bool) -> None:
        self.blocks, self.learns_mask, self._start = blocks, learns_mask, start
        self._graph: tuple[Tensor, list[Tensor]] | None = None
        self.known: Argument = None
        """The first derivative, where torch's own node has just computed it."""
        self.saved: Sequence[Tensor] = ()
        """The node's output and `lse`. They are here only on their way to autograd's keeping, or back."""

    def derivative(
        self, order: int, q: Tensor, k: Tensor, v: Tensor, mask: Argument, *rest: Tensor
    ) -> Argument:
        """`rest` holds the cotangents of each lower derivative's results."""
        if (known := self.known) is not None:
            self.known = None
            return [gradient.detach() for gradient in known]
        with autocast_off(q.device), rewound(q.device, self._start) if order and self._start else NO_CHANGE:
            if order == 2:
                return self._second(q, k, v, mask, *rest)
            if not self._fuse(q, k, v, mask):
                if order == 0:
                    return [self.blocks.output(q, k, v, mask).to(q.dtype)]
                return self.blocks.first(q, k, v, mask, *rest, learns_mask=self.learns_mask)
            assert self._graph is not None
            output, inputs = self._graph
            if order == 0:
                return [output.clone()]  # which the critic may overwrite
            return private.gradients([output], inputs, rest, keep=True, record=False)

    def by_autograd(self, order: int, *tensors: Tensor) -> Argument:
        """`derivative`, on the whole matrix, differentiable any number of times."""
        if order:
            given = self.arity(order - 1)
            return _pulled(
                functools.partial(self.by_autograd, order - 1), self, tensors[:given], tensors[given:]
            )
        blocks = self.blocks
        with rewound(tensors[0].device, self._start) if self._start else NO_CHANGE:
            dropout = blocks.dropped if blocks.dropout_p else None
            first_query = blocks.reach if blocks.is_causal else None
            options = {"scale": blocks.scale, "first_query": first_query, "dropout": dropout}
            return (spelled_out.attention(*tensors, **options),)  # type: ignore[arg-type]

    def arity(self, order: int) -> int:
        return (4, 5, 8 + self.learns_mask)[order]

    def _second(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, *rest: Tensor) -> list[Tensor]:
        blocks = self.blocks
        variant = None if self.learns_mask else fused.variant_for(blocks, q, v, mask)
        # A finite mask may round away the sums of some causal rows. A node's are `saved` only if it has not.
        may_lack_sums = blocks.is_causal and mask is not None and mask.is_floating_point() and not self.saved
        if not variant or may_lack_sums or not fused.is_trusted(q.device, variant):
            return blocks.second(q, k, v, mask, *rest)
        return launch(variant, blocks, self.saved or self._forward(q, k, v, mask), q, k, v, mask, *rest)

    def _forward(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Sequence[Tensor]:
        """The output and `lse`."""
        if not self._fuse(q, k, v, mask):
            return self.blocks.output_and_lse(q, k, v, mask)
        assert self._graph is not None
        node: private.Node = (output := self._graph[0]).grad_fn
        while "Attention" not in node.name():  # past views, and the cut of a padded head
            node = node.next_functions[0][0]
        return output.detach(), saved_lse(node, q.shape[-2]).reshape(q.shape[:-1])

    def _fuse(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> bool:
        """Run the device's own kernel under autograd, if it has one and that has not been done."""
        if self._graph is not None and self._graph[1][0].shape == q.shape:
            return True
        # The kernels' dropout cannot be repeated, and they would keep a whole mask again as floats.
        is_padding = mask is not None and mask.dtype == torch.bool and mask.shape[-2] == 1
        if (
            self.blocks.dropout_p
            or self.blocks.reach
            or not (mask is None or (is_padding and not self.blocks.is_causal))
        ):
            return False
        # torch caches cuDNN's backward plan by the layouts of q, k and v, and reuses it for a cotangent of
        # any layout. This graph gets cotangents from both backward passes, laid out differently.
        kernels = {*attention_kernels(), SDPBackend.MATH} - {SDPBackend.CUDNN_ATTENTION}
        with torch.enable_grad(), sdpa_kernel(list(kernels)):
            inputs = [tensor.detach().requires_grad_() for tensor in (q, k, v)]
            unseeing = None if mask is None else ~mask.any(-1, keepdim=True)
            masks = [] if mask is None or unseeing is None else [mask | unseeing]
            operands: Argument = [_as_heads(tensor, q) for tensor in (*inputs, *masks)]
            options: Argument = {"is_causal": self.blocks.is_causal, "scale": self.blocks.scale}
            fits_grid = max(operands[0].shape[:2]) <= 65_535  # CUDA's limit on the batch, and on the heads
            if not (fits_grid and private.has_fused_attention(*operands, **options)):
                return False
            output = F.scaled_dot_product_attention(*operands, **options).reshape(*q.shape[:-1], -1)
            self._graph = output if unseeing is None else output.masked_fill(unseeing, 0), inputs
        return True


def attention(
    kind: type[Attention], blocks: Blocks, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None
) -> Tensor:
    learns_mask = mask is not None and mask.is_floating_point() and _may_learn(mask)
    start = Position(q.device) if blocks.dropout_p else None
    return PurepenAttention.apply(kind(blocks, start, learns_mask=learns_mask), 0, q, k, v, mask)[0]


class PurepenAttention(torch.autograd.Function):
    @staticmethod
    def forward(attention: Attention, order: int, *tensors: Tensor) -> tuple[Tensor, ...]:
        found = attention.derivative(order, *tensors)
        likes = _differentiable(attention, tensors) if order else tensors
        return tuple(result.to(like.dtype) for result, like in zip(found, likes, strict=False))

    @staticmethod
    def setup_context(ctx: Context, inputs: tuple[Argument, ...], output: object) -> None:
        ctx.attention, ctx.order, *tensors = inputs
        saved, ctx.attention.saved, ctx.count = ctx.attention.saved, (), len(tensors)
        ctx.save_for_backward(*tensors, *saved)

    @staticmethod
    def backward(ctx: Context, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
        attention, kept = ctx.attention, ctx.saved_tensors
        tensors = kept[: ctx.count]
        if any(map(private.is_batched_cotangent, cotangents)):  # of `is_grads_batched`
            spelled, wanted = functools.partial(attention.by_autograd, ctx.order), ctx.needs_input_grad[2:]
            return None, None, *vjp(spelled, tensors, wanted, cotangents)
        if ctx.order < 2:
            attention.saved = kept[ctx.count :]
            found = private.apply(PurepenAttention, attention, ctx.order + 1, *tensors, *cotangents)
        else:
            found = _pulled(functools.partial(attention.by_autograd, 2), attention, tensors, cotangents)
        return None, None, *found[:3], *([] if attention.learns_mask else [None]), *found[3:]

    @staticmethod
    def vmap(info: Argument, in_dims: tuple[Argument, ...], *inputs: Argument) -> tuple[Argument, int]:
        """The mapped axis is one more batch axis."""
        mapped = map(functools.partial(in_front, info.batch_size), inputs[2:], in_dims[2:])
        return PurepenAttention.apply(*inputs[:2], *mapped), 0


def saved_lse(node: private.Node, queries: int) -> Tensor:
    """The log of each row's sum, as (batch, heads, queries), from a fused kernel's node.

    cuDNN's has one more axis. The efficient kernel's has another name, and is padded to a multiple of 32.
    """
    name = "_saved_log_sumexp" if hasattr(type(node), "_saved_log_sumexp") else "_saved_logsumexp"
    return torch.flatten(getattr(node, name), 2)[..., :queries]


def _may_learn(mask: Tensor) -> bool:
    return mask.requires_grad or private.is_wrapped(mask)


def _differentiable(attention: Attention, tensors: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return tensors if attention.learns_mask else (*tensors[:3], *tensors[4:])


def _pulled(
    fn: Argument, attention: Attention, tensors: tuple[Tensor, ...], cotangents: Argument
) -> Argument:
    def of_differentiable(*chosen: Tensor) -> Argument:
        return fn(*chosen) if attention.learns_mask else fn(*chosen[:3], tensors[3], *chosen[3:])

    return torch.func.vjp(of_differentiable, *_differentiable(attention, tensors))[1](tuple(cotangents))


def _as_heads(tensor: Tensor, q: Tensor) -> Tensor:
    """The tensor with the four axes that the kernels take."""
    batch = q.shape[:-2] or (1,)
    return tensor.expand(*batch, -1, -1).reshape(-1, batch[-1], *tensor.shape[-2:])
