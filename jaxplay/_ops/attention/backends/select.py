"""The attention back ends, and which of them runs each pass of a call."""

import dataclasses
import hashlib
from collections.abc import Sequence

import jax

from jaxplay._base.checks import require_choice
from jaxplay._cuda.device import missing_tools
from jaxplay._dispatch.features import TRAINING, Pass, options_in_use
from jaxplay._dispatch.select import Choice, Selector, warn_once
from jaxplay._dispatch.settings import Policy, Switches
from jaxplay._ops.attention.backends import efficient, estimates, flash
from jaxplay._ops.attention.backends.cudnn import Cudnn
from jaxplay._ops.attention.backends.kernels import OnKernels
from jaxplay._ops.attention.backends.xla.backend import Math
from jaxplay._ops.attention.inputs import Request
from jaxplay._ops.attention.operands import MAIN, TOKEN_SCALES, Operands, is_for_mods
from jaxplay._ops.attention.spec import Spec
from jaxplay._precision import mode

_PHRASES = {
    "bias": "a bias",
    "mask": "a mask array",
    "scale": "a traced scale",
    "query_segments": "segment_ids",
    "key_segments": "segment_ids",
    "block_mask": "a BlockMask",
    "seeds": "dropout",
    "kept": "dropout",
    "dropout_rate": "dropout",
    "8bit_cache": "8-bit keys",
    **dict.fromkeys(TOKEN_SCALES, "a scale for each token"),
    "indices": "a list of keys for each query",
    "value_size": "latent attention",
    **dict.fromkeys(("page_table", "key_lengths", "query_starts"), "a paged cache"),
    "soft_cap": "a soft cap",
    "ring": "a ring",
    "split_keys": "keys that are split over devices",
    "moving_band": "a query_offset or a traced window",
    "returns_residual": "return_residual",
    "returns_max_logit": "return_max_logit",
    "deterministic": "deterministic()",
}
# The operands whose values decide how many tiles a kernel visits.
_HIDING = ("band", "mask", "query_segments", "indices")
_HIDING_MODS = ("mask_mod.", "block_mask.")


def _features(request: Request, policy: Policy) -> list[str]:
    """The names of the side operands, and of the options that are in use."""
    # The operands of mods come with the mods, which are options.
    sides = [name for name in request.x if name not in MAIN and not is_for_mods(name)]
    flags = ["8bit_cache"] * request.x.has_8bit_cache + ["deterministic"] * policy.deterministic
    return sides + flags + options_in_use(request.spec)


def _describe(request: Request, policy: Policy) -> str | None:
    """Names a call for tuning files. A forward and its backward share a name and a time."""
    x, spec = request.x, request.spec
    hides_by_data = any(name in _HIDING or name.startswith(_HIDING_MODS) for name in x)
    if hides_by_data or x.is_for_inference or spec.ring or spec.split_keys or not x.query.size:
        return None
    options = [
        f"{name} {hashlib.sha256(repr(spec.mods[name]).encode()).hexdigest()[:12]}"
        if name in spec.mods
        else f"{name} {getattr(spec, name)}"
        for name in options_in_use(spec)
        if name != "returns_max_logit"  # A backward lacks it.
    ]
    arrays = (f"{name} {array.dtype}{list(array.shape)}" for name, array in x.items())
    return "; ".join(["attention" + " in training" * policy.is_differentiated, *arrays, *options])


SELECTOR = Selector[Request](
    "attention",
    {
        "flash": OnKernels("flash", flash, estimates.of_flash),
        "efficient": OnKernels("efficient", efficient, estimates.of_efficient),
        "cudnn": Cudnn(),
        "math": Math(),
    },
    _features,
    _PHRASES,
    _describe,
)
SWITCHES = Switches(
    tuple(SELECTOR.backends),
    lambda name: f"enable_{'mem_' * (name == 'efficient')}{name}_sdp(False) or sdpa_kernel",
)
softmax_in_input_type = jax.make_user_context(False)


def current_policy(
    implementation: str | None = None, precision: jax.lax.PrecisionLike = None
) -> Policy:
    require_choice("implementation", implementation, (*SELECTOR.backends, "xla", None))
    backend = "math" if implementation == "xla" else implementation
    policy = SWITCHES.policy(backend, mode.with_autocast(mode.resolve(precision)))
    return dataclasses.replace(policy, softmax_in_input_type=softmax_in_input_type.value)


def needed_passes(x: Operands) -> Sequence[Pass]:
    """The passes that a back end must have before it is given a call."""
    return [Pass.FORWARD] if x.is_for_inference else TRAINING


def choose(request: Request, policy: Policy) -> Choice:
    """Chooses the back end for one pass."""
    if request.which in TRAINING:
        choice = SELECTOR.choose(request, policy, needed_passes(request.x), [request.which])
        without = [] if request.spec.may_use_cudnn else ["cudnn"]
        passes = TRAINING if policy.is_differentiated else [request.which]
        choice = SELECTOR.measured(choice, request, policy, passes, without)
        if choice.backend not in without:
            return choice
        # It suits only this share of the call, whose other passes count on its log-sum-exp.
        return choose(request, without_cudnn(policy))
    # A derivative that the forward's back end lacks goes on down the list, even to a back end that
    # is turned off. `math` does not leave the log-sum-exp that the kernels need.
    forward = choose(Request(request.x, request.spec), policy)
    if forward.backend is None:
        return forward
    if request.which == Pass.SECOND:
        request = request._replace(tangent=choose(request._replace(which=Pass.TANGENT), policy))
    order = [forward.backend, *["efficient"] * (forward.backend != "math"), "math"]
    policy = dataclasses.replace(policy, order=tuple(order), automatic=False, disabled=())
    return SELECTOR.choose(request, policy, [request.which])


def allowing_cudnn(x: Operands, spec: Spec, policy: Policy) -> Spec:
    """Lets cuDNN run a call if it is chosen now, or may be by a measurement on the final shapes."""
    request = Request(x, spec.replace(may_use_cudnn=True))
    choice = choose(request, policy)
    may_win = choice.basis and "cudnn" in policy.tuning.winners
    is_rival = may_win and "cudnn" in SELECTOR.rivals(request, policy, TRAINING)
    return spec.replace(may_use_cudnn=choice.require(policy) == "cudnn" or bool(is_rival))


def for_derivative(x: Operands, spec: Spec, policy: Policy) -> Spec:
    """Rules out cuDNN if a kernel is chosen, which spares its backward a repeat of the forward."""
    is_spared = spec.may_use_cudnn and choose(Request(x, spec), policy).is_kernel
    return spec.replace(may_use_cudnn=False) if is_spared else spec


def without_cudnn(policy: Policy) -> Policy:
    return dataclasses.replace(policy, order=tuple(n for n in policy.order if n != "cudnn"))


def warn_of_fallback(policy: Policy, choice: Choice) -> None:
    """Warns if a call on a GPU falls to `math` because no enabled fused back end can run it."""
    is_fallback = choice.chosen is not None and choice.chosen.name == "math"
    if not is_fallback or policy.device is None or missing_tools(policy.device):
        return
    if declined := {b: r for b, r in choice.reasons.items() if b not in dict(policy.disabled)}:
        reasons = dataclasses.replace(choice, reasons=declined).describe_reasons()
        warn_once(
            f"Attention runs on `math`, whose memory is quadratic in the length.{reasons}",
            topic=repr(next(iter(declined.items()))),
        )
