"""Times whole steps of inference, or of training with AdamW, on jaxplay and on stock JAX.

The Flax and Equinox models are unedited, and run under `accelerate`. The others call
jaxplay's attention, and in their stock form cuDNN's.
"""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxplay
from benchmarks.harness.contenders import Contender
from benchmarks.harness.results import Row
from benchmarks.harness.timing import in_batches, time_interleaved
from benchmarks.suites import Options
from benchmarks.workloads.convnets import CONVNETS, PdeModel
from benchmarks.workloads.flax_models import FLAX_MODELS, FlaxModel, Gpt2
from benchmarks.workloads.models import MODELS, Layers, Model
from jaxplay.flax import attention_fn

AnyModel = Model | FlaxModel | PdeModel
EVERY_MODEL = MODELS | FLAX_MODELS | CONVNETS
_FURTHER_VARIANTS = {"gpt2-small": ["jaxplay-autocast"], "flax-gpt2-2k": ["jaxplay-ported"]}


def stock_attention(*arrays: jax.Array, segment_ids: Any = None, **options: Any) -> jax.Array:
    if segment_ids is not None:
        options["mask"] = segment_ids[:, None, :, None] == segment_ids[:, None, None, :]
    backend = "cudnn" if jax.default_backend() == "gpu" else "xla"
    return jax.nn.dot_product_attention(*arrays, implementation=backend, **options)


def loss_function(model: AnyModel, variant: str) -> Callable[..., jax.Array]:
    if not isinstance(model, Model):
        if variant == "jaxplay-ported":
            return Gpt2(causal_attention=functools.partial(attention_fn, is_causal=True)).apply
        return model.loss if variant == "stock" else jaxplay.accelerate(model.loss)

    def loss(params: list[jax.Array], data: jax.Array) -> jax.Array:
        layers = Layers(params, np.float32 if variant == "jaxplay-autocast" else jnp.bfloat16)
        attend = stock_attention if variant == "stock" else jaxplay.dot_product_attention
        return model.loss(layers, attend, data)

    if variant == "stock":
        return loss
    return jaxplay.accelerate(
        jaxplay.autocast(loss) if variant == "jaxplay-autocast" else loss, "conv"
    )


class Training:
    def __init__(self, model: AnyModel, variant: str) -> None:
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
        self.jitted = jax.jit(step, donate_argnums=(0, 1))

    def compile(self) -> Self:
        self.compiled = self.jitted.lower(self.params, self.state, self.data).compile()
        return self

    def step(self) -> jax.Array:
        self.params, self.state, loss = self.compiled(self.params, self.state, self.data)
        return loss


def _prepare(work: tuple[str, AnyModel]) -> dict[str, Training]:
    variants = ["jaxplay", "stock", *_FURTHER_VARIANTS.get(work[0].partition("/")[2], ())]
    return {variant: Training(work[1], variant).compile() for variant in variants}


def _agree(losses: list[float], stock: list[float]) -> bool:
    """Whether two variants start at the same loss and, after their updates, reach the same.

    The last loss checks the gradients. Rounding moves it by a share of how far it has fallen.
    """
    starts_alike = abs(losses[0] - stock[0]) < 0.01 * abs(stock[0])
    allowed = max(0.01 * abs(stock[-1]), 0.05 * abs(stock[0] - stock[-1]))
    return starts_alike and abs(losses[-1] - stock[-1]) < allowed


def cases(_: Options) -> dict[str, AnyModel]:
    groups = {"unedited": FLAX_MODELS, "convnets": CONVNETS, "edited": MODELS}
    return {f"{group}/{name}": x for group, each in groups.items() for name, x in each.items()}


def run(cases: Mapping[str, AnyModel], options: Options) -> Iterator[Row]:
    for path, variants in zip(cases, in_batches(_prepare, cases.items(), options.jobs)):
        for each in variants.values():
            each.data = jax.device_put(each.data)
        losses = {name: [float(x.step()) for _ in range(3)] for name, x in variants.items()}
        if not all(_agree(each, losses["stock"]) for each in losses.values()):
            raise RuntimeError(f"the variants of {path} disagree on the loss: {losses}")
        contenders = {name: Contender(each.step) for name, each in variants.items()}
        mode = "train" if cases[path].trains else "fwd"
        yield Row(path, mode, time_interleaved(contenders, options.rounds, round_seconds=0.2))
