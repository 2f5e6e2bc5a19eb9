// The CUDA driver, opened on first use so that the extension links nothing of CUDA.
#pragma once

#include <cuda.h>
#include <dlfcn.h>

#include <stdexcept>
#include <string>

namespace jaxplay {

template <class Function>
Function* DriverFunction(const char* name) {
  static void* const driver = dlopen("libcuda.so.1", RTLD_NOW);
  if (!driver) throw std::runtime_error("cannot open libcuda.so.1. Install NVIDIA's driver");
  void* symbol = dlsym(driver, name);
  if (!symbol) throw std::runtime_error(std::string(name) + " needs a newer NVIDIA driver");
  return reinterpret_cast<Function*>(symbol);
}

inline void CheckDriverResult(CUresult result, const char* function) {
  if (result == CUDA_SUCCESS) return;
  const char* reason = nullptr;
  DriverFunction<decltype(cuGetErrorString)>("cuGetErrorString")(result, &reason);
  throw std::runtime_error(std::string(function) + " failed: " + (reason ? reason : "unknown"));
}

}  // namespace jaxplay

// cuda.h maps some names to versioned symbols, so the name is expanded before it is quoted.
#define JAXPLAY_QUOTE(name) #name
#define JAXPLAY_DRIVER(function, ...)                                                           \
  do {                                                                                          \
    static auto* call = ::jaxplay::DriverFunction<decltype(function)>(JAXPLAY_QUOTE(function)); \
    ::jaxplay::CheckDriverResult(call(__VA_ARGS__), #function);                                 \
  } while (false)
