// jaxplay._ffi: hands the FFI handlers to Python.
#include <nanobind/nanobind.h>

#include "cuda_device.h"
#include "plan.h"

NB_MODULE(_ffi, module) {
  module.attr("PLAN_VERSION") = jaxplay::kPlanVersion;
  module.def("launch_handler", [] {
    return nanobind::capsule(reinterpret_cast<void*>(jaxplay::CudaLaunchHandler()));
  });
}
