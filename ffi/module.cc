// jaxplay._ffi: hands the FFI handlers and the FFT plan caches to Python.
#include <nanobind/nanobind.h>

#include "cuda_device.h"
#include "cufft_plan.h"
#include "plan.h"

namespace nb = nanobind;

NB_MODULE(_ffi, module) {
  using jaxplay::CufftPlans;
  using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

  module.attr("PLAN_VERSION") = jaxplay::kPlanVersion;
  module.def("launch_handler",
             [] { return nb::capsule(reinterpret_cast<void*>(jaxplay::CudaLaunchHandler())); });
  module.def("load_handler",
             [] { return nb::capsule(reinterpret_cast<void*>(jaxplay::CudaLoadHandler())); });
  module.def("fft_handler",
             [] { return nb::capsule(reinterpret_cast<void*>(jaxplay::CudaFftHandler())); });

  module.def("fft_plan_count", [](int device) { return CufftPlans(device).Size(); });
  module.def("fft_plan_limit", [](int device) { return CufftPlans(device).MaxSize(); });
  module.def(
      "set_fft_plan_limit", [](int device, size_t limit) { CufftPlans(device).SetMaxSize(limit); },
      WithoutGil());
  module.def("clear_fft_plans", [](int device) { CufftPlans(device).Clear(); }, WithoutGil());
}
