// The FFI handlers that run launch plans on a CUDA stream.
#pragma once

#include "xla/ffi/api/ffi.h"

namespace jaxplay {

// For the initialize stage of every target.
XLA_FFI_Handler* CudaLoadHandler();

XLA_FFI_Handler* CudaLaunchHandler();

// For plans with transforms. XLA must not record these in a CUDA graph: making a cuFFT plan
// allocates, and a graph would outlive the plan's eviction.
XLA_FFI_Handler* CudaFftHandler();

}  // namespace jaxplay
