"""Trains train.py's model with its batch split over one mesh axis, and the model over the other.

    python examples/parallel.py                    # Heads and channels are split, on four devices.
    python examples/parallel.py --split sequence   # The sequence is, and XLA gathers the keys.
    python examples/parallel.py --split ring       # The sequence is, and the keys go round a ring.
    python examples/parallel.py --processes 2      # Two processes on loopback, with two each.

With fewer than four GPUs it runs on host devices.
"""

import argparse
import functools
import socket
import subprocess
import sys
from typing import Any

import jax
import numpy as np
import optax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from train import HEAD_SIZE, initialise, normalise, read_text

import jaxplay

DEVICES, WIDTH, LAYERS, BATCH, LENGTH = 4, 128, 2, 8, 64
# As in Megatron: a block's first product splits its outputs, and its second sums over the split.
SPECS = {
    "conv": P(None, None, "model"),
    "conv_out": P("model"),
    "qkv": P(None, "model"),
    "attention_out": P("model"),
}
SEQUENCE = P("data", "model")


def ring(*heads: jax.Array) -> jax.Array:
    """The convolutions need the natural order. A model without them reorders its tokens once."""
    parts = jax.sharding.get_abstract_mesh().shape["model"]
    attend = functools.partial(
        jaxplay.ring_attention, axis_name="model", zigzag=True, is_causal=True
    )
    on_devices = jax.shard_map(attend, in_specs=SEQUENCE, out_specs=SEQUENCE)
    return jaxplay.from_zigzag(on_devices(*(jaxplay.to_zigzag(x, parts) for x in heads)), parts)


def loss_of(params: Any, tokens: jax.Array, split: str) -> jax.Array:
    attend = functools.partial(jaxplay.dot_product_attention, is_causal=True)
    x = params["embedding"][tokens[:, :-1]]
    if split != "heads":
        x = jax.lax.with_sharding_constraint(x, SEQUENCE)
    for block in params["blocks"]:
        # What belongs together lies side by side, so that splitting the channels keeps it whole.
        mixed = jaxplay.conv(normalise(x), block["conv"], padding="CAUSAL").reshape(*x.shape, 2)
        x += (jax.nn.silu(mixed[..., 0]) * mixed[..., 1]) @ block["conv_out"]
        heads = (normalise(x) @ block["qkv"]).reshape(*x.shape[:2], -1, 3, HEAD_SIZE)
        attended = (ring if split == "ring" else attend)(*jax.numpy.unstack(heads, axis=3))
        x += attended.reshape(x.shape) @ block["attention_out"]
    logits = normalise(x) @ params["head"]
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


def train(devices: list[Any], shape: tuple[int, int], split: str, steps: int) -> None:
    mesh = jax.make_mesh(shape, ("model", "data"), (AxisType.Auto,) * 2, devices=devices)
    jax.set_mesh(mesh)
    specs = SPECS if split == "heads" else {}

    def place(array: np.ndarray, spec: P) -> jax.Array:
        """Every process has the whole array, and keeps its own devices' parts."""
        return jax.make_array_from_callback(
            array.shape, NamedSharding(mesh, spec), array.__getitem__
        )

    params = jax.tree.map_with_path(
        lambda path, array: place(array, specs.get(path[-1].key, P())), initialise(WIDTH, LAYERS, 0)
    )
    optimiser = optax.adamw(2e-3)
    state = optimiser.init(params)

    @jax.jit
    def step(params: Any, state: Any, tokens: jax.Array) -> tuple[Any, Any, jax.Array]:
        loss, gradients = jax.value_and_grad(loss_of)(params, tokens, split)
        updates, state = optimiser.update(gradients, state, params)
        return optax.apply_updates(params, updates), state, loss

    text, generator = read_text(None), np.random.default_rng(0)
    for done in range(1, steps + 1):
        starts = generator.integers(len(text) - LENGTH, size=(BATCH, 1))
        tokens = place(text[starts + np.arange(LENGTH + 1)].astype(np.int32), P("data"))
        params, state, loss = step(params, state, tokens)
        value = float(loss)
        if jax.process_index() == 0 and (done % 10 == 0 or done == steps):
            print(f"step {done:4}   loss {value:.4f}   mesh {dict(mesh.shape)}", flush=True)


def spawn(processes: int) -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command = [sys.executable, *sys.argv, "--coordinator", address, "--process-id"]
    children = [subprocess.Popen([*command, str(index)]) for index in range(processes)]
    return max(abs(child.wait()) for child in children)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--processes", type=int, choices=[1, 2], default=1)
    parser.add_argument("--split", choices=["heads", "sequence", "ring"], default="heads")
    parser.add_argument("--unsplit", action="store_true", help="use one device, to compare")
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--coordinator", help=argparse.SUPPRESS)
    parser.add_argument("--process-id", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.unsplit and options.processes > 1:
        parser.error("--unsplit takes one process")
    if options.processes > 1 and options.coordinator is None:
        sys.exit(spawn(options.processes))

    jax.config.update("jax_num_cpu_devices", DEVICES // options.processes)
    if options.processes > 1:
        jax.config.update("jax_platforms", "cpu")
        jax.distributed.initialize(
            options.coordinator,
            options.processes,
            options.process_id,
            coordinator_bind_address=options.coordinator,
        )
    devices = jax.devices() if jax.device_count() >= DEVICES else jax.devices("cpu")
    shape = (1, 1) if options.unsplit else (2, 2)
    train(devices[: shape[0] * shape[1]], shape, options.split, options.steps)


if __name__ == "__main__":
    main()
