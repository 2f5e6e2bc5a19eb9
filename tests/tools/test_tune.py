"""`tune` and `load_tuning`. The candidates really run, but the tests say what each one takes."""

import concurrent.futures
import json
import multiprocessing
import re
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jaxplay
from jaxplay._dispatch import operations
from jaxplay._dispatch.tuning import files
from jaxplay._dispatch.tuning.table import Entry, Table
from jaxplay._ops.attention.backends.xla import math_chunks
from jaxplay._ops.conv.backends import xla
from jaxplay._tools.explain import timing
from jaxplay.backends import cuda
from tests.sharding.meshes import mesh_of, placed
from tests.support.cudnn import with_cudnn
from tests.support.helpers import (
    assert_close,
    kernel_calls,
    normal,
    patched,
    shaped,
    training,
    with_multiprocessors,
)

FIXTURE = Path(__file__).parents[1] / "fixtures" / "tuning_v1.json"
X, W, Q = normal([(2, 9, 9, 64), (3, 3, 64, 64), (2, 200, 2, 32)], jnp.bfloat16)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "new" / "tuning.json"


def winning(**times):
    """Any other candidate takes 100 us."""

    def in_turns(functions, _):
        return {name: times.get(name.split()[0], 100) for name in functions}

    return mock.patch.object(timing, "in_turns", side_effect=in_turns)


def conv(x, w):
    return jaxplay.conv(x, w, padding=1)


def attend(q, **options):
    return jaxplay.dot_product_attention(q, q, q, **{"is_causal": True} | options)


def choices(function, *arguments):
    return [(row.backend, row.choice) for row in jaxplay.explain(function, *arguments).rows]


def calls(function, *arguments):
    return kernel_calls(function.lower(*arguments))


@pytest.mark.kernel
def test_the_winner_runs_in_a_function_that_was_jitted_before(path, capsys):
    jitted = jax.jit(lambda x, w: conv(conv(x, w), w))
    before = jitted(X, W)
    assert choices(jitted, X, W) == [("implicit_gemm", "estimated")] * 2
    with winning(xla=50, direct=70) as timer:
        report = jaxplay.tune(jitted, X, W, path=path)
        assert jaxplay.tune(jitted, X, W, path=path) == report
    assert timer.call_count == 1
    assert "timing 1 of 1" in capsys.readouterr().err
    (row,) = report.rows
    assert (row.op, row.calls, row.before, row.after) == ("conv", 2, "implicit_gemm", "xla")
    assert row.microseconds == {"implicit_gemm": 100, "direct": 70, "xla": 50}
    assert "took 200 us, and now take 100 us" in repr(report)
    assert "<td" in report._repr_html_()
    assert choices(jitted, X, W) == [("xla", "measured")] * 2
    assert "xla (measured)" in repr(jaxplay.explain(jitted, X, W))
    assert not calls(jitted, X, W)
    assert_close(jitted(X, W), before, 1e-2)
    with cuda.conv_kernel([cuda.ConvBackend.IMPLICIT_GEMM, cuda.ConvBackend.DIRECT]):
        assert choices(conv, X, W) == [("direct", "measured")]
    assert choices(conv, X[:1], W) == [("implicit_gemm", "estimated")]


@pytest.mark.kernel
def test_real_times_are_kept_where_later_processes_find_them(tmp_path):
    with mock.patch.object(files, "cache_folder", lambda: tmp_path):
        (row,) = jaxplay.tune(attend, shaped(*Q.shape)).rows
        assert all(time > 0 for time in row.microseconds.values())
        assert row.after_microseconds <= row.before_microseconds
        with (
            files.loaded(None),
            mock.patch.object(files, "_found_unasked", files._found_unasked.__wrapped__),
        ):
            assert choices(attend, Q) == [(row.after.split()[0], "measured")]
            with patched(jax.distributed, "is_initialized", lambda: True):
                assert choices(attend, Q) == [("flash", "estimated")]


@pytest.mark.kernel
def test_a_small_gain_or_a_wrong_result_does_not_win(path):
    def wrong(problem, policy, x, product=xla.product):
        return [1.2 * each for each in product(problem, policy, x)]

    with winning(xla=1, direct=98), patched(xla, "product", wrong):
        (row,) = jaxplay.tune(conv, X, W, path=path).rows
    assert (row.after, row.microseconds["xla"]) == ("implicit_gemm", None)
    assert choices(conv, X, W) == [("implicit_gemm", "measured")]


