"""Attention as each library spells it, and the float32 answer that they are checked against."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxplay
from benchmarks.harness.contenders import Arrays, Contender, UnsupportedError, from_jax, from_torch
from benchmarks.harness.timing import TOLERANCE
from benchmarks.workloads.cases import PROGRAMMABLE, Attention

Function = Callable[..., Any]


def _refuse(case: Attention, *options: str) -> None:
    for option in options:
        if getattr(case, option):
            raise UnsupportedError(option)


def _segment_ids(case: Attention) -> np.ndarray | None:
    if not case.segments:
        return None
    return np.arange(case.queries, dtype=np.int32) // (case.queries // case.segments)


def _is_visible(case: Attention, query: Any, key: Any) -> Any:
    visible = key <= query if case.causal else key >= 0
    if case.window:
        visible = visible & (query - key < case.window)
    if case.segments:
        span = case.queries // case.segments
        visible = visible & (query // span == key // span)
    return visible


def _dense_mask(case: Attention) -> jax.Array:
    return _is_visible(case, jnp.arange(case.queries)[:, None], jnp.arange(case.keys)[None])


def _jax_options(case: Attention) -> dict[str, Any]:
    window = (case.window - 1, 0) if case.window else None
    return {"is_causal": case.causal, "local_window_size": window}


def _mods(case: Attention, captured: dict[str, Any], arrays: Sequence[Any]) -> tuple[Any, Any]:
    """The case's `score_mod` and `mask_mod`."""
    x = captured | ({"table": arrays[3]} if case.rule.learns_table else {})
    return tuple(f and functools.partial(f, x) for f in (case.rule.score, case.rule.mask))


def _jaxplay(implementation: str | None, case: Attention) -> Function:
    def attend(captured: dict[str, jax.Array], *arrays: jax.Array) -> jax.Array:
        score_mod, mask_mod = _mods(case, captured, arrays)
        return jaxplay.dot_product_attention(
            *arrays[: 3 + case.bias],
            score_mod=score_mod,
            mask_mod=mask_mod,
            **_jax_options(case),
            segment_ids=_segment_ids(case),
            logits_soft_cap=case.soft_cap,
            dropout_rate=case.dropout,
            dropout_key=jax.random.key(0),
            implementation=implementation,
        )

    return jax.tree_util.Partial(attend, jax.device_put(case.rule.arrays))


