"""Trains a small byte-level language model whose blocks are convolution and attention."""

import argparse
import contextlib
import json
import logging
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxplay
from jaxplay.backends import cuda

Params = dict[str, Any]
TAPS = 4
HEAD_SIZE = 64

# Small enough for a minute on a CPU, and large enough to occupy a GPU.
DEFAULTS = {
    "cpu": {"width": 128, "layers": 2, "length": 128, "batch": 8, "steps": 400},
    "gpu": {"width": 384, "layers": 4, "length": 512, "batch": 32, "steps": 400},
}


def initialise(width: int, layers: int, seed: int) -> Params:
    generator = np.random.default_rng(seed)

    def weights(*shape: int, gain: float = 1.0) -> np.ndarray:
        fan_in = np.prod(shape[:-1])
        return (generator.standard_normal(shape) * gain / np.sqrt(fan_in)).astype(np.float32)

    def block() -> Params:
        return {
            "conv": weights(TAPS, width, 2 * width),
            "conv_out": weights(width, width, gain=0.5),
            "qkv": weights(width, 3 * width),
            "attention_out": weights(width, width, gain=0.5),
        }

    return {
        "embedding": weights(256, width, gain=16),
        "blocks": [block() for _ in range(layers)],
        "head": weights(width, 256, gain=0.1),
    }


def normalise(x: jax.Array) -> jax.Array:
    return x * jax.lax.rsqrt(jnp.mean(x**2, axis=-1, keepdims=True) + 1e-6)


def predict(params: Params, tokens: jax.Array) -> jax.Array:
    """The logits of each next byte. The causal convolutions also tell attention about order."""
    x = params["embedding"][tokens]
    for block in params["blocks"]:
        mixed = jaxplay.conv(normalise(x), block["conv"], padding="CAUSAL")
        gate, value = jnp.split(mixed, 2, axis=-1)
        x += (jax.nn.silu(gate) * value) @ block["conv_out"]

        heads = (normalise(x) @ block["qkv"]).reshape(*tokens.shape, -1, HEAD_SIZE)
        attended = jaxplay.dot_product_attention(*jnp.split(heads, 3, axis=-2), is_causal=True)
        x += attended.reshape(x.shape) @ block["attention_out"]
    return normalise(x) @ params["head"]


def in_precision(function: Callable[..., Any], dtype: str) -> Callable[..., Any]:
    """The model is written in float32, and `autocast` gives it mixed precision."""
    return function if dtype == "float32" else jaxplay.autocast(function, dtype)


