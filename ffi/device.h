// What running a plan needs from a GPU. Tests put an emulator behind it.
#pragma once

#include <cstddef>
#include <span>

#include "plan.h"

namespace jaxplay {

using Buffer = std::span<std::byte>;

// Work is queued, never waited for. Every method throws std::runtime_error on failure.
class Device {
 public:
  virtual ~Device() = default;
  virtual int64_t Architecture() = 0;
  // Readies a kernel ahead of `Start`. This alone may wait for the device.
  virtual void Load(const Kernel&) {}
  virtual void Clear(Buffer buffer) = 0;
  // The map starts `offset` bytes into `buffer`. Writes kTensorMapBytes to `encoded`.
  virtual void Encode(const TensorMap& map, std::byte* buffer, int64_t offset,
                      std::byte* encoded) = 0;
  virtual void Start(const Launch& launch, std::byte* arguments) = 0;
  virtual void Run(const Transform& transform, Buffer signals, Buffer work) = 0;
};

}  // namespace jaxplay
