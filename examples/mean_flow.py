"""Trains a mean-flow model, which turns noise into a sample in one step.

Its loss needs the model's derivative along the flow, so each step takes a `jvp` through attention.
A sample is a set of points that share a centre, which only attention can tell the points about.
The method is from Geng et al., "Mean Flows for One-step Generative Modeling" (2025).
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxplay

Params = list[jax.Array]
WIDTH, HEADS = 64, 2
SPREAD = 0.2  # Of a set's points about their centre, which lies on a circle.
RADIUS = 2.0


def draw_sets(key: jax.Array, shape: tuple[int, int, int]) -> jax.Array:
    angle_key, point_key = jax.random.split(key)
    angles = jax.random.uniform(angle_key, (shape[0], 1), maxval=2 * np.pi)
    centres = RADIUS * jnp.stack([jnp.cos(angles), jnp.sin(angles)], axis=-1)
    return centres + SPREAD * jax.random.normal(point_key, shape)


def initialise(key: jax.Array) -> Params:
    shapes = [(4, WIDTH), (WIDTH, 3 * WIDTH), (2 * WIDTH, WIDTH), (WIDTH, WIDTH), (WIDTH, 2)]
    keys = jax.random.split(key, len(shapes))
    return [jax.random.normal(key, shape) / shape[0] ** 0.5 for key, shape in zip(keys, shapes)]


def mean_velocity(params: Params, points: jax.Array, start: jax.Array, end: jax.Array) -> jax.Array:
    """The average over the times from `start` to `end`. Time 0 is the data, and 1 is noise."""
    embed, qkv, mix, hidden, head = params
    times = [jnp.broadcast_to(each, (*points.shape[:2], 1)) for each in (end, end - start)]
    x = jnp.concatenate([points, *times], axis=-1) @ embed
    heads = (x @ qkv).reshape(*x.shape[:2], 3 * HEADS, -1).astype(jnp.bfloat16)
    attended = jaxplay.dot_product_attention(*jnp.split(heads, 3, axis=2)).reshape(x.shape)
    x += jax.nn.silu(jnp.concatenate([x, attended], axis=-1) @ mix)
    return (x + jax.nn.silu(x @ hidden)) @ head


def loss_of(params: Params, key: jax.Array, shape: tuple[int, int, int]) -> jax.Array:
    data_key, noise_key, time_key = jax.random.split(key, 3)
    data, noise = draw_sets(data_key, shape), jax.random.normal(noise_key, shape)
    start, end = jnp.sort(jax.random.uniform(time_key, (2, shape[0], 1, 1)), axis=0)
    velocity = noise - data
    predicted, change = jax.jvp(
        lambda points, end: mean_velocity(params, points, start, end),
        (data + end * velocity, end),
        (velocity, jnp.ones_like(end)),
    )
    target = jax.lax.stop_gradient(velocity - (end - start) * change)
    errors = jnp.mean((predicted - target) ** 2, axis=(1, 2))
    # The target moves with the model, so examples with large errors count for less.
    return jnp.mean(jnp.sqrt(errors + 1e-3))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--points", type=int, default=16, help="in each set")
    options = parser.parse_args()
    if min(options.steps, options.points) < 1:
        parser.error("--steps and --points must be at least 1")
    shape = (64, options.points, 2)
    optimiser = optax.adam(optax.cosine_decay_schedule(5e-3, options.steps))

    @jax.jit
    def step(
        params: Params, state: optax.OptState, key: jax.Array
    ) -> tuple[Params, optax.OptState, jax.Array]:
        loss, gradients = jax.value_and_grad(loss_of)(params, key, shape)
        updates, state = optimiser.update(gradients, state)
        return optax.apply_updates(params, updates), state, loss

    params = initialise(jax.random.key(0))
    state = optimiser.init(params)
    for row in jaxplay.explain(step, params, state, jax.random.key(0)).rows:
        if row.op.startswith("attention"):
            print(f"{row.op} runs on {row.backend}")
    for done in range(1, options.steps + 1):
        params, state, loss = step(params, state, jax.random.key(done))
        if done % max(options.steps // 5, 1) == 0:
            print(f"step {done:5}   loss {loss:.3f}")

    noise = jax.random.normal(jax.random.key(0), shape)
    samples = noise - mean_velocity(params, noise, jnp.zeros(()), jnp.ones(()))
    for name, sets in (("Noise", noise), ("One step", samples)):
        radius, spread = jnp.linalg.norm(sets.mean(1), axis=-1).mean(), sets.std(1).mean()
        print(f"{name}: radius {radius:.2f}, spread {spread:.2f}")
    print(f"Data: radius {RADIUS:.2f}, spread {SPREAD:.2f}")


if __name__ == "__main__":
    main()
