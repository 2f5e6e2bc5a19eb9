// The one layer that holds inline PTX and CUDA intrinsics. tests/emulator/ptx/ptx.cuh is its host
// twin: whatever is added here needs a counterpart there.
#pragma once

#include "ptx/math.cuh"
#include "ptx/mbarrier.cuh"
#include "ptx/memory.cuh"
#include "ptx/mma.cuh"
#include "ptx/thread.cuh"
#include "ptx/tma.cuh"
#include "ptx/wgmma.cuh"
