"""Draws a call of `conv` or of `causal_conv1d`."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxplay
from tests.drawn.case import Case, as_multiplied, twice

# With a kink, one rounding can change a gradient by its whole size.
ACTIVATIONS = (None, None, jax.nn.silu, jax.nn.gelu, jax.nn.softplus)
MODES = {"zeros": "constant", "circular": "wrap", "reflect": "reflect", "replicate": "edge"}


def draw(family, own):
    dtype = np.dtype(family.pick(jnp.bfloat16, jnp.bfloat16, np.float16, np.float32))
    rank, kind = family.pick(1, 2, 2, 3), family.pick("dense", "depthwise", "narrow")
    groups, inputs, outputs = {
        "dense": (family.pick(1, 1, 2), 8 * family.size(12), 8 * family.size(12)),
        "depthwise": (family.size(70), 1, family.pick(1, 1, 2)),
        "narrow": (family.pick(1, 1, 3, 8), family.size(12), family.size(20)),
    }[kind]
    most_taps = {1: 9 if kind == "dense" else 150, 2: 7, 3: 3}[rank]
    taps = [family.size(most_taps) for _ in range(rank)]
    stride, dilation = ([family.pick(1, 1, 1, 2, 3) for _ in range(rank)] for _ in range(2))
    padding = [(family.integers(-1, 4), family.integers(-1, 4)) for _ in range(rank)]
    settings = {"stride": stride, "dilation": dilation, "padding": padding, "groups": groups}
    settings |= {"flip": family.chance(0.2), "precision": family.pick(None, None, "highest")}
    # `vmap` can add groups, and `implicit_gemm` declines narrow ones.
    is_wide = kind == "dense" and min(inputs, outputs) >= 16
    backend = family.pick(None, "fft", "direct", "implicit_gemm" if is_wide else "direct")

    sizes = [
        max(2, own.size({1: 300, 2: 20, 3: 6}[rank]) + (count - 1) * spacing - sum(sides))
        for count, spacing, sides in zip(taps, dilation, padding)
    ]
    x_shape, w_shape = (own.size(4), *sizes, groups * inputs), (*taps, inputs, groups * outputs)
    offset, spread = own.pick(0, 0, 50), (math.prod(taps) * inputs) ** -0.5
    operands = {
        "x": lambda: twice(own.normal(x_shape, dtype, mean=offset)),
        "w": lambda: twice(own.normal(w_shape, dtype, spread)),
    }
    if family.chance(0.5):
        operands["bias"] = lambda: twice(own.normal(groups * outputs, dtype))

    activation = settings["activation"] = family.pick(*ACTIVATIONS)
    settings["padding_mode"] = family.pick("zeros", *MODES)
    if settings["padding_mode"] == "reflect" and any(max(p) >= n for p, n in zip(padding, sizes)):
        settings["padding_mode"] = "circular"
    if family.chance(0.3):
        shapes = (jax.ShapeDtypeStruct(shape, dtype) for shape in (x_shape, w_shape))
        y = jax.eval_shape(functools.partial(_plain, **settings), dict(zip("xw", shapes)))
        operands["residual"] = lambda: twice(own.normal(y.shape, dtype))
    if family.chance(0.2):
        return _draw_causal(family, own, dtype, activation)

    def ours(**arrays):
        try:
            return jaxplay.conv(**arrays, **settings, implementation=backend)
        except jaxplay.BackendUnavailableError:
            return jaxplay.conv(**arrays, **settings)

    return Case(
        f"conv of {dtype} on {backend}, x {x_shape} around {offset}, w {w_shape}, with "
        f"{list(operands)[2:]}, {settings}",
        dtype,
        operands,
        list(operands),
        ours,
        functools.partial(_plain, **settings),
        [{"x": 0}, {"x": 1}, {"w": rank + 1}, {"x": rank + 1, "w": rank}],
    )


def _plain(arrays, *, stride, dilation, padding, groups, flip, precision, activation, padding_mode):
    """Sums in float32 or more, and rounds once before any activation."""
    dtype, rank = arrays["x"].dtype, len(stride)
    wide = jnp.promote_types(dtype, np.float32)
    x, w = (as_multiplied(arrays[name], precision).astype(wide) for name in "xw")
    edges = np.array([(0, 0), *padding, (0, 0)])
    x = jnp.pad(x, edges.clip(min=0), MODES[padding_mode])
    x = lax.pad(x, np.zeros((), wide), [(*sides, 0) for sides in edges.clip(max=0).tolist()])
    data = (0, rank + 1, *range(1, rank + 1))
    y = lax.conv_general_dilated(
        *(x, jnp.flip(w, range(rank)) if flip else w, stride, "VALID", None, dilation),
        lax.ConvDimensionNumbers(data, (rank + 1, rank, *range(rank)), data),
        groups,
    )
    if "bias" in arrays:
        y += jnp.expand_dims(arrays["bias"].astype(wide), range(rank + 1))
    if "residual" in arrays:
        y += arrays["residual"].astype(wide)
    return _activated(as_multiplied(y.astype(dtype), precision), activation)


def _activated(y, activation):
    wide = jnp.promote_types(y.dtype, np.float32)
    return y if activation is None else activation(y.astype(wide)).astype(y.dtype)


def _draw_causal(family, own, dtype, activation):
    taps, channels = family.pick(2, 4, 4, family.size(40)), family.size(70)
    batch, steps = own.size(4), own.pick(1, own.size(20), own.size(300))
    shapes = {"x": (batch, steps, channels), "w": (taps, channels), "bias": (channels,)}
    if family.chance(0.5):
        shapes["initial_state"] = (batch, taps - 1, channels)

    def normal(shape):
        return twice(own.normal(shape, dtype, taps**-0.25))

    operands = {name: functools.partial(normal, shape) for name, shape in shapes.items()}
    if family.chance(0.7):
        operands["segment_ids"] = lambda: twice(
            own.chance(0.2, (batch, steps)).cumsum(1, dtype=np.int32) % 2
        )
    backend = family.pick(None, "direct")

    def ours(**arrays):
        options = {"activation": activation, "return_state": True, "implementation": backend}
        with jax.default_matmul_precision("highest"):
            return jnp.concatenate(jaxplay.causal_conv1d(**arrays, **options), 1)

    return Case(
        f"causal_conv1d of {dtype} on {backend}, {shapes}, with {list(operands)}, {activation}",
        dtype,
        operands,
        list(shapes),
        ours,
        functools.partial(_plain_causal, activation=activation),
        [{"x": 0}, {"x": 1}, {"x": 2, "w": 1}],
    )


def _plain_causal(arrays, *, activation):
    """The output, and after it the state."""
    x, w = arrays["x"], arrays["w"]
    (batch, steps, _), held, wide = x.shape, len(w) - 1, jnp.promote_types(x.dtype, np.float32)
    state = arrays.get("initial_state", jnp.zeros_like(x, shape=(batch, held, x.shape[2])))
    ids = arrays.get("segment_ids", jnp.zeros((batch, steps), np.int32))
    runs = jnp.pad((ids[:, 1:] != ids[:, :-1]).cumsum(1), [(0, 0), (held + 1, 0)])[..., None]
    whole, windows = jnp.concatenate([state, x], 1), np.arange(steps)[:, None] + np.arange(held + 1)
    is_seen = runs[:, windows] == runs[:, held:, None]
    terms = jnp.where(is_seen, whole.astype(wide)[:, windows], 0) * w.astype(wide)[None, None]
    y = (terms.sum(2) + arrays["bias"].astype(wide)[None, None]).astype(x.dtype)
    last = jnp.where(runs == runs[:, -1:], whole, 0)[:, steps:]
    return jnp.concatenate([_activated(y, activation), last], 1)
