"""Times attention on a paged cache, beside FlashAttention-3's where that is installed."""

import argparse
import dataclasses
import functools
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax
import jax.numpy as jnp
import numpy as np

import jaxplay
from benchmarks.contenders import Contender
from benchmarks.measure import random_normal, relative_error, time_interleaved
from jaxplay.backends import cuda

Times = dict[str, float]  # In microseconds.


@dataclasses.dataclass(frozen=True)
class Batch:
    """Its pages are shuffled."""

    lengths: tuple[int, ...]
    queries: int = 1
    page: int = 16
    heads: int = 32
    key_heads: int = 8
    size: int = 128
    dtype: str = "bfloat16"  # Of the pages.
    latent_size: int | None = None

    @property
    def cache_bytes(self) -> int:
        vectors = sum(self.lengths) * self.key_heads * (1 if self.latent_size else 2)
        return vectors * self.size * jnp.dtype(self.dtype).itemsize

    def arrays(self) -> tuple[jax.Array, ...]:
        counts = -(-np.array(self.lengths) // self.page)
        table = np.zeros((len(counts), counts.max()), np.int32)
        is_used = np.arange(counts.max())[None] < counts[:, None]
        table[is_used] = np.random.default_rng(0).permutation(counts.sum())
        query = random_normal(0, (len(counts), self.queries, self.heads, self.size), "bfloat16")
        shape = (int(counts.sum()), self.page, self.key_heads, self.size)
        pools = (random_normal(seed, shape, self.dtype) for seed in (1, 2))
        return query, *pools, jnp.asarray(table), jnp.array(self.lengths, np.int32)

    def attend(
        self, query: jax.Array, keys: jax.Array, values: Any, *tables: jax.Array, **options: Any
    ) -> Any:
        values = None if self.latent_size else values
        return jaxplay.paged_attention(
            query, keys, values, *tables, value_size=self.latent_size, **options
        )


def spread(least: int, most: int, count: int) -> tuple[int, ...]:
    return tuple(
        np.random.default_rng(0).permutation(np.linspace(least, most, count).astype(int)).tolist()
    )


BATCHES = {
    "decode": Batch(spread(512, 8192, 64)),
    "decode-256": Batch(spread(512, 8192, 64), page=256),
    "verify": Batch(spread(512, 8192, 32), queries=4),
    "verify-256": Batch(spread(512, 8192, 32), queries=4, page=256),
    "prefill": Batch(spread(4096, 8192, 4), queries=2048),
    "one-long": Batch((131072, *[512] * 63)),
    "decode-e4m3": Batch(spread(512, 8192, 64), dtype="float8_e4m3fn"),
    "decode-int8": Batch(spread(512, 8192, 64), dtype="int8"),
    "prefill-e4m3": Batch(spread(4096, 8192, 4), queries=2048, dtype="float8_e4m3fn"),
    "latent": Batch((4096,) * 64, heads=16, key_heads=1, size=576, latent_size=512),
}


def _fa3(
    splits: int,
    query: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    table: jax.Array,
    lengths: jax.Array,
) -> Any:
    from flash_attn3_jax import flash_mha_with_kvcache

    return flash_mha_with_kvcache(
        query,
        keys,
        values,
        cache_seqlens=lengths,
        page_table=table,
        is_causal=True,
        num_splits=splits,
    )


def _timed(calls: dict[str, Callable[[], Any]], rounds: int) -> Times:
    contenders = {
        name: Contender(call, jax.block_until_ready, list) for name, call in calls.items()
    }
    return {name: round(1e6 * x, 1) for name, x in time_interleaved(contenders, rounds).items()}


def time_batch(batch: Batch, rounds: int) -> Times:
    """Each must agree with `math` on the first sequence's last query."""
    query, *pools, table, lengths = arrays = batch.arrays()
    wanted = batch.attend(query[:1, -1:], *pools, table[:1], lengths[:1], implementation="math")
    functions = {
        "jaxplay": batch.attend,
        **{
            name: functools.partial(batch.attend, implementation=name)
            for name in ("flash", "efficient")
        },
    }
    if batch.dtype == "bfloat16" and not batch.latent_size:
        functions |= {"fa3": functools.partial(_fa3, 1), "fa3-split": functools.partial(_fa3, 4)}
    calls = {}
    for name, function in functions.items():
        call = functools.partial(jax.jit(function), *arrays)
        try:
            error = relative_error([call()[:1, -1:]], [wanted])
        except (ImportError, jaxplay.BackendUnavailableError):
            continue
        if not error < 0.02:
            raise RuntimeError(f"{name} has a relative error of {error}")
        calls[name] = call
    return _timed(calls, rounds)


def time_mixed(rounds: int) -> Times:
    """62 sequences that decode and two prefills, in one call and in two."""
    batch = Batch((*spread(512, 8192, 62), 4096, 8192))
    query, *pools, table, lengths = batch.arrays()
    prompts = random_normal(3, (2, 2048, *query.shape[2:]), "bfloat16")
    tokens = jnp.concatenate([query[:62, 0], *prompts])
    starts = jnp.array([*range(63), 62 + 2048, 62 + 4096])
    parts = [(query[:62], table[:62], lengths[:62]), (prompts, table[62:], lengths[62:])]
    together = jax.jit(batch.attend)
    apart = jax.jit(lambda pools, parts: [batch.attend(q, *pools, *rest) for q, *rest in parts])
    calls = {
        "together": lambda: together(tokens, *pools, table, lengths, query_starts=starts),
        "apart": lambda: apart(pools, parts),
    }
    return _timed(calls, rounds)


def _in_place(step: Callable[..., Any], state: Any, *others: Any) -> Callable[[], Any]:
    """Calls `step` again and again on the state that it last gave."""
    jitted, held = jax.jit(step, donate_argnums=0), [state]

    def call() -> Any:
        held[0] = jitted(held[0], *others)
        return held[0]

    return call


def time_writes(rounds: int) -> Times:
    """One token for each of 64 sequences. The call from Python takes most of the time."""
    new, table = random_normal(0, (64, 1, 8, 128), "bfloat16"), jnp.arange(64)[:, None]
    calls = {
        f"{pages >> 5} MB": _in_place(
            jaxplay.write_pages,
            jnp.zeros((pages, 16, 8, 128), new.dtype),
            new,
            table,
            jnp.ones(64, np.int32),
        )
        for pages in (2**10, 2**16)
    }
    return _timed(calls, rounds)


def time_layers(rounds: int, layers: int = 8) -> Times:
    """A pool for each layer in an unrolled loop, and one pool that `scan` carries."""
    query, pool, _, table, lengths = Batch((2048,) * 32).arrays()

    def layer(x: jax.Array, pools: Any, table: jax.Array) -> tuple[jax.Array, Any]:
        pools = [jaxplay.write_pages(each, x[:, :, :8], table, lengths) for each in pools]
        return x + jaxplay.paged_attention(x, *pools, table, lengths), pools

    def unrolled(state: Any, table: jax.Array) -> Any:
        x, caches = state
        for i in range(layers):
            x, caches[i] = layer(x, caches[i], table)
        return jnp.tanh(x), caches

    def scanned(state: Any, table: jax.Array) -> Any:
        x, pools = jax.lax.scan(
            lambda state, i: (layer(*state, table + i * len(pool)), None), state, np.arange(layers)
        )[0]
        return jnp.tanh(x), pools

    apart = [[pool.copy(), pool.copy()] for _ in range(layers)]
    joined = [jnp.tile(pool, (layers, 1, 1, 1)) for _ in range(2)]
    calls = {
        "unrolled": _in_place(unrolled, (query.copy(), apart), table),
        "scan": _in_place(scanned, (query.copy(), joined), table),
    }
    return _timed(calls, rounds)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.serving", description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--output", type=Path, help="a file for the times, as JSON")
    options = parser.parse_args()
    if not cuda.is_available():
        parser.error("this needs a CUDA GPU, and jaxplay installed with its `cuda13` extra")

    cases = {name: functools.partial(time_batch, batch) for name, batch in BATCHES.items()}
    cases |= {"mixed": time_mixed, "write_pages": time_writes, "layers": time_layers}
    run: dict[str, Any] = {"device": jax.devices()[0].device_kind, "serving": {}}
    for name, measure in cases.items():
        times = run["serving"][name] = measure(options.rounds)
        rate = (
            f"{BATCHES[name].cache_bytes / times['jaxplay'] / 1e6:.2f} TB/s"
            if name in BATCHES
            else ""
        )
        print(name, times, rate, flush=True)
        if options.output:
            options.output.write_text(json.dumps(run, indent=1) + "\n")


if __name__ == "__main__":
    main()
