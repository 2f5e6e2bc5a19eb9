"""Describes the attention primitives to `explain`."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxplay._cuda.device import Device
from jaxplay._dispatch import eight_bits, predict
from jaxplay._dispatch.features import TRAINING
from jaxplay._dispatch.operations import Facts, reasons_against
from jaxplay._dispatch.predict import Prediction
from jaxplay._dispatch.settings import Policy
from jaxplay._jaxpr.jaxprs import Equation
from jaxplay._ops.attention import parts, passes
from jaxplay._ops.attention.backends import select
from jaxplay._ops.attention.backends.xla import math_blocks
from jaxplay._ops.attention.eight_bits import rules
from jaxplay._ops.attention.mods.intervals import FULL
from jaxplay._ops.attention.operands import Operands
from jaxplay._ops.attention.spec import Spec


def facts(eqn: Equation, _: Device | None) -> Facts:
    request = passes.request_of([var.aval for var in eqn.invars], **eqn.params)
    x, spec, which, policy = request.x, request.spec, request.which, eqn.params["policy"]
    choice = select.choose(request, policy)
    backend, is_reference = choice.require(policy), choice.candidate.name == "math"
    dtype, precision = x.query.dtype, policy.arithmetic.precision
    if is_reference and dtype.itemsize < 4 and not policy.softmax_in_input_type:
        dtype = np.dtype(np.float32)
    cores = predict.for_type(dtype, precision, policy.device)
    if dtype != x.query.dtype:
        cores = cores._replace(reasons=tuple(set(cores.reasons) - {predict.USE_16_BITS}))
    if backend == "efficient" and policy.arithmetic.is_true_float32(dtype):
        cores = predict.THREE_TF32_PRODUCTS
    if backend == "math" and dtype == np.float32 and cores.format and x.sizes.group_rows == 1:
        cores = Prediction(None, ("one query for each K/V head is bound by memory.",))
    (op, products), sizes = _name_and_products(eqn), x.sizes
    op = f"sparse_{op}" if x.is_sparse else op
    devices = spec.ring_devices
    per_head = spec.scores(devices * sizes.queries, devices * sizes.keys) // devices
    scores = sizes.batch * sizes.heads * per_head
    flops = products * scores * (sizes.head_size + sizes.value_size)
    reasons = reasons_against(choice)
    if backend == "math" and x.is_sparse:
        reasons.append("it gathers the keys of a few tokens at a time.")
    elif backend == "math" and which not in TRAINING and (block := math_blocks.block_shape(x)):
        reasons.append(f"it loops over blocks of {block[0]} queries and {block[1]} keys.")
    elif is_reference:
        every = sizes.batch * sizes.heads * sizes.queries * sizes.keys
        reasons += predict.of_scores(every, dtype)
    shapes = _sparse_shapes(x) if x.is_sparse else None
    facts = Facts(op, 3, backend, flops, cores, reasons, choice.basis, shapes)
    return with_8_bits(facts, x, spec, policy)


def _sparse_shapes(x: Operands) -> list[tuple[int, ...]]:
    """The shapes given to `sparse_attention`, which adds axes to make each token an example."""
    shared = ((*each.shape[:-4], *each.shape[-3:]) for each in (x.key, x.value))
    return [(*x.query.shape[:-3], *x.query.shape[-2:]), *shared]


def with_8_bits(facts: Facts, x: Operands, spec: Spec, policy: Policy) -> Facts:
    """Adds what the 8-bit mode does with the call."""
    against = rules.why_not(x, spec, policy)
    if against is None and policy.device is not None and facts.backend != "flash":
        against = f"it runs on {facts.backend}."
    return eight_bits.described(facts, policy.arithmetic, policy.device, rules.FORMAT, against)


def _name_and_products(eqn: Equation) -> tuple[str, int]:
    """The pass's name in `explain`, and its number of products.

    Each direction turns a product into two, and a derivative also computes the scores again.
    """
    directions, is_backward = len(eqn.params.get("directions", ())), "active" in eqn.params
    order = directions + is_backward
    if order == 0:
        return "attention", 2
    name = "attention_grad" if is_backward else "attention_tangent"
    return name if order == 1 else f"{name}_{order}", (4 if is_backward else 2) * 2**directions + 1


def sample(eqn: Equation, index: int) -> jax.Array | None:
    """An operand to time with: full lengths for the band, and a `BlockMask` that hides nothing."""
    x = Operands.abstract(eqn.params["names"], [var.aval for var in eqn.invars])
    name = x.names[index] if index < len(x) else None
    if name in ("mod_batch", "mod_head"):
        return jnp.arange(x[name].size, dtype=np.int32).reshape(x[name].shape)
    if name == "indices":
        return jax.random.randint(jax.random.key(0), x[name].shape, 0, x.key.shape[-3], np.int32)
    if name == "block_mask.0":
        return jnp.full(x[name].shape, FULL, np.uint8)
    if name != "band":
        return None
    band = parts.whole_band(eqn.params["spec"], x.sizes.queries, x.sizes.keys)
    return jnp.broadcast_to(band, x["band"].shape)
