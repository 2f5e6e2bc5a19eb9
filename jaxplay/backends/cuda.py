"""Which back end runs a call on a CUDA device, and why. Named after `torch.backends.cuda`."""

from jaxplay._attention.params import SDPAParams, can_use_flash_attention
from jaxplay._attention.settings import (
    SDPBackend,
    allow_fp16_bf16_reduction_math_sdp,
    enable_flash_sdp,
    enable_math_sdp,
    flash_sdp_enabled,
    fp16_bf16_reduction_math_sdp_allowed,
    math_sdp_enabled,
    sdpa_kernel,
)
from jaxplay._conv.api import ConvParams, can_use_implicit_gemm_conv
from jaxplay._conv.select import ConvBackend, conv_kernel
from jaxplay._runtime import device as _device
from jaxplay._runtime import extension as _extension
from jaxplay._runtime.device import assume_device

__all__ = [
    "ConvBackend",
    "ConvParams",
    "SDPAParams",
    "SDPBackend",
    "allow_fp16_bf16_reduction_math_sdp",
    "assume_device",
    "can_use_flash_attention",
    "can_use_implicit_gemm_conv",
    "conv_kernel",
    "enable_flash_sdp",
    "enable_math_sdp",
    "flash_sdp_enabled",
    "fp16_bf16_reduction_math_sdp_allowed",
    "is_available",
    "is_built",
    "is_flash_attention_available",
    "math_sdp_enabled",
    "sdpa_kernel",
]


def is_built() -> bool:
    """Whether jaxplay was installed with its C++ extension. Says nothing of the machine."""
    return _extension.module is not None


def is_available() -> bool:
    """Whether this process has a CUDA device, the extension and NVRTC."""
    device = _device.present_device()
    return device is not None and not _device.missing_tools(device)


def is_flash_attention_available() -> bool:
    """Whether `flash` can run any call on the present or assumed device."""
    return not _device.why_not_hopper(_device.current_device())
