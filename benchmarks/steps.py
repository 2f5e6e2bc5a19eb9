"""Times whole training steps, with AdamW, or of inference, on jaxplay and on stock JAX.

The Flax models are unedited, and run under `accelerate`. The others call jaxplay's attention, and
in their stock form cuDNN's.
"""

import argparse
import concurrent.futures
import functools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxplay
from benchmarks.contenders import Contender
from benchmarks.flax_models import FLAX_MODELS, FlaxModel, Gpt2
from benchmarks.measure import time_interleaved
from benchmarks.models import MODELS, Layers, Model
from jaxplay.backends import cuda
from jaxplay.flax import attention_fn

EVERY_MODEL = MODELS | FLAX_MODELS
_FURTHER_VARIANTS = {"gpt2-small": ["autocast"], "flax-gpt2-2k": ["ported"]}


def stock_attention(*arrays: jax.Array, segment_ids: Any = None, **options: Any) -> jax.Array:
    if segment_ids is not None:
        options["mask"] = segment_ids[:, None, :, None] == segment_ids[:, None, None, :]
    backend = "cudnn" if jax.default_backend() == "gpu" else "xla"
    return jax.nn.dot_product_attention(*arrays, implementation=backend, **options)


def loss_function(model: Model | FlaxModel, variant: str) -> Callable[..., jax.Array]:
    if isinstance(model, FlaxModel):
        if variant == "ported":
            return Gpt2(causal_attention=functools.partial(attention_fn, is_causal=True)).apply
        return model.loss if variant == "stock" else jaxplay.accelerate(model.loss)

    def loss(params: list[jax.Array], data: jax.Array) -> jax.Array:
        layers = Layers(params, np.float32 if variant == "autocast" else jnp.bfloat16)
        attend = stock_attention if variant == "stock" else jaxplay.dot_product_attention
        return model.loss(layers, attend, data)

    if variant == "stock":
        return loss
    return jaxplay.accelerate(jaxplay.autocast(loss) if variant == "autocast" else loss, "conv")


class Training:
    def __init__(self, model: Model | FlaxModel, variant: str) -> None:
        optimiser, loss_of = optax.adamw(1e-4), loss_function(model, variant)

        def step(params: Any, state: Any, data: jax.Array) -> tuple[Any, Any, jax.Array]:
            if not model.trains:
                return params, state, loss_of(params, data)
            loss, gradients = jax.value_and_grad(loss_of)(params, data)
            updates, state = optimiser.update(gradients, state, params)
            return optax.apply_updates(params, updates), state, loss

        params = model.initialise()
        moments = jax.eval_shape(optimiser.init, params) if model.trains else ()
        self.params, self.data = params, model.data()
        self.state = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), moments)
        self._jitted = jax.jit(step, donate_argnums=(0, 1))

    def compile(self) -> Self:
        self.compiled = self._jitted.lower(self.params, self.state, self.data).compile()
        return self

    def step(self) -> jax.Array:
        self.params, self.state, loss = self.compiled(self.params, self.state, self.data)
        return loss


def compare(trainings: dict[str, Training], rounds: int) -> dict[str, dict[str, float]]:
    """The third step's loss has been through two updates, so it checks the gradients too."""
    for each in trainings.values():
        each.data = jax.device_put(each.data)
    losses = {name: [float(each.step()) for _ in range(3)][-1] for name, each in trainings.items()}
    if not all(abs(loss / losses["stock"] - 1) < 0.01 for loss in losses.values()):
        raise RuntimeError(f"the variants disagree on the loss: {losses}")
    contenders = {
        name: Contender(each.step, jax.block_until_ready, list) for name, each in trainings.items()
    }
    return {
        name: {"milliseconds": round(1e3 * seconds, 2), "loss": round(losses[name], 4)}
        for name, seconds in time_interleaved(contenders, rounds, 0.2).items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.steps", description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"of {', '.join(EVERY_MODEL)}")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--output", type=Path, help="a file for the times, as JSON")
    options = parser.parse_args()
    if unknown := set(options.models) - set(EVERY_MODEL):
        parser.error(f"no model is called {', '.join(unknown)}")
    if not cuda.is_available():
        parser.error("this needs a CUDA GPU, and jaxplay installed with its `cuda13` extra")

    def prepare(name: str) -> dict[str, Training]:
        variants = ["jaxplay", "stock", *_FURTHER_VARIANTS.get(name, ())]
        return {variant: Training(EVERY_MODEL[name], variant).compile() for variant in variants}

    names = options.models or list(EVERY_MODEL)
    with concurrent.futures.ThreadPoolExecutor() as pool:
        prepared = dict(zip(names, pool.map(prepare, names)))
    run: dict[str, Any] = {"device": jax.devices()[0].device_kind, "steps": {}}
    for name in names:
        run["steps"][name] = compare(prepared.pop(name), options.rounds)
        print(name, run["steps"][name], flush=True)
        if options.output:
            options.output.write_text(json.dumps(run, indent=1) + "\n")


if __name__ == "__main__":
    main()
