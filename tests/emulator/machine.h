// The pretend device's state, shared by the files that implement its instructions.
#pragma once

#include <csetjmp>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "device.h"
#include "instructions.h"

namespace emulator {

constexpr i64 kMaxSharedBytes = 227 * 1024;
constexpr u8 kPoison = 0xff;  // NaN in every floating-point type.
constexpr int kChunk = 16;

// Asynchronous work that has been issued, in groups that complete oldest first.
template <class Item>
struct Groups {
  std::vector<Item> open;
  std::deque<std::vector<Item>> committed;

  void Commit() { committed.push_back(std::move(open)), open.clear(); }

  bool Unfinished() const {
    for (const auto& group : committed) {
      if (!group.empty()) return true;
    }
    return !open.empty();
  }
};

// A counter that threads wait on. An mbarrier's counts its phases.
struct Gate {
  u32 openings = 0;
  int arrived = 0;
};

struct Mbarrier {
  Gate gate;
  int arrivals;
  i64 bytes = 0;                             // Expected, less delivered.
  std::vector<std::function<int()>> copies;  // Each returns its bytes.
};

struct Thread {
  int index;
  enum { kNew, kStarted, kDone } state = kNew;
  std::jmp_buf context;

  // It sleeps while the gate's openings have this parity.
  const Gate* gate = nullptr;
  u32 parity = 0;
  Mbarrier* mbarrier = nullptr;
  const char* waiting_for = "";

  // Or until another block has raised this signal far enough.
  const int* signal = nullptr;
  int awaited = 0;

  std::vector<u32> unfenced;  // Chunks of shared memory that it stored since its last fence.
  std::vector<bool> loaded;   // Per chunk: whether it loaded what TMA wrote since its last fence.
  std::vector<u32> loads;     // The same chunks, as a list.
  Groups<std::function<void()>> stores;
  Groups<std::function<void()>> copies;
  Groups<Product> products;
};

struct Warp {
  Gate gate;
  const char* operation = nullptr;
  u32 values[2][kWarp];     // By the gate's parity.
  u32 matrices[kWarp][10];  // Each lane's operands and results.
  int registers;
};

struct Block {
  int index;
  std::vector<Thread> threads;
  std::vector<Warp> warps;
  int running;
  Gate barriers[16];
  std::map<u32, Mbarrier> mbarriers;
  std::unique_ptr<u8[]> allocation;
  u8* shared;
  u32 shared_bytes;
  std::vector<short> unfenced_by;       // Per chunk: the thread that wrote it, or -1.
  std::vector<short> unfenced_loaders;  // Per chunk: how many threads have it in `loads`.
  std::vector<bool> written_by_tma;     // Per chunk.
};

struct EncodedMap {
  jaxplay::TensorMap map;
  std::byte* buffer;
  i64 start;  // In bytes.
};

// One custom call.
struct Call {
  std::vector<jaxplay::Buffer> buffers;
  size_t operands;
  std::deque<EncodedMap> maps;
};

Call& CurrentCall();
Block& CurrentBlock();
Thread& CurrentThread();
Warp& CurrentWarp();

// Runs a grid to its end. Throws std::runtime_error if a thread fails.
void RunGrid(Call& call, const jaxplay::Launch& launch, const Entry& entry, const void* arguments);

// Stands in for cuFFT, behind the real plan cache.
void RunTransform(const jaxplay::Transform& transform, jaxplay::Buffer signals,
                  jaxplay::Buffer work);

// Stops the launch. The message gains the block and the thread.
[[noreturn]] void Fail(const std::string& message);

// Suspends the thread while the gate's openings have this parity.
void Await(const Gate& gate, u32 parity, const char* what);

// Waits for all lanes. The last to arrive runs `action` first.
void MeetWarp(const char* operation, const std::function<void()>& action = nullptr);

// Shared memory, checked, as TMA and wgmma read and write it.
const u8* AsyncRead(u32 address, int bytes);
u8* AsyncWrite(u32 address, int bytes);
u8* CheckShared(u32 address, int bytes, int alignment);

inline u32 Swizzled(u32 address, u32 span_bytes) {
  return span_bytes == 0 ? address : address ^ (address >> 7 & (span_bytes / kChunk - 1)) * kChunk;
}

// Performs the loads that complete on the barrier. Returns whether there were any.
bool DeliverCopies(Mbarrier& barrier);

// Throws std::runtime_error for a map that the driver would reject.
void CheckTensorMap(const jaxplay::TensorMap& map, const std::byte* base);

}  // namespace emulator
