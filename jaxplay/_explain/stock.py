"""Describes JAX's own matmul, convolution and cuDNN attention."""

import functools
import math

from jaxplay._explain import predict
from jaxplay._explain.operations import Facts, operand_type, register
from jaxplay._runtime.device import Device
from jaxplay._runtime.jaxprs import Equation


def _matmul(eqn: Equation, device: Device | None) -> Facts:
    lhs, rhs = (var.aval for var in eqn.invars[:2])
    (summed, _), (batch, _) = eqn.params["dimension_numbers"]
    depth, matrices = (math.prod(lhs.shape[axis] for axis in axes) for axes in (summed, batch))
    rows, columns = (x.size // max(depth * matrices, 1) for x in (lhs, rhs))
    precision = eqn.params["precision"]
    lengths = [*lhs.shape[-1:], *rhs.shape[-1:]]
    cores = predict.for_matmul(
        (rows, columns, depth), lengths, operand_type(eqn), precision, device
    )
    return Facts("matmul", 2, "xla", 2 * eqn.outvars[0].aval.size * depth, cores)


def _lax_conv(eqn: Equation, device: Device | None) -> Facts:
    params, (lhs, rhs), result = eqn.params, (v.aval for v in eqn.invars), eqn.outvars[0].aval
    lhs_axes, rhs_axes, _ = params["dimension_numbers"]
    groups, inputs = params["feature_group_count"], rhs.shape[rhs_axes[1]]
    if params["batch_group_count"] > 1:  # A grouped convolution's filter gradient.
        groups = params["batch_group_count"]
        inputs = lhs.shape[lhs_axes[0]] // groups
    depth = math.prod(rhs.shape[axis] for axis in rhs_axes[1:])
    # lax ignores presets in a convolution.
    precision = params["precision"] if isinstance(params["precision"], tuple) else None
    cores = predict.for_conv(inputs, groups, operand_type(eqn), precision, device)
    flops = 2 * result.size * depth / math.prod(params["lhs_dilation"])
    advice = ["jaxplay.accelerate would give it jaxplay's kernels."] * (device is not None)
    return Facts("conv", 2, "xla", flops, cores, advice)


def _cudnn_attention(op: str, products: int, eqn: Equation, device: Device | None) -> Facts:
    query, key, value = (var.aval for var in eqn.invars[:3])
    keys = key.shape[1 if eqn.params["layout"] == 0 else 2]
    share = 0.5 if "CAUSAL" in eqn.params["mask_type"].name else 1
    scores = share * math.prod(query.shape[:-1]) * keys
    flops = products * scores * (key.shape[-1] + value.shape[-1])
    return Facts(op, 3, "cudnn", flops, predict.for_type(query.dtype, None, device))


def register_all() -> None:
    register("dot_general", _matmul)
    register("conv_general_dilated", _lax_conv)
    for way, op, products in (("fwd", "attention", 2), ("bwd", "attention_grad", 5)):
        describe = functools.partial(_cudnn_attention, op, products)
        register(f"dot_product_attention_{way}_wrapper", describe)
