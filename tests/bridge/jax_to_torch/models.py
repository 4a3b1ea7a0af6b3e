"""A critic from each library, with as many of its layers as fit. Each takes 8 × 8 × 3 images and labels."""

import equinox as eqx
import flax.linen as linen
import jax
import jax.numpy as jnp
from flax import nnx


class Linen(linen.Module):
    dtype: object = None

    @linen.compact
    def __call__(self, x, labels):
        x = linen.relu(linen.Conv(4, (3, 3), 2, dtype=self.dtype)(x))
        x = linen.GroupNorm(2)(linen.ConvTranspose(4, (2, 2), (2, 2))(x))
        x = linen.max_pool(x, (2, 2), (2, 2)) + linen.avg_pool(x, (3, 3), (2, 2), "SAME", False)
        x = linen.PReLU()(linen.InstanceNorm()(linen.ConvLocal(4, (2, 2), padding="CIRCULAR")(x)))
        x = linen.BatchNorm(use_running_average=True)(jax.image.resize(x, (len(x), 3, 2, 4), "bilinear"))
        x = linen.LayerNorm()(x.reshape(len(x), 6, 4))
        x = x + linen.MultiHeadDotProductAttention(2, dtype=self.dtype)(x)
        x = linen.Bidirectional(linen.RNN(linen.GRUCell(2)), linen.RNN(linen.OptimizedLSTMCell(2)))(x)
        x = linen.SpectralNorm(linen.Dense(4))(linen.RMSNorm()(x), update_stats=False)
        x = linen.gelu(linen.WeightNorm(linen.Dense(4))(x), approximate=False)
        x = linen.Dropout(0.2, deterministic=False)(x) + jnp.abs(jnp.fft.fft(x))
        return linen.DenseGeneral(1, (1, 2))(x * linen.Embed(3, 4)(labels)[:, None])


def of_linen(dtype=None):
    model = Linen(dtype)
    variables = jax.jit(model.init)(jax.random.key(0), jnp.ones((1, 8, 8, 3)), jnp.zeros(1, int))

    def critic(params, x, labels):
        return model.apply({**variables, "params": params}, x, labels, rngs={"dropout": jax.random.key(1)})

    return critic, variables["params"]


class Nnx(nnx.Module):
    def __init__(self, rngs):
        self.conv = nnx.Conv(3, 4, (3, 3), 2, padding="REFLECT", rngs=rngs)
        self.norm, self.drop = nnx.BatchNorm(4, rngs=rngs), nnx.Dropout(0.2, rngs=rngs)
        self.attend = nnx.MultiHeadAttention(2, 4, decode=False, rngs=rngs)
        self.cell = nnx.RNN(nnx.LSTMCell(4, 4, rngs=rngs))
        self.embed, self.out = nnx.Embed(3, 4, rngs=rngs), nnx.Einsum("btf,fo->bo", (4, 1), rngs=rngs)

    def __call__(self, x, labels):
        x = self.drop(nnx.softplus(self.norm(self.conv(x)))).reshape(len(x), 16, 4)[:, ::3]
        return self.out(self.cell(x + self.attend(x)) * self.embed(labels)[:, None])


def of_nnx():
    return Nnx(nnx.Rngs(0)), None


class Equinox(eqx.Module):
    layers: eqx.nn.Sequential
    attend: eqx.nn.MultiheadAttention
    rotate: eqx.nn.RotaryPositionalEmbedding
    cell: eqx.nn.GRUCell
    embed: eqx.nn.Embedding
    out: eqx.nn.MLP

    def __init__(self, key):
        keys, nn = iter(jax.random.split(key, 8)), eqx.nn
        self.layers = nn.Sequential(
            [
                nn.Conv2d(3, 4, 3, padding=1, padding_mode="REPLICATE", key=next(keys)),
                *(
                    nn.GroupNorm(2, 4),
                    nn.Lambda(nn.PReLU()),
                    nn.MaxPool2d(3, 2, use_ceil=True),
                    nn.Dropout(0.2),
                ),
                nn.ConvTranspose2d(4, 4, 2, 2, key=next(keys)),
                *(nn.AvgPool2d(2, 1), nn.AdaptiveMaxPool2d((3, 2)), nn.RMSNorm((4, 3, 2))),
            ]
        )
        self.attend, self.rotate = (
            nn.MultiheadAttention(2, 4, key=next(keys)),
            nn.RotaryPositionalEmbedding(4),
        )
        self.cell, self.embed = nn.GRUCell(4, 4, key=next(keys)), nn.Embedding(3, 4, key=next(keys))
        self.out = nn.MLP(4, "scalar", 4, 1, jax.nn.silu, key=next(keys))

    def __call__(self, x, label):
        x = self.rotate(self.layers(x.T, key=jax.random.key(1)).reshape(4, 6).T)
        x = x + self.attend(x, x, x)
        return self.out(jax.lax.scan(lambda h, row: (self.cell(row, h), None), self.embed(label), x)[0])


def of_equinox():
    return lambda model, *data: jax.vmap(model)(*data), Equinox(jax.random.key(0))


MODELS = {"Linen": of_linen, "NNX": of_nnx, "Equinox": of_equinox}
