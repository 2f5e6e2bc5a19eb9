"""Which peers are worth timing on a case. Compiling and tuning all of them takes far longer."""

import fnmatch

from benchmarks.workloads.cases import Case
from benchmarks.workloads.mods import RULES

_BESIDE_FLASH_ATTENTION_2 = ["d128-4k-causal *", "d64-4k *", "d256-*", "decode-b*"]

# Where each has been the fastest on an H200, or within 5% of it. torch-nhwc also stands by on
# depthwise layers, where XLA's autotuner can pick a very slow algorithm, and torch-cudnn on
# unmasked training, where fa3 can return NaN.
_STRONG_ON = {
    "jaxplay": ["*"],
    "jaxplay-tuned": ["vae-*", "resnet-1x1 *"],  # These are close calls for the estimates.
    "jaxplay-mask": ["d128-1k-causal *", "d128-4k-causal *"],
    "jaxplay-mask-mod": ["d128-4k-causal *"],
    "jaxplay-efficient": _BESIDE_FLASH_ATTENTION_2,
    "fa3": ["d128-*", "llama-*", "window-*", "mqa-*", "tp-*"],
    "jax-xla": ["swin-*", "temporal-*", "vae-*", "f32-d128-*", "decode-f32-*"],
    "jax-cudnn": [
        *("d128-* fwd", "d64-*", "d256-*", "window-* fwd", "decode-b*"),
        *("gemma-* fwd", "cross-77-b2 fwd", "clip-* fwd"),
    ],
    "torch-cudnn": [
        *("d128-1k-causal *", "d128-16k fwd", "d128-*k train", "d64-*", "d256-*"),
        *("gpt2-* train", "vit-*", "cross-* fwd", "mla-* train", "decode-b*"),
        *("mqa-*", "tp-*", "gemma-*", "cross-77-b2 *", "clip-*"),
    ],
    "torch-flash": ["gpt2-* fwd", "cross-* train", *_BESIDE_FLASH_ATTENTION_2],
    "torch-efficient": ["swin-*", "temporal-*", "f32-d128-*", "decode-f32-*"],
    "torch-flex": ["packed-*", "f32-2k fwd", *(f"{name} *" for name in RULES)],
    "tokamax": [
        *("d128-16k* fwd", "d256-* fwd", "window-* fwd", "mla-* fwd"),
        *("softcap-*", "t5-*", "cross-* train", "f32-2k train"),
    ],
    "jaxplay-accelerate": ["conv-*", "depthwise-*", "d64-4k-causal+*"],
    "lax.conv": ["*"],  # It is what a JAX user has today.
    "jnp-by-hand": ["mamba-*", "long-*"],
    "torch-nchw": ["replk-*", "resnet-1x1 fwd", "filterbank-* fwd"],
    "torch-nhwc": [
        *("resne*", "unet*", "whisper-*", "video-*", "mobilenet-*", "convnext-*"),
        *("conformer-*", "wavenet-*", "filterbank-*"),
    ],
}


def is_close_rival(peer: str, case: Case, mode: str) -> bool:
    """Whether to time this peer. A nearby case has the rivals of the one it is named after."""
    titles = [f"{name} {mode}" for name in (case.name, case.name.partition("+")[0])]
    return any(fnmatch.filter(titles, pattern) for pattern in _STRONG_ON.get(peer, ()))
