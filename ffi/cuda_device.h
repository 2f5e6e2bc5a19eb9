// The FFI handler that runs launch plans on a CUDA stream.
#pragma once

#include "xla/ffi/api/ffi.h"

namespace jaxplay {

XLA_FFI_Handler* CudaLaunchHandler();

}  // namespace jaxplay