def _found_by_accelerate(case: Attention) -> Function:
    if not case.causal or case.group not in ("dense", "nearby"):
        raise UnsupportedError("it is for the dense causal cases")

    def stock(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
        k, v = (x.repeat(case.heads // case.key_heads, 2) for x in (k, v))
        scores = jnp.einsum("btnh,bsnh->bnts", q / case.size**0.5, k)
        weights = jax.nn.softmax(jnp.where(_dense_mask(case), scores, -1e9).astype(np.float32))
        return jnp.einsum("bnts,bsnh->btnh", weights.astype(v.dtype), v)

    return jaxplay.accelerate(stock)


def _jaxplay_with_mask_mod(case: Attention) -> Function:
    if not case.causal or case.group != "dense":
        raise UnsupportedError("it is for the dense causal cases")
    return functools.partial(jaxplay.dot_product_attention, mask_mod=lambda b, h, i, j: i >= j)


def _jaxplay_with_mask_array(case: Attention) -> Function:
    """The causal mask as Flax passes it: an array, which is an argument of the compiled call."""
    if not case.causal or case.group != "dense":
        raise UnsupportedError("it is for the dense causal cases")

    def attend(mask: jax.Array, *arrays: jax.Array) -> jax.Array:
        return jaxplay.dot_product_attention(*arrays, mask=mask, implementation="flash")

    return jax.tree_util.Partial(attend, jax.jit(_dense_mask, static_argnums=0)(case))


def _jax_nn(implementation: str, case: Attention) -> Function:
    _refuse(case, "dropout", "soft_cap")
    if implementation == "xla" and case.batch * case.heads * case.queries * case.keys > 2**31:
        raise UnsupportedError("the scores need too much memory")

    def attend(*arrays: jax.Array) -> jax.Array:
        mask = _dense_mask(case)[None, None] if case.segments else None
        return jax.nn.dot_product_attention(
            *arrays, mask=mask, implementation=implementation, **_jax_options(case)
        )

    return attend


def _fa3(case: Attention) -> Function:
    from flash_attn3_jax import flash_mha

    _refuse(case, "dropout", "soft_cap", "segments", "bias", "value_size")
    if case.size != 128:
        raise UnsupportedError("its wheel has head size 128 only")
    window = (case.window - 1, 0) if case.window else (-1, -1)
    return functools.partial(flash_mha, is_causal=case.causal, window_size=window)


def _tokamax(case: Attention) -> Function:
    import tokamax

    _refuse(case, "dropout")

    def attend(*arrays: jax.Array) -> jax.Array:
        mask = _dense_mask(case)[None, None] if case.segments else None
        return tokamax.dot_product_attention(
            *arrays, mask=mask, logits_soft_cap=case.soft_cap, **_jax_options(case)
        )

    return attend


def _torch_sdpa(backend: str, case: Attention) -> Function:
    import torch
    from torch.nn.attention import SDPBackend, sdpa_kernel

    _refuse(case, "soft_cap")
    if case.window and case.queries * case.keys > 2**28:
        raise UnsupportedError("the window's mask needs too much memory")
    mask = torch.from_dlpack(_dense_mask(case)) if case.window or case.segments else None

    def attend(q: Any, k: Any, v: Any, bias: Any = None) -> Any:
        with sdpa_kernel(getattr(SDPBackend, backend)):
            return torch.nn.functional.scaled_dot_product_attention(
                q,
                k,
                v,
                mask if bias is None else bias,
                case.dropout,
                is_causal=case.causal and mask is None,
                enable_gqa=case.heads != case.key_heads,
            )

    return attend


def _torch_flex(case: Attention) -> Function:
    import torch
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    if not (
        case.segments or case.soft_cap or case.dtype == "float32" or case.group == PROGRAMMABLE
    ):
        raise UnsupportedError(
            "it compiles slowly, so it runs only where PyTorch has nothing fused"
        )
    torch.backends.cuda.matmul.allow_tf32 = True
    torch.compiler.config.recompile_limit = 256  # Past it, attention would run unfused.
    rule = case.rule
    captured = {name: torch.from_numpy(x).cuda() for name, x in rule.arrays.items()}

    def is_visible(batch: Any, head: Any, query: Any, key: Any) -> Any:
        visible = _is_visible(case, query, key)
        return visible & rule.mask(captured, batch, head, query, key) if rule.mask else visible

    blocks = None
    if not rule.learns_table:
        examples = case.batch if "prefixes" in captured else None
        blocks = create_block_mask(is_visible, examples, None, case.queries, case.keys)
    fused = torch.compile(flex_attention, dynamic=False)

    def attend(*arrays: Any) -> Any:
        def score_mod(score: Any, batch: Any, head: Any, query: Any, key: Any) -> Any:
            if case.soft_cap:
                return case.soft_cap * torch.tanh(score / case.soft_cap)
            return rule.score(x, score, batch, head, query, key)

        x = captured | ({"table": arrays[3]} if rule.learns_table else {})
        return fused(
            *arrays[:3],
            score_mod=score_mod if case.soft_cap or rule.score else None,
            block_mask=blocks,
            enable_gqa=case.heads != case.key_heads,
            # Its default tiles run out of shared memory with a table.
            kernel_options={"BLOCK_M": 64, "BLOCK_N": 64} if rule.learns_table else None,
        )

    return attend


IMPLEMENTATIONS: dict[str, Callable[[Attention], Function]] = {
    "jaxplay": functools.partial(_jaxplay, None),
    "jaxplay-tuned": functools.partial(_jaxplay, None),
    "jaxplay-efficient": functools.partial(_jaxplay, "efficient"),
    "jaxplay-mask": _jaxplay_with_mask_array,
    "jaxplay-mask-mod": _jaxplay_with_mask_mod,
    "jaxplay-accelerate": _found_by_accelerate,
    "jax-cudnn": functools.partial(_jax_nn, "cudnn"),
    "jax-xla": functools.partial(_jax_nn, "xla"),
    "fa3": _fa3,
    "tokamax": _tokamax,
    "torch-flash": functools.partial(_torch_sdpa, "FLASH_ATTENTION"),
    "torch-cudnn": functools.partial(_torch_sdpa, "CUDNN_ATTENTION"),
    "torch-efficient": functools.partial(_torch_sdpa, "EFFICIENT_ATTENTION"),
    "torch-flex": _torch_flex,
}


def contender(name: str, case: Attention, inputs: Sequence[Arrays], train: bool) -> Contender:
    if case.group == PROGRAMMABLE and name not in ("jaxplay", "jaxplay-efficient", "torch-flex"):
        raise UnsupportedError("it takes no score or mask function")
    function = IMPLEMENTATIONS[name](case)
    if not name.startswith("torch"):
        return from_jax(function, inputs, train)
    heads_first = [(0, 2, 1, 3)]
    others = [tuple(range(len(shape))) for shape in case.shapes[3:]]
    return from_torch(function, inputs, train, heads_first * 3 + others + heads_first)


def sample(case: Attention, results: Arrays) -> Arrays:
    """The part of the output, or of an input or its gradient, that the last key head decides."""
    # The gradient of a bias or a table sums over the batch. Dropout's noise needs many rows.
    batch = slice(None) if len(case.shapes) > 3 or case.dropout else slice(-1, None)
    group = case.heads // case.key_heads
    parts = [x[batch, :, -heads:] for x, heads in zip(results, (group, group, 1, 1))]
    return parts + [x[:, -group:] if case.bias else x[-group:] for x in results[4:]]


def expected(case: Attention, arrays: Arrays, train: bool) -> tuple[Contender, float]:
    """A contender that gives the sampled results, and the relative error allowed."""

    def attend(q: jax.Array, k: jax.Array, v: jax.Array, *others: jax.Array) -> jax.Array:
        bias = others[: case.bias]
        score_mod, mask_mod = _mods(case, jax.device_put(case.rule.arrays), (q, k, v, *others))
        # The sample is the last examples and heads, so they are counted from the end.
        b, h, j = jnp.ogrid[-q.shape[0] : 0, -q.shape[2] : 0, : case.keys]

        @jax.checkpoint
        def one_query(own: Arrays) -> jax.Array:
            i, query, *bias_row = own
            logits = jnp.einsum("bnh,bsh->bns", query, k[:, :, 0], precision="highest")
            logits *= case.size**-0.5
            if case.soft_cap:
                logits = case.soft_cap * jnp.tanh(logits / case.soft_cap)
            visible = _is_visible(case, i, jnp.arange(case.keys))
            if score_mod:
                logits = score_mod(logits, b, h, i, j)
            if mask_mod:
                visible = visible[None, None] & mask_mod(b, h, i, j)
            weights = jax.nn.softmax(jnp.where(visible, logits + sum(bias_row), -jnp.inf))
            return jnp.einsum("bns,bsh->bnh", weights, v[:, :, 0], precision="highest")

        at_once = max(1, 2**27 // (q.shape[0] * q.shape[2] * case.keys))
        rows = [jnp.arange(case.queries), q.swapaxes(0, 1), *(jnp.moveaxis(x, 2, 0) for x in bias)]
        return jax.lax.map(one_query, rows, batch_size=at_once).swapaxes(0, 1)

    @jax.jit
    def sampled(arrays: Arrays) -> Arrays:
        cotangent, *inputs = sample(case, [arrays[-1], *arrays[:-1]])
        return [x.astype(np.float32) for x in (*inputs, cotangent)]

    # Each library draws its own dropout mask, whose noise is sqrt(rate / (1 - rate)) of the signal.
    allowed = TOLERANCE + 1.25 * (case.dropout / (1 - case.dropout)) ** 0.5
    return from_jax(attend, [sampled(arrays)], train), allowed
