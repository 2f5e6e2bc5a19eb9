import concurrent.futures
import dataclasses
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from jaxplay._conv.backends import partials
from jaxplay._runtime import cache, compile
from jaxplay._runtime.arguments import ArgumentLayout
from jaxplay._runtime.kernel import Kernel, included_by


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXPLAY_CACHE_DIR", str(tmp_path / "kernels"))
    return tmp_path / "kernels"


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


def test_processes_race_for_the_same_entries(folder):
    script = """
import runpy, sys
cached = runpy.run_path(sys.argv[1])["cached"]
for key in range(60):
    content = bytes([key]) * 200_000
    assert cached(str(key), lambda: content) == content
"""
    racers = [subprocess.Popen([sys.executable, "-c", script, cache.__file__]) for _ in range(4)]
    assert [racer.wait() for racer in racers] == [0] * 4
    assert [entry.suffix for entry in folder.iterdir()] == [".kernel"] * 60


def test_a_kernel_depends_on_the_headers_that_it_includes_and_no_others():
    names = included_by("attention/efficient/forward.cuh")
    assert {"attention/softmax.cuh", "attention/logits.cuh", "ptx/mma.cuh"} <= names
    assert not any(name.startswith(("conv/", "attention/flash/")) for name in names)


def small_kernel(dtype, **arguments):
    layout = ArgumentLayout(
        {
            "partials": None,
            "total": None,
            "values": np.int64(0),
            "split_stride": np.int64(0),
            "splits": 0,
        }
        | arguments
    )
    config = partials._Config(np.dtype(dtype), ways=4)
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
