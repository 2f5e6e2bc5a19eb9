"""Loads the C++ extension, if it was built, and registers its handlers with XLA."""

import importlib
from pathlib import Path
from types import ModuleType

import jax

# Every target runs a launch plan. The names make HLO and profiles readable, and exports keep them.
_PRODUCTS = ("fwd", "input_grad", "filter_grad")
_FFT_TARGETS = tuple(f"jaxplay_fft_conv_{product}" for product in _PRODUCTS)
TARGETS = (
    "jaxplay_attention_fwd",
    "jaxplay_attention_bwd",
    "jaxplay_efficient_attention_fwd",
    "jaxplay_efficient_attention_bwd",
    *(f"jaxplay_{kind}_{product}" for kind in ("conv", "direct_conv") for product in _PRODUCTS),
    *_FFT_TARGETS,
)


def export_checks() -> list[jax.export.DisabledSafetyCheck]:
    """The `disabled_checks` with which `jax.export` accepts jaxplay's kernels.

    An export holds its kernels' machine code, so it runs on one compute capability only. The
    process that loads it must import jaxplay.

    >>> exported = jax.export.export(jax.jit(model), disabled_checks=export_checks())(x)
    """
    return [jax.export.DisabledSafetyCheck.custom_call(target) for target in TARGETS]


def remedy() -> str:
    """What to do if the extension did not load."""
    root = Path(__file__).parents[2]
    if (root / "CMakeLists.txt").exists():
        return (
            f"Python found jaxplay's source tree in {root}, which holds no built extension. Run "
            "from another folder to use the installed package, or build with `pip install -e .`."
        )
    return "Reinstall jaxplay on Linux with a C++20 compiler."


def _load() -> tuple[ModuleType | None, str | None]:
    try:
        module = importlib.import_module("jaxplay._ffi")
    except ImportError as error:
        return None, str(error)
    for target in TARGETS:
        handler = module.fft_handler() if target in _FFT_TARGETS else module.launch_handler()
        stages = {"initialize": module.load_handler(), "execute": handler}
        jax.ffi.register_ffi_target(target, stages, platform="CUDA")
    return module, None


module, load_error = _load()