@pytest.mark.kernel
def test_a_wrong_gradient_does_not_win(path):
    def wrong(*arguments, gradients=math_chunks.gradients):
        return jax.tree.map(jnp.negative, gradients(*arguments))

    with winning(math=1), patched(math_chunks, "gradients", wrong):
        (row,) = jaxplay.tune(training(attend), Q, path=path).rows
    assert (row.after, row.microseconds["math in chunks"]) == ("flash", None)


@pytest.mark.kernel
@pytest.mark.half_slow
@pytest.mark.parametrize("winner", ["efficient", "math"])
def test_attention_is_tuned_apart_for_training(path, winner):
    step = training(attend)
    # On the emulator's three, XLA's forward would be too slow to be worth measuring.
    with with_multiprocessors(16):
        before = jax.jit(step)(Q)
        with winning(**{winner: 50}):
            (row,) = jaxplay.tune(step, Q, path=path).rows
        assert (row.op, row.before) == ("attention_grad", "flash")
        assert choices(step, Q) == [(winner, "measured")] * 2
        assert choices(attend, Q) == [("flash", "estimated")]
        assert_close(jax.jit(step)(Q), before, 1e-2)


@pytest.mark.emulator
def test_cudnn_can_win_inference_and_leave_training_one_forward(path):
    with with_cudnn(), winning(cudnn=50):
        jaxplay.tune(jax.vmap(attend), Q, path=path)
        assert choices(jax.vmap(attend), Q) == [("cudnn", "measured")]
        assert calls(jax.jit(training(attend)), Q).count("jaxplay_attention_fwd") == 1
        before = jax.jit(training(attend))(Q)
        jaxplay.tune(training(attend), Q, path=path)
        assert choices(training(attend), Q) == [("cudnn", "measured")] * 2
        assert_close(jax.jit(training(attend))(Q), before, 1e-2)
        # The backward's shape was not tuned, so it runs on a kernel, which needs a log-sum-exp.
        twice = jax.jit(lambda q: jax.vmap(jax.vjp(attend, q)[1])(jnp.stack([before[0]] * 2))[0])
        assert_close(twice(Q)[1], before[1], 1e-2)


