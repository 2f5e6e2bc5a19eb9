"""Times attention as published models write it: stock, under `accelerate`, and called by hand."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxplay
from benchmarks.harness.contenders import Contender, from_jax, scratch_megabytes
from benchmarks.harness.results import Row
from benchmarks.harness.timing import in_batches, random_normal, require_close, time_interleaved
from benchmarks.suites import Options
from benchmarks.workloads import forms
from jaxplay import dot_product_attention as attention


class Case(NamedTuple):
    """Two spellings of one function. It takes random arrays of these shapes, and then `fixed`."""

    written: Callable[..., Array]
    by_hand: Callable[..., Array]
    shapes: list[tuple[int, ...]]
    fixed: tuple[np.ndarray, ...] = ()
    modes: tuple[str, ...] = ("fwd", "train")


def _sinks(q: Array, k: Array, v: Array, sinks: Array) -> Array:
    return attention(q, k, v, is_causal=True, sinks=sinks)


def _latent(q: Array, k: Array, v: Array, _: Array) -> Array:
    rope, own = forms.halves(k, -1)
    k = jnp.concatenate([jnp.broadcast_to(rope[:, :, :1], rope.shape), own], -1)
    return attention(q, k, v, is_causal=True, scale=1 / 8)


def _differential(q: Array, k: Array, v: Array, sinks: Array) -> Array:
    pairs = zip(jnp.split(q, 2, -1), jnp.split(k, 2, -1))
    first, second = (attention(*pair, v, is_causal=True) for pair in pairs)
    return first - jnp.exp(jnp.tanh(sinks).sum() / 8) * second


def _plain(q: Array, k: Array, v: Array, _: Array, is_causal: bool = False) -> Array:
    return attention(q, k, v, is_causal=is_causal)


def _on_two_sets(attend: Callable[..., Array], q: Array, *arrays: Array) -> Array:
    """Takes two sets of keys and values. XLA drops a join that `attend` only splits again."""
    return attend(q, jnp.concatenate(arrays[:2], 1), jnp.concatenate(arrays[2:4], 1), arrays[4])


def _decoding(q: Array, k: Array, v: Array, visible: Array) -> Array:
    return attention(q, k, v, key_value_seq_lengths=visible.sum(-1))


def _along_rows(q: Array, k: Array, v: Array, bias: Array, present: Array) -> Array:
    return attention(q, k, v, bias[None], present[:, None, None])


def _triangle(pair: Array, *others: Array, **options: Any) -> Array:
    *weights, present = others
    layer = {name: w * pair.shape[-1] ** -0.5 for name, w in zip(("in", "bias", "out"), weights)}
    return forms.triangle_layers([layer] * 4, pair, present, **options)


def cases(_: Options) -> dict[str, Case]:
    by_hand = {
        forms.sink_column: _sinks,
        forms.sink_term: _sinks,
        forms.latent: _latent,
        forms.differential: _differential,
        forms.base_two_with_an_epsilon: functools.partial(_plain, is_causal=True),
    }
    shapes = [*[(2, 4096, 16, 128)] * 3, (16,)]
    listed = {f"4k/{form.__name__}": Case(form, each, shapes) for form, each in by_hand.items()}
    shapes = [shapes[0], *[(2, 1024, 16, 128), (2, 3072, 16, 128)] * 2, shapes[-1]]
    for form in (
        forms.joined_scores_on_whole_values,
        forms.merged_by_maxima_and_sums,
        forms.merged_by_log_sum_exps,
    ):
        written, joined = (functools.partial(_on_two_sets, each) for each in (form, _plain))
        listed[f"4k/{form.__name__}"] = Case(written, joined, shapes)
    shapes = [(16, 1, 32, 128), *[(16, 8192, 8, 128)] * 2]
    visible = np.arange(8192) < 8192 - 100 * np.arange(16)[:, None]
    for step in (forms.repeated, forms.grouped, forms.by_jax):
        listed[f"decoding/{step.__name__}"] = Case(step, _decoding, shapes, (visible,), ("fwd",))
    shapes = [(384, 384, 128), *forms.triangle_weights(128, 4, 32).values()]
    ported = functools.partial(_triangle, attend=_along_rows)
    return listed | {"triangle": Case(_triangle, ported, shapes, (np.ones(384, bool),))}


def _prepare(work: tuple[str, Case, str]) -> dict[str, Contender]:
    _, case, mode = work
    arrays = [random_normal(seed, shape, "bfloat16") for seed, shape in enumerate(case.shapes)]
    result = jax.eval_shape(case.written, *arrays, *case.fixed)
    arrays.append(random_normal(len(arrays), result.shape, "bfloat16"))

    def contender(function: Callable[..., Array]) -> Contender:
        bound = jax.tree_util.Partial(
            lambda fixed, *arrays: function(*arrays, *fixed), jax.device_put(case.fixed)
        )
        return from_jax(bound, [arrays], mode == "train")

    accelerated = jaxplay.accelerate(case.written)
    variants = {"jaxplay": accelerated, "jaxplay-ported": case.by_hand, "stock": case.written}
    return {name: contender(function) for name, function in variants.items()}


def run(cases: Mapping[str, Case], options: Options) -> Iterator[Row]:
    work = [(path, case, mode) for path, case in cases.items() for mode in case.modes]
    for (path, _, mode), each in zip(work, in_batches(_prepare, work, options.jobs)):
        # Stock's sums in 16 bits are too rough to judge a gradient by.
        got = each["jaxplay"].results()
        require_close(f"the output of {path}", got[:1], each["stock"].results()[:1])
        require_close(f"{path} by hand", got[:2], each["jaxplay-ported"].results()[:2])
        times = time_interleaved(each, options.rounds)
        yield Row(path, mode, times, scratch_megabytes=scratch_megabytes(each))