def train(
    params: Params, text: np.ndarray, options: argparse.Namespace
) -> tuple[Params, list[float]]:
    steps = options.steps
    rate = optax.warmup_cosine_decay_schedule(0, 0.4 / options.width, steps // 10, steps)
    optimiser = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(rate, b2=0.95))

    def loss_of(params: Params, tokens: jax.Array) -> jax.Array:
        logits = in_precision(predict, options.dtype)(params, tokens[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

    @jax.jit
    def step(params: Params, state: Any, tokens: jax.Array) -> tuple[Params, Any, jax.Array]:
        moments, scale = state
        loss, gradients = scale.unscale(
            jax.value_and_grad(lambda params: scale.scale(loss_of(params, tokens)))(params)
        )
        scale, finite = scale.update(gradients)
        updates, new_moments = optimiser.update(gradients, moments, params)
        new = optax.apply_updates(params, updates), new_moments
        params, moments = scale.select(finite, new, (params, moments))
        return params, (moments, scale), loss

    generator = np.random.default_rng(options.seed)

    def next_batch() -> np.ndarray:
        starts = generator.integers(len(text) - options.length, size=(options.batch, 1))
        return text[starts + np.arange(options.length + 1)].astype(np.int32)

    # Only float16 has so little range that gradients need scaling.
    scale = jaxplay.LossScale() if options.dtype == "float16" else jaxplay.LossScale(1, factor=1)
    state = optimiser.init(params), scale
    batch = jax.ShapeDtypeStruct((options.batch, options.length + 1), np.int32)
    rows = jaxplay.explain(loss_of, params, batch).rows
    used = ", ".join(sorted({f"{row.op} on {row.backend}" for row in rows}))
    print(f"Compiling, with {used}.", "" if options.why else "--why gives the reasons.", flush=True)
    with showing_back_ends() if options.why else contextlib.nullcontext():
        jax.block_until_ready(step(params, state, next_batch()))

    losses: list[jax.Array] = []
    reported, since = 0, time.perf_counter()
    for done in range(1, steps + 1):
        params, state, loss = step(params, state, next_batch())
        losses.append(loss)
        if done % max(steps // 10, 1) == 0 or done == steps:
            loss.block_until_ready()
            speed = (
                (done - reported) * options.batch * options.length / (time.perf_counter() - since)
            )
            mean = np.mean(jax.device_get(losses[reported:]))
            print(f"step {done:5}/{steps}   loss {mean:.3f}   {speed:12,.0f} tokens/s", flush=True)
            reported, since = done, time.perf_counter()
    return params, [float(loss) for loss in losses]


@contextlib.contextmanager
def showing_back_ends() -> Any:
    """jaxplay logs each choice, with its reasons, at the INFO level."""
    logger, handler = logging.getLogger("jaxplay"), logging.StreamHandler(sys.stdout)
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(logging.NOTSET)


def sample(params: Params, prompt: np.ndarray, options: argparse.Namespace) -> str:
    """Continues the prompt, sliding a window of its length."""

    @jax.jit
    def generate(params: Params, window: jax.Array, keys: jax.Array) -> jax.Array:
        def extend(window: jax.Array, key: jax.Array) -> tuple[jax.Array, jax.Array]:
            logits = in_precision(predict, options.dtype)(params, window[None])[0, -1]
            token = jax.random.categorical(key, logits / 0.7)
            return jnp.append(window[1:], token), token

        return jax.lax.scan(extend, window, keys)[1]

    keys = jax.random.split(jax.random.key(options.seed), 400)
    tokens = generate(params, prompt.astype(np.int32), keys)
    text = bytes(tokens.tolist()).decode(errors="replace")
    return "".join(c if c.isprintable() or c == "\n" else " " for c in text)


def read_text(path: Path | None) -> np.ndarray:
    if path is not None:
        return np.frombuffer(path.read_bytes(), np.uint8)
    from pydoc_data.topics import topics

    return np.frombuffer("\n".join(topics.values()).encode(), np.uint8)


def parse_arguments() -> tuple[argparse.Namespace, np.ndarray]:
    platform = "cpu" if jax.default_backend() == "cpu" else "gpu"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="?", type=Path, help="by default Python's own help topics")
    for name, value in DEFAULTS[platform].items():
        parser.add_argument(f"--{name}", type=int, default=value, help="default: %(default)s")
    parser.add_argument(
        "--dtype", choices=["bfloat16", "float16", "float32"], help="of the products"
    )
    parser.set_defaults(dtype="float32" if platform == "cpu" else "bfloat16")
    parser.add_argument(
        "--backend",
        choices=["auto", "kernels", "xla"],
        default="auto",
        help="`kernels` runs only jaxplay's own, and `xla` none of them",
    )
    parser.add_argument("--why", action="store_true", help="list each back end and its reasons")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--save-losses", type=Path, metavar="FILE", help="each step's, as JSON")
    options = parser.parse_args()

    for name in DEFAULTS[platform]:
        if getattr(options, name) < 1:
            parser.error(f"--{name} must be at least 1; got {getattr(options, name)}")
    if options.width % HEAD_SIZE:
        parser.error(f"--width must be a multiple of {HEAD_SIZE}; got {options.width}")
    try:
        text = read_text(options.text)
    except OSError as error:
        parser.error(f"cannot read {options.text}: {error.strerror}")
    if len(text) <= options.length:
        parser.error(
            f"the text has {len(text)} bytes; it needs more than --length {options.length}"
        )
    return options, text


def main() -> None:
    options, text = parse_arguments()
    params = initialise(options.width, options.layers, options.seed)
    count = sum(array.size for array in jax.tree.leaves(params))
    device = jax.devices()[0].device_kind
    print(f"{count:,} parameters in {options.dtype}, {len(text):,} bytes of text, on {device}")

    attention, conv = {
        "auto": (list(cuda.SDPBackend), list(cuda.ConvBackend)),
        "kernels": (list(cuda.SDPBackend)[:2], list(cuda.ConvBackend)[:3]),
        "xla": (cuda.SDPBackend.MATH, cuda.ConvBackend.XLA),
    }[options.backend]
    with cuda.sdpa_kernel(attention), cuda.conv_kernel(conv):
        params, losses = train(params, text, options)
        if options.save_losses:
            options.save_losses.write_text(json.dumps(losses))
        print(f"\nSample:\n{sample(params, text[: options.length], options)}")


if __name__ == "__main__":
    try:
        main()
    except jaxplay.BackendUnavailableError as error:
        sys.exit(str(error))