@pytest.mark.kernel
@pytest.mark.slow
def test_a_training_step_with_a_fused_norm(path):
    def layer(x, w):
        y = jax.lax.conv_general_dilated(x, w, (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC"))
        return jax.nn.silu(jax.nn.standardize(y.astype(np.float32), (0, 1, 2))).astype(x.dtype)

    step = training(jaxplay.accelerate(lambda x, w: layer(layer(x, w), w)))
    before = jax.jit(step)(X, W)
    with winning(xla=50):
        rows = jaxplay.tune(step, X, W, path=path).rows
    assert {row.op for row in rows} == {"conv", "conv_input_grad", "conv_filter_grad"}
    assert all(None not in row.microseconds.values() for row in rows)
    assert {each for each in choices(step, X, W) if each[1]} == {
        ("xla", "measured"),
        ("implicit_gemm", "measured"),
    }
    assert_close(jax.jit(step)(X, W), before, 2e-2)


@pytest.mark.emulator
@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_a_sharded_call_is_tuned_on_one_devices_share(path, kind):
    mesh = mesh_of(kind, x=2)
    arrays = placed([X, W], [P("x"), P()], mesh)
    with winning(xla=50), jax.set_mesh(mesh):
        jaxplay.tune(conv, *arrays, path=path)
        assert 'target="jaxplay' not in jax.jit(conv).lower(*arrays).compile().as_text()
        assert choices(conv, *arrays) == [("xla", "measured")]
    assert choices(conv, X[:1], W) == [("xla", "measured")]


@pytest.mark.kernel
def test_no_candidate_is_tried_that_would_change_what_is_promised():
    def rivals(function, *arguments):
        (row,) = jaxplay.explain(function, *arguments).rows
        return set(operations.BY_PRIMITIVE[row._share.primitive.name].trial(row._share).rivals)

    long = shaped(2, 4096, 8), shaped(1024, 8, 8)
    assert "fft" not in rivals(jaxplay.conv, *long)
    with jaxplay.math_mode("fast"):
        assert "fft" in rivals(jaxplay.conv, *long)
    with jaxplay.deterministic():
        assert rivals(conv, X, W) == {"implicit_gemm", "direct"}
        assert rivals(attend, Q) == {"flash", "efficient"}
    stencil = shaped(2, 99, 99, 2, dtype="f4"), shaped(3, 3, 2, 2, dtype="f4")
    assert "implicit_gemm" not in rivals(conv, *stencil)
    with jaxplay.math_mode("fast", "8bit"):
        assert not rivals(conv, X, W)
    assert not rivals(lambda q: attend(q, key_value_seq_lengths=np.array([9, 200])), Q)
    assert not rivals(lambda q: attend(q, implementation="flash"), Q)
    assert rivals(lambda q: attend(q, precision="highest"), Q.astype("f4")) == {"efficient"}


@pytest.mark.emulator
def test_a_file_of_version_1_opens_whole():
    jaxplay.load_tuning(FIXTURE)
    entries = json.loads(FIXTURE.read_text())["entries"]
    assert [entry._asdict() for entry in files.current().entries] == entries
    assert choices(conv, X, W) == [("direct", "measured")]
    assert choices(training(attend), Q) == [("efficient", "measured")] * 2
    # One entry is for another GPU, and the other's winner does not exist.
    assert choices(conv, X[:1], W) == [("implicit_gemm", "estimated")]
    assert choices(attend, Q) == [("flash", "estimated")]


ENTRY = {"gpu": "a", "call": "b", "estimate": "c", "microseconds": {"c": 1}}


@pytest.mark.parametrize(
    "content",
    [b"", b"\xff\x00{", b"[]", b'{"version": 1}', b'{"version": 2}', FIXTURE.read_bytes()[:300]]
    + [
        json.dumps({"version": 1, "entries": [ENTRY | change]}).encode()
        for change in [{"gpu": []}, {"estimate": "d"}, {"other": 1}, {"microseconds": 3}]
        + [{"microseconds": {"c": time}} for time in (None, "1", -1, float("nan"))]
    ],
    ids=lambda _: "",
)
def test_a_damaged_file_is_named(tmp_path, content):
    (path := tmp_path / "tuning.json").write_bytes(content)
    with pytest.raises(ValueError, match=re.escape(str(path))):
        jaxplay.load_tuning(path)
    with pytest.raises(ValueError, match=re.escape(str(path))):
        jaxplay.tune(conv, X, W, path=path)
    in_cache = mock.patch.object(files, "default_path", lambda: path)
    with in_cache, pytest.warns(UserWarning, match="uses its estimates"):
        assert not files._found_unasked.__wrapped__().entries
    assert path.read_bytes() == content


def write_entries(path, writer):
    for number in range(40):
        files.add(path, Table([Entry(writer, str(number), "c", {"c": 1})]))


@pytest.mark.slow
def test_processes_that_write_at_once_lose_no_entry(path):
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(3, context) as pool:
        list(pool.map(write_entries, [path] * 3, "abc"))
    assert len(files.read(path).entries) == 120


def test_a_writer_that_stops_half_way_damages_nothing(path):
    def half_written(self, text):
        self.write_bytes(text[:50].encode())
        raise KeyboardInterrupt

    write_entries(path, "a")
    with mock.patch.object(Path, "write_text", half_written), pytest.raises(KeyboardInterrupt):
        write_entries(path, "b")
    write_entries(path, "c")
    assert {entry.gpu for entry in files.read(path).entries} == {"a", "c"}


def test_with_no_gpu_there_is_nothing_to_tune(path, cpu_unless_marked):
    assert "Nothing to tune" in repr(jaxplay.tune(jnp.matmul, X, X.mT, path=path))
    assert not path.parent.exists()
    with pytest.raises(TypeError, match="path must be"):
        jaxplay.tune(conv, X, W, path=3)


@pytest.mark.nvrtc
def test_an_assumed_gpu_cannot_be_tuned(path, hopper):
    with pytest.raises(ValueError, match="outside assume_device"):
        jaxplay.tune(conv, X, W, path=path)
