"""Times tracing a Flax GPT-2 under `accelerate`, beside its plain trace. It needs no GPU."""

import argparse
import time
from collections.abc import Callable

import jax
import numpy as np

import jaxplay
from benchmarks.flax_models import Gpt2


def seconds(wrap: Callable[..., Callable[..., jax.Array]], depth: int) -> float:
    model, tokens = Gpt2(depth), jax.ShapeDtypeStruct((8, 2048), np.int32)
    params = jax.eval_shape(model.init, jax.random.key(0), tokens)
    start = time.perf_counter()
    jax.make_jaxpr(wrap(lambda params, tokens: model.apply(params, tokens)))(params, tokens)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tracing", description=__doc__)
    parser.add_argument("layers", nargs="*", type=int, default=[48, 480])
    for depth in parser.parse_args().layers:
        plain, ours = (seconds(wrap, depth) for wrap in (jax.jit, jaxplay.accelerate))
        print(f"{depth} layers: {plain:.2f} s plain, {ours:.2f} s accelerated, {ours / plain:.1f}x")


if __name__ == "__main__":
    main()
