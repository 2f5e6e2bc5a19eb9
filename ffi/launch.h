// Runs the plan that a custom call carries in its attributes.
#pragma once

#include <vector>

#include "device.h"
#include "xla/ffi/api/ffi.h"

namespace jaxplay {

// The call's operands, then its results.
std::vector<Buffer> CallBuffers(xla::ffi::RemainingArgs operands, xla::ffi::RemainingRets results);

xla::ffi::Error RunCall(Device& device, const std::vector<Buffer>& buffers,
                        xla::ffi::Dictionary attributes);

}  // namespace jaxplay
