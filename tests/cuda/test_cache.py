import concurrent.futures
import dataclasses
import os
import subprocess
import sys
import threading
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest

import jaxplay
from jaxplay._cuda import cache, compile
from jaxplay._cuda.arguments import ArgumentLayout
from jaxplay._cuda.kernel import Kernel, included_by
from jaxplay._ops.conv.backends import epilogue, partials
from tests.support.helpers import lower_for_cuda, shaped


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    stop_compiling()
    monkeypatch.setenv("JAXPLAY_CACHE_DIR", str(tmp_path / "kernels"))
    yield tmp_path / "kernels"
    stop_compiling()


def stop_compiling():
    """Kernels in the background must meet neither another test's folder nor its mocks."""
    compile._background._pool.shutdown(cancel_futures=True)
    compile._background.reset()


def test_the_default_folder_is_the_users_cache(monkeypatch):
    monkeypatch.delenv("JAXPLAY_CACHE_DIR")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setenv("HOME", "/home/user")
    assert cache.cache_folder() == Path("/home/user/.cache/jaxplay")
    monkeypatch.setenv("XDG_CACHE_HOME", "/fast")
    assert cache.cache_folder() == Path("/fast/jaxplay")


@pytest.mark.parametrize(
    "damage",
    [lambda e: e[:-1], lambda e: b"", lambda e: e[:-1] + b"?"],
    ids=["cut", "empty", "changed"],
)
def test_a_damaged_entry_is_rebuilt(folder, damage):
    assert cache.cached("key", lambda: b"first") == cache.cached("key", lambda: b"unused")
    (entry,) = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert cache.cached("key", lambda: b"second") == b"second"
    assert cache.cached("key", lambda: b"unused") == b"second"


def test_a_folder_that_cannot_be_written_only_loses_the_caching(folder):
    folder.write_text("A file in the way stops root too, which permissions would not.")
    assert cache.cached("key", lambda: b"first") == b"first"
    assert cache.cached("key", lambda: b"second") == b"second"


@pytest.mark.parametrize(("megabytes", "kept"), [(100, 60), (1, 5)])
def test_processes_race_for_the_same_entries(folder, monkeypatch, megabytes, kept):
    monkeypatch.setenv("JAXPLAY_CACHE_MEGABYTES", str(megabytes))
    script = """
import runpy, sys
cached = runpy.run_path(sys.argv[1])["cached"]
for key in range(60):
    content = bytes([key]) * 200_000
    assert cached(str(key), lambda: content) == content
"""
    racers = [subprocess.Popen([sys.executable, "-c", script, cache.__file__]) for _ in range(4)]
    assert [racer.wait() for racer in racers] == [0] * 4
    suffixes = [entry.suffix for entry in folder.iterdir()]
    # Room that another process's draft took may stay empty.
    assert set(suffixes) == {".kernel"}
    assert len(suffixes) == kept if kept == 60 else len(suffixes) <= kept


def test_past_the_limit_the_entries_used_longest_ago_go(folder, monkeypatch):
    monkeypatch.setenv("JAXPLAY_CACHE_MEGABYTES", "1")
    folder.mkdir()
    (folder / "notes.kernel").write_bytes(bytes(2**21))  # Not the cache's own.
    for age, key in enumerate("abc"):
        cache.cached(key, lambda: bytes(300_000))
        os.utime(cache._path(key), (age, age))
    assert cache.load("a")
    cache.cached("d", lambda: bytes(300_000))
    assert [key for key in "abcd" if cache.load(key)] == ["a", "c", "d"]
    assert (folder / "notes.kernel").exists()


def test_small_entries_keep_to_the_limit_without_a_listing_for_each(folder, monkeypatch):
    monkeypatch.setenv("JAXPLAY_CACHE_MEGABYTES", "0.25")
    with mock.patch.object(cache, "_trim", wraps=cache._trim) as trim:
        for key in range(600):
            cache.cached(str(key), lambda: bytes(500))
    assert 0.98 < sum(path.stat().st_size for path in folder.iterdir()) / 2**18 < 1.02
    assert trim.call_count < 150


