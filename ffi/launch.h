// Runs the plan that a custom call carries in its attributes.
#pragma once

#include <vector>

#include "device.h"
#include "xla/ffi/api/ffi.h"

namespace jaxplay {

// The call's operands, then its results.
std::vector<Buffer> CallBuffers(xla::ffi::RemainingArgs operands, xla::ffi::RemainingRets results);

// Loads the plan's kernels. XLA asks for this before any part of the program has been queued.
xla::ffi::Error LoadCall(Device& device, xla::ffi::Dictionary attributes);

xla::ffi::Error RunCall(Device& device, const std::vector<Buffer>& buffers,
                        xla::ffi::Dictionary attributes);

}  // namespace jaxplay
