"""Generates text with GPT-2's real weights, and a key-value cache."""

import argparse
import functools
import json
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from weights import load_weights, model_file

import jaxplay

Params = dict[str, Any]
Cache = list[tuple[jax.Array, jax.Array]]


def load(model: str) -> tuple[Params, dict[str, Any]]:
    weights = {name.removeprefix("transformer."): x for name, x in load_weights(model).items()}
    params = {name: x for name, x in weights.items() if not name.endswith(".attn.bias")}
    return jax.device_put(params), json.loads(model_file(model, "config.json").read_text())


def empty_cache(config: dict[str, Any], batch: int, length: int, dtype: Any) -> Cache:
    shape = (batch, length, config["n_head"], config["n_embd"] // config["n_head"])
    return [(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype)) for _ in range(config["n_layer"])]


def forward(params: Params, tokens: jax.Array, cache: Cache, start: Any) -> tuple[jax.Array, Cache]:
    """The logits for `tokens`, which stand from position `start` on. The cache sets the type."""
    dtype = cache[0][0].dtype

    def affine(name: str, x: jax.Array) -> jax.Array:
        product = x.astype(dtype) @ params[f"{name}.weight"].astype(dtype)
        return product + params[f"{name}.bias"].astype(dtype)[None, None]

    def norm(name: str, x: jax.Array) -> jax.Array:
        scaled = jax.nn.standardize(x, epsilon=1e-5) * params[f"{name}.weight"][None, None]
        return scaled + params[f"{name}.bias"][None, None]

    positions = start + jnp.arange(tokens.shape[1])[None]
    x = (params["wte.weight"][tokens] + params["wpe.weight"][positions]).astype(np.float32)
    updated = []
    for layer, (keys, values) in enumerate(cache):
        name = f"h.{layer}"
        heads = affine(f"{name}.attn.c_attn", norm(f"{name}.ln_1", x))
        q, k, v = jnp.split(heads.reshape(*tokens.shape, -1, keys.shape[-1]), 3, axis=2)
        keys = jax.lax.dynamic_update_slice_in_dim(keys, k, start, axis=1)
        values = jax.lax.dynamic_update_slice_in_dim(values, v, start, axis=1)
        updated.append((keys, values))
        # The offset hides the part of the cache that is still empty, and the kernels skip it.
        out = jaxplay.dot_product_attention(q, keys, values, is_causal=True, query_offset=start)
        x += affine(f"{name}.attn.c_proj", out.reshape(x.shape))
        hidden = jax.nn.gelu(affine(f"{name}.mlp.c_fc", norm(f"{name}.ln_2", x)))
        x += affine(f"{name}.mlp.c_proj", hidden)
    return norm("ln_f", x) @ params["wte.weight"].T, updated


@functools.partial(jax.jit, static_argnames="temperature")
def generate(
    params: Params, prompt: jax.Array, cache: Cache, key: jax.Array, temperature: float
) -> jax.Array:
    """Continues the prompt to the cache's length."""

    def pick(logits: jax.Array, position: Any) -> jax.Array:
        if temperature == 0:
            return logits[:, -1].argmax(-1)
        return jax.random.categorical(
            jax.random.fold_in(key, position), logits[:, -1] / temperature
        )

    def step(carry: Any, position: jax.Array) -> tuple[Any, jax.Array]:
        token, cache = carry
        logits, cache = forward(params, token[:, None], cache, position)
        return (pick(logits, position), cache), token

    logits, cache = forward(params, prompt, cache, 0)
    positions = jnp.arange(prompt.shape[1], cache[0][0].shape[1])
    return jax.lax.scan(step, (pick(logits, 0), cache), positions)[1].T


def main() -> None:
    from tokenizers import Tokenizer

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="The fastest way to learn is")
    parser.add_argument("--model", default="openai-community/gpt2", help="a name or a folder")
    parser.add_argument("--tokens", type=int, default=40, help="how many to add")
    parser.add_argument("--temperature", type=float, default=0.8, help="0 takes the likeliest")
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], default="float32")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if options.tokens < 1 or not options.temperature >= 0:
        parser.error("--tokens must be at least 1, and --temperature at least 0")

    tokenizer = Tokenizer.from_file(str(model_file(options.model, "tokenizer.json")))
    if hasattr(tokenizer, "compile"):  # From tokenizers 1.0 on. transformers still needs 0.x.
        tokenizer = tokenizer.compile()
    params, config = load(options.model)
    prompt = tokenizer.encode(options.prompt).ids or [config["bos_token_id"]]
    length = len(prompt) + options.tokens
    if length > config["n_positions"]:
        parser.error(f"prompt and text make {length} tokens; the model has {config['n_positions']}")
    cache, key = empty_cache(config, 1, length, options.dtype), jax.random.key(options.seed)
    tokens = generate(params, np.array([prompt]), cache, key, options.temperature)
    print(tokenizer.decode(prompt + tokens[0].tolist()))


if __name__ == "__main__":
    main()
