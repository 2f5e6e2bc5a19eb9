"""Loads the C++ extension, if it was built, and registers its handler with XLA."""

import importlib
from types import ModuleType

import jax

# One handler serves them all. The names make HLO and profiles readable, and exports keep them.
TARGETS = (
    "jaxplay_attention_fwd",
    "jaxplay_attention_bwd",
    "jaxplay_efficient_attention_fwd",
    "jaxplay_efficient_attention_bwd",
    "jaxplay_conv_fwd",
    "jaxplay_conv_input_grad",
    "jaxplay_conv_filter_grad",
)


def _load() -> tuple[ModuleType | None, str | None]:
    try:
        module = importlib.import_module("jaxplay._ffi")
    except ImportError as error:
        return None, str(error)
    for target in TARGETS:
        jax.ffi.register_ffi_target(target, module.launch_handler(), platform="CUDA")
    return module, None


module, load_error = _load()
