import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parents[1]
TINY = ["--width=64", "--layers=1", "--length=32", "--batch=4", "--steps=40"]


def run(*arguments, **environment):
    path = os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])
    return subprocess.run(
        [sys.executable, ROOT / "examples" / "train.py", *map(str, arguments)],
        env={**os.environ, "PYTHONPATH": path, **environment},
        capture_output=True,
        text=True,
        timeout=300,
    )


def test_it_learns_the_users_text(tmp_path):
    (tmp_path / "text").write_text("the quick brown fox. " * 200)
    done = run(tmp_path / "text", *TINY, "--save-losses", tmp_path / "losses", JAX_PLATFORMS="cpu")
    assert done.returncode == 0, done.stderr
    losses = json.loads((tmp_path / "losses").read_text())
    assert losses[0] > 5 > 0.5 > losses[-1]
    for expected in ("runs on math", "runs on xla", "no CUDA device", "tokens/s", "quick brown"):
        assert expected in done.stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["no-such-file"], "cannot read no-such-file"),
        ([os.devnull], "the text has 0 bytes"),
        (["--backend=kernels"], "there is no CUDA device"),
    ],
)
def test_it_explains_what_it_cannot_do(arguments, message):
    done = run(*arguments, *TINY, JAX_PLATFORMS="cpu")
    assert done.returncode != 0
    assert message in done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.gpu
@pytest.mark.xdist_group("example")
def test_the_kernels_give_the_loss_curve_of_xla(tmp_path):
    def train(backend):
        return run(f"--backend={backend}", "--steps=200", "--save-losses", tmp_path / backend)

    backends, curves = ("kernels", "xla"), {}
    with ThreadPoolExecutor() as pool:
        runs = pool.map(train, backends)
    for backend, done in zip(backends, runs):
        assert done.returncode == 0, done.stderr
        print(done.stdout)
        assert done.stdout.count("runs on flash") >= 2 or backend == "xla"
        assert done.stdout.count("runs on implicit_gemm") >= 3 or backend == "xla"
        curves[backend] = np.reshape(json.loads((tmp_path / backend).read_text()), (10, -1)).mean(1)
    np.testing.assert_allclose(curves["kernels"], curves["xla"], rtol=0.03)
    assert curves["kernels"][-1] < 1.5