@pytest.mark.parametrize("limit", ["much", "-1", "nan"])
def test_a_bad_limit_is_named(monkeypatch, limit):
    monkeypatch.setenv("JAXPLAY_CACHE_MEGABYTES", limit)
    with pytest.raises(ValueError, match="JAXPLAY_CACHE_MEGABYTES must be a number"):
        cache.cached("key", bytes)


def test_a_kernel_depends_on_the_headers_that_it_includes_and_no_others():
    names = included_by("attention/efficient/forward.cuh")
    assert {"attention/scores/softmax.cuh", "attention/scores/logits.cuh", "ptx/mma.cuh"} <= names
    assert not any(name.startswith(("conv/", "attention/flash/")) for name in names)


def small_kernel(dtype, **arguments):
    fused, of_epilogue = epilogue.omitted(np.dtype(dtype))
    layout = ArgumentLayout(
        {
            "partials": None,
            "total": None,
            "values": np.int64(0),
            "split_stride": np.int64(0),
            "splits": 0,
            "channels": 0,
            "epilogue": of_epilogue,
        }
        | arguments
    )
    config = partials._Config(fused, ways=4)
    kernel = Kernel("sum", "conv/sum_partials.cuh", "SumPartials", config, 256, 4096)
    return dataclasses.replace(kernel, fields=tuple(layout.fields), argument_bytes=len(layout.data))


@pytest.mark.nvrtc
def test_threads_compile_at_once_and_later_calls_read_the_disk(folder):
    kernels = [small_kernel(np.float16), small_kernel(np.float32)] * 3
    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        images = list(pool.map(lambda kernel: compile.cubin(kernel, (9, 0)), kernels))
    assert all(image.startswith(b"\x7fELF") for image in images)
    assert len(set(images)) == len(list(folder.iterdir())) == 2
    compile.cubin.cache_clear()
    with mock.patch.object(compile, "compile_kernel", side_effect=AssertionError):
        assert compile.cubin(kernels[0], (9, 0)) == images[0]


@pytest.mark.nvrtc
def test_arguments_that_disagree_with_the_kernel_do_not_compile():
    with pytest.raises(RuntimeError, match=r"(?s)could not compile sum.*static assertion"):
        compile.compile_kernel(small_kernel(np.float16, split_stride=0), (9, 0))


@pytest.fixture
def lower_with(monkeypatch, hopper):
    """A function that lowers two convolutions, given a stand-in for NVRTC."""
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1})
    stop_compiling()

    def lower(stand_in):
        def layers(x, w):
            return jaxplay.conv(jaxplay.conv(x, w, groups=8), w[:2], groups=8)

        jax.clear_caches()
        compile.cubin.cache_clear()
        with mock.patch.object(compile, "compile_kernel", stand_in):
            lower_for_cuda(layers, shaped(2, 99, 8), shaped(3, 1, 8))

    yield lower
    compile.cubin.cache_clear()
    jax.clear_caches()


@pytest.mark.nvrtc
def test_a_programs_kernels_compile_at_once_and_each_only_once(lower_with):
    both, compiled = threading.Barrier(2, timeout=60), []

    def stand_in(kernel, _):
        both.wait()
        compiled.append(kernel)
        return b"code", ""

    lower_with(stand_in)
    lower_with(stand_in)
    assert len(compiled) == len(set(compiled)) == 2


@pytest.mark.nvrtc
def test_a_long_wait_is_explained_once(lower_with, monkeypatch, caplog, folder):
    monkeypatch.setattr(compile, "_QUIET_SECONDS", 0)
    lower_with(lambda *_: (b"code", ""))
    assert caplog.messages == [
        f"jaxplay is compiling its CUDA kernels. Later runs will find them in {folder}."
    ]
