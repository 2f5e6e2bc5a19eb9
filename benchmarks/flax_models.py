"""Models as Flax's users write them, with no word of jaxplay. Activations are bfloat16."""

import dataclasses
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.models import cross_entropy, random_data, random_parameter

NARROW = {"dtype": jnp.bfloat16}


class Block(nn.Module):
    attention_fn: Callable[..., jax.Array] = nn.dot_product_attention

    @nn.compact
    def __call__(self, x: jax.Array, mask: jax.Array | None = None) -> jax.Array:
        width = x.shape[-1]
        attention = nn.MultiHeadAttention(width // 64, attention_fn=self.attention_fn, **NARROW)
        x += attention(nn.LayerNorm(**NARROW)(x), mask=mask)
        hidden = nn.gelu(nn.Dense(4 * width, **NARROW)(nn.LayerNorm(**NARROW)(x)))
        return x + nn.Dense(width, **NARROW)(hidden)


class Gpt2(nn.Module):
    depth: int = 12
    causal_attention: Callable[..., jax.Array] | None = None  # For a twin that is ported by hand.

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        embedding, length = nn.Embed(50304, 768, **NARROW), tokens.shape[1]
        x = embedding(tokens) + nn.Embed(length, 768, **NARROW)(jnp.arange(length))[None]
        mask = None if self.causal_attention else nn.make_causal_mask(tokens)
        for _ in range(self.depth):
            x = Block(self.causal_attention or nn.dot_product_attention)(x, mask)
        return cross_entropy(embedding.attend(nn.LayerNorm(**NARROW)(x)), jnp.roll(tokens, -1, 1))


class Vit(nn.Module):
    """ViT-B/16."""

    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        x = nn.Conv(768, (16, 16), 16, "VALID", **NARROW)(images).reshape(len(images), -1, 768)
        x = jnp.pad(x, [(0, 0), (1, 0), (0, 0)])  # The class token.
        x += nn.Embed(x.shape[1], 768, **NARROW)(jnp.arange(x.shape[1]))[None]
        for _ in range(12):
            x = Block()(x)
        logits = nn.Dense(1000, **NARROW)(nn.LayerNorm(**NARROW)(x[:, 0]))
        return cross_entropy(logits, jnp.arange(len(images)))


class Residual(nn.Module):
    width: int
    attends: bool

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        y = x
        for _ in range(2):
            y = nn.Conv(self.width, (3, 3), **NARROW)(nn.silu(nn.GroupNorm(**NARROW)(y)))
        x = y + (x if x.shape == y.shape else nn.Dense(self.width, **NARROW)(x))
        return Block()(x.reshape(len(x), -1, self.width)).reshape(x.shape) if self.attends else x


class UNet(nn.Module):
    """A latent diffusion model of three levels, with attention at the lower two."""

    @nn.compact
    def __call__(self, latents: jax.Array) -> jax.Array:
        x, skips = nn.Conv(320, (3, 3), **NARROW)(latents), []
        for width in (320, 640):
            skips.append(Residual(width, width > 320)(x))
            x = nn.Conv(width, (3, 3), 2, **NARROW)(skips[-1])
        x = Residual(640, True)(x)
        for width in (640, 320):
            x = jnp.concatenate([x.repeat(2, 1).repeat(2, 2), skips.pop()], -1)
            x = Residual(width, width > 320)(x)
        return jnp.mean((nn.Dense(4, **NARROW)(x) - jnp.roll(latents, 1, 1)) ** 2)


@dataclasses.dataclass(frozen=True)
class FlaxModel:
    module: nn.Module  # It gives the loss.
    batch: tuple[int, ...]
    tokens: bool = False

    def data(self) -> np.ndarray:
        return random_data(self.batch, self.tokens)

    def initialise(self) -> Any:
        shapes = jax.eval_shape(self.module.init, jax.random.key(0), self.data())
        generator = np.random.default_rng(1)

        def drawn(path: tuple[Any, ...], x: jax.ShapeDtypeStruct) -> np.ndarray:
            return random_parameter(x.shape, generator) + np.float32(path[-1].key == "scale")

        return jax.tree.map_with_path(drawn, shapes)


FLAX_MODELS = {
    "flax-gpt2-2k": FlaxModel(Gpt2(), (8, 2048), tokens=True),
    "flax-vit-b16": FlaxModel(Vit(), (128, 224, 224, 3)),
    "flax-unet": FlaxModel(UNet(), (32, 64, 64, 4)),
}
