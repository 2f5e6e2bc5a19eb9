"""Fills in [MASK] with BERT's real weights. The model is plain JAX, and one line speeds it up."""

import argparse
import json
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from weights import load_weights, model_file

import jaxplay

Params = Mapping[str, jax.Array]


def load(model: str) -> tuple[Params, int]:
    """The weights, under PyTorch's present names, and the number of heads."""
    heads = json.loads(model_file(model, "config.json").read_text())["num_attention_heads"]
    weights = load_weights(model).items()
    return {n.replace("gamma", "weight").replace("beta", "bias"): x for n, x in weights}, heads


def logits(params: Params, heads: int, tokens: jax.Array, present: jax.Array) -> jax.Array:
    def dense(name: str, x: jax.Array) -> jax.Array:
        return x @ params[f"{name}.weight"].T + params[f"{name}.bias"]

    def norm(name: str, x: jax.Array) -> jax.Array:
        x = jax.nn.standardize(x, epsilon=1e-12)
        return x * params[f"{name}.LayerNorm.weight"] + params[f"{name}.LayerNorm.bias"]

    def attention(name: str, x: jax.Array) -> jax.Array:
        parts = (dense(f"{name}.{part}", x) for part in ("query", "key", "value"))
        q, k, v = (part.reshape(*tokens.shape, heads, -1) for part in parts)
        scores = jnp.einsum("btnh,bsnh->bnts", q, k) / np.sqrt(q.shape[-1])
        weights = jax.nn.softmax(jnp.where(present[:, None, None], scores, -1e9))
        return jnp.einsum("bnts,bsnh->btnh", weights, v).reshape(x.shape)

    words, places, kinds = (
        params[f"bert.embeddings.{name}_embeddings.weight"]
        for name in ("word", "position", "token_type")
    )
    x = norm("bert.embeddings", words[tokens] + places[: tokens.shape[1]] + kinds[0])
    for number in range(sum(name.endswith("query.bias") for name in params)):
        name = f"bert.encoder.layer.{number}"
        with jax.named_scope(f"layer_{number}"):
            attended = attention(f"{name}.attention.self", x)
            x = norm(
                f"{name}.attention.output", x + dense(f"{name}.attention.output.dense", attended)
            )
            hidden = jax.nn.gelu(dense(f"{name}.intermediate.dense", x), approximate=False)
            x = norm(f"{name}.output", x + dense(f"{name}.output.dense", hidden))
    x = jax.nn.gelu(dense("cls.predictions.transform.dense", x), approximate=False)
    return norm("cls.predictions.transform", x) @ words.T + params["cls.predictions.bias"]


fast_logits = jaxplay.accelerate(logits)


def main() -> None:
    from tokenizers import Tokenizer

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sentences", nargs="*", default=["The capital of France is [MASK]."])
    parser.add_argument(
        "--model", default="google-bert/bert-base-uncased", help="a name or a folder"
    )
    parser.add_argument("--explain", action="store_true", help="show where each layer runs")
    options = parser.parse_args()
    tokenizer = Tokenizer.from_file(str(model_file(options.model, "tokenizer.json")))
    tokenizer.enable_padding()
    if hasattr(tokenizer, "compile"):  # From tokenizers 1.0 on.
        tokenizer = tokenizer.compile()
    encoded = tokenizer.encode_batch(options.sentences)
    tokens = np.array([each.ids for each in encoded])
    present = np.array([each.attention_mask for each in encoded], bool)
    params, heads = load(options.model)
    if tokens.shape[1] > (most := len(params["bert.embeddings.position_embeddings.weight"])):
        parser.error(f"a sentence has {tokens.shape[1]} tokens, and the model has {most} positions")

    if options.explain:
        print(jaxplay.explain(fast_logits, params, heads, tokens, present), end="\n\n")
    guesses = np.asarray(fast_logits(params, heads, tokens, present).argmax(-1))
    filled = np.where(tokens == tokenizer.token_to_id("[MASK]"), guesses, tokens)
    print(*tokenizer.decode_batch(filled.tolist()), sep="\n")


if __name__ == "__main__":
    main()
