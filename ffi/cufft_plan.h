// cuFFT plans, and each device's cache of them. cuFFT is opened on first use.
#pragma once

#include <cuda.h>

#include <map>
#include <mutex>
#include <vector>

#include "cufft_plan_cache.h"

namespace jaxplay {

// Belongs to the CUDA context that is current when it is made.
class CufftPlan {
 public:
  explicit CufftPlan(const FftShape& shape);
  CufftPlan(const CufftPlan&) = delete;
  ~CufftPlan();

  void Run(Buffer signals, Buffer work, CUstream stream);
  bool Busy();

 private:
  class Handle;

  FftShape shape_;
  CUcontext context_;
  // If all signals at once would need more than the work area, they go in several batches.
  std::unique_ptr<Handle> batch_, remainder_;
  std::mutex mutex_;
  std::map<CUstream, CUevent> last_runs_;
};

// Needs no GPU until a plan runs.
PlanCache<CufftPlan>& CufftPlans(int device_ordinal);

}  // namespace jaxplay
