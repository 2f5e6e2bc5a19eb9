// mbarriers, TMA and cp.async. A load poisons its destination when it is issued and fills it as
// late as it can. A store reads shared memory only when its thread waits for it.
#include <algorithm>
#include <array>
#include <cstring>
#include <stdexcept>

#include "machine.h"

namespace emulator {
namespace {

using Coordinates = std::array<i64, 5>;

Mbarrier& FindMbarrier(u32 address) {
  const auto found = CurrentBlock().mbarriers.find(address);
  if (found == CurrentBlock().mbarriers.end()) Fail("uses an mbarrier that was never initialised");
  return found->second;
}

void EndPhaseIfComplete(Mbarrier& barrier) {
  if (barrier.gate.arrived < barrier.arrivals || barrier.bytes != 0) return;
  barrier.gate.arrived = 0;
  ++barrier.gate.openings;
}

// One row of a box: `count` elements from `first` on exist in global memory.
struct Row {
  std::byte* global = nullptr;
  i64 first = 0, count = 0;
};

struct Box {
  std::vector<Row> rows;
  i64 element_bytes, row_bytes, swizzle_bytes;
  bool tf32;

  int bytes() const { return rows.size() * row_bytes; }

  // Calls move(shared address, global pointer, offset in the chunk, bytes) for every chunk.
  template <class Move>
  void ForEachChunk(u32 address, Move move) const {
    for (const Row& row : rows) {
      const i64 begin = row.first * element_bytes, end = begin + row.count * element_bytes;
      for (i64 at = 0; at < row_bytes; at += kChunk, address += kChunk) {
        const i64 from = std::max(at, begin), to = std::min(at + kChunk, end);
        move(Swizzled(address, swizzle_bytes), row.global + (from - begin), from - at, to - from);
      }
    }
  }
};

const EncodedMap& Decode(const void* encoded, int rank, bool im2col) {
  const auto& maps = CurrentCall().maps;
  size_t index;
  std::memcpy(&index, encoded, sizeof index);
  if (index == 0 || index > maps.size()) Fail("uses a tensor map that was never encoded");
  const EncodedMap& result = maps[index - 1];
  if (std::ssize(result.map.sizes) != rank || result.map.im2col != im2col) {
    Fail("the tensor map's rank or mode does not match the instruction");
  }
  return result;
}

Row LocateRow(const EncodedMap& encoded, const Coordinates& at, bool write) {
  const auto& [map, buffer, start] = encoded;
  if (at[0] * map.element_bytes % kChunk) Fail("a box starts off a 16-byte boundary");
  const i64 begin = std::max<i64>(at[0], 0), end = std::min<i64>(at[0] + map.box[0], map.sizes[0]);
  if (begin >= end) return {};
  i64 offset = start + begin * map.element_bytes;
  for (size_t axis = 1; axis < map.sizes.size(); ++axis) {
    if (at[axis] < 0 || at[axis] >= map.sizes[axis]) return {};
    offset += u64(at[axis]) * map.strides[axis - 1];  // It may wrap round.
  }
  void* global = CheckGlobal(buffer, offset, (end - begin) * map.element_bytes, 1, write);
  return {static_cast<std::byte*>(global), begin - at[0], end - begin};
}

std::vector<Row> TiledRows(const EncodedMap& encoded, const Coordinates& corner, bool write) {
  const auto& map = encoded.map;
  std::vector<Row> rows;
  for (Coordinates at = corner;;) {
    rows.push_back(LocateRow(encoded, at, write));
    size_t axis = 1;
    for (; axis < map.sizes.size(); ++axis) {
      at[axis] += map.steps[axis];
      if (at[axis] < corner[axis] + map.box[axis]) break;
      at[axis] = corner[axis];
    }
    if (axis == map.sizes.size()) return rows;
  }
}

std::vector<Row> Im2colRows(const EncodedMap& encoded, Coordinates window, const int* taps) {
  const auto& map = encoded.map;
  const int spatial = map.lower_corner.size(), tap_limit = 1 << 16 / spatial;
  auto inside = [&](int i) { return window[i + 1] < map.sizes[i + 1] + map.upper_corner[i]; };
  for (int i = 0; i < spatial; ++i) {
    if (window[i + 1] < map.lower_corner[i] || !inside(i))
      Fail("a window lies outside the corners");
    if (taps[i] < 0 || taps[i] >= tap_limit) Fail("a tap offset is out of range");
  }
  std::vector<Row> rows;
  while (std::ssize(rows) < map.box[1]) {
    Coordinates at = window;
    for (int i = 0; i < spatial; ++i) at[i + 1] += taps[i];
    rows.push_back(LocateRow(encoded, at, false));
    int i = 0;
    for (; i < spatial; ++i) {
      window[i + 1] += map.steps[i + 1];
      if (inside(i)) break;
      window[i + 1] = map.lower_corner[i];
    }
    if (i == spatial) ++window[spatial + 1];
  }
  return rows;
}

Box LocateBox(const void* handle, u32 address, int rank, const int* coordinates, const int* taps,
              bool write) {
  const EncodedMap& encoded = Decode(handle, rank, taps != nullptr);
  const auto& map = encoded.map;
  Coordinates at{};
  std::copy_n(coordinates, rank, at.begin());
  if (write && *std::ranges::min_element(at) < 0) Fail("a TMA store has a negative coordinate");
  Box box{taps ? Im2colRows(encoded, at, taps) : TiledRows(encoded, at, write), map.element_bytes,
          map.box[0] * map.element_bytes, map.swizzle_bytes, map.tf32};
  if (box.swizzle_bytes && box.row_bytes != box.swizzle_bytes) {
    Fail("rows shorter than their swizzle are not emulated");
  }
  CheckShared(address, box.bytes(), 128);
  return box;
}

void RoundToTf32(u32* chunk) {
  for (u32& bits : std::span(chunk, kChunk / 4)) {
    const bool finite = (bits & 0x7f800000) != 0x7f800000;
    if (finite) bits = (bits + 0xfff + (bits >> 13 & 1)) & 0xffffe000;
  }
}

void QueueLoad(u32 destination, int bytes, u32 barrier, std::function<int()> copy) {
  if (bytes % kChunk) Fail("a bulk copy's size is no multiple of 16");
  std::memset(AsyncWrite(destination, bytes), kPoison, bytes);
  FindMbarrier(barrier).copies.push_back(std::move(copy));
}

void Perform(Groups<std::function<void()>>& groups, int pending) {
  for (; std::ssize(groups.committed) > pending; groups.committed.pop_front()) {
    for (const auto& copy : groups.committed.front()) copy();
  }
}

}  // namespace

void CheckTensorMap(const jaxplay::TensorMap& map, const std::byte* base) {
  auto require = [](bool holds, const char* otherwise) {
    if (!holds) throw std::runtime_error(std::string("illegal tensor map: ") + otherwise);
  };
  require(reinterpret_cast<uintptr_t>(base) % kChunk == 0, "its address is misaligned");
  for (i64 size : map.sizes) require(size >= 1 && size <= 1ll << 32, "a size is out of range");
  for (i64 stride : map.strides) {
    require(stride % kChunk == 0, "a stride is misaligned");
    require(stride >= 0 && stride < 1ll << 40, "a stride is out of range");
  }
  for (size_t i = 0; i < map.box.size(); ++i) {
    require(map.box[i] >= 1 && map.box[i] <= (map.im2col && i ? 1024 : 256),
            "its box is too large");
  }
  for (i64 step : map.steps) require(step >= 1 && step <= 8, "a step is out of range");
  const i64 row_bytes = map.box[0] * map.element_bytes, swizzle = map.swizzle_bytes;
  require(row_bytes % kChunk == 0, "its box's rows are misaligned");
  require(swizzle == 0 || swizzle == 32 || swizzle == 64 || swizzle == 128, "no such swizzle");
  require(swizzle == 0 || row_bytes <= swizzle, "its box's rows exceed the swizzle");
  for (size_t i = 0; i < map.lower_corner.size(); ++i) {
    const i64 limit = 1 << (16 / map.lower_corner.size() - 1);
    const i64 lower = map.lower_corner[i], upper = map.upper_corner[i];
    require(std::min(lower, upper) >= -limit && std::max(lower, upper) < limit,
            "a corner is out of range");
    require(lower < map.sizes[i + 1] + upper, "its corners enclose nothing");
  }
}

void MbarrierInit(u32 barrier, int arrivals) {
  CheckShared(barrier, 8, 8);
  CurrentBlock().mbarriers[barrier] = {{}, arrivals, 0, {}};
}

void MbarrierArrive(u32 address, int expected_bytes) {
  Mbarrier& barrier = FindMbarrier(address);
  if (++barrier.gate.arrived > barrier.arrivals) Fail("one arrival too many at an mbarrier");
  barrier.bytes += expected_bytes;
  EndPhaseIfComplete(barrier);
}

void MbarrierWait(u32 address, u32 parity) {
  Mbarrier& barrier = FindMbarrier(address);
  CurrentThread().mbarrier = &barrier;
  Await(barrier.gate, parity, "an mbarrier");
  CurrentThread().mbarrier = nullptr;
}

bool DeliverCopies(Mbarrier& barrier) {
  // Stopping at the phase's end leaves behind any copy that was not announced.
  const u32 phase = barrier.gate.openings;
  size_t delivered = 0;
  while (delivered < barrier.copies.size() && barrier.gate.openings == phase) {
    barrier.bytes -= barrier.copies[delivered++]();
    EndPhaseIfComplete(barrier);
  }
  barrier.copies.erase(barrier.copies.begin(), barrier.copies.begin() + delivered);
  return delivered > 0;
}

void TensorLoad(u32 destination, const void* map, u32 barrier, int rank, const int* coordinates,
                const int* taps) {
  const Box box = LocateBox(map, destination, rank, coordinates, taps, false);
  QueueLoad(destination, box.bytes(), barrier, [box, destination] {
    box.ForEachChunk(destination, [&](u32 address, const std::byte* global, i64 offset, i64 bytes) {
      u8* chunk = CurrentBlock().shared + (address - kSharedBase);
      std::memset(chunk, 0, kChunk);
      if (bytes > 0) std::memcpy(chunk + offset, global, bytes);
      if (box.tf32) RoundToTf32(reinterpret_cast<u32*>(chunk));
    });
    return box.bytes();
  });
}

void BulkLoad(u32 destination, const void* source, int bytes, u32 barrier) {
  QueueLoad(destination, bytes, barrier, [=] {
    std::memcpy(CurrentBlock().shared + (destination - kSharedBase), source, bytes);
    return bytes;
  });
}

void TensorStore(const void* map, u32 source, int rank, const int* coordinates) {
  const Box box = LocateBox(map, source, rank, coordinates, nullptr, true);
  AsyncRead(source, box.bytes());  // The fence must precede the issue.
  CurrentThread().stores.open.push_back([box, source] {
    box.ForEachChunk(source, [](u32 address, std::byte* global, i64 offset, i64 bytes) {
      if (bytes > 0) std::memcpy(global, CheckShared(address, kChunk, kChunk) + offset, bytes);
    });
  });
}

void BulkAdd(float* destination, u32 source, int bytes) {
  if (bytes % kChunk) Fail("a bulk copy's size is no multiple of 16");
  const auto* values = reinterpret_cast<const float*>(AsyncRead(source, bytes));
  CurrentThread().stores.open.push_back([=] {
    for (int i = 0; i < bytes / 4; ++i) destination[i] += values[i];
  });
}

void CommitStores() { CurrentThread().stores.Commit(); }

void WaitStores(int pending) { Perform(CurrentThread().stores, pending); }

void CopyChunk(u32 destination, const void* source, int bytes) {
  u8* chunk = CheckShared(destination, bytes, bytes);
  std::memset(chunk, kPoison, bytes);
  CurrentThread().copies.open.push_back(
      [=] { source ? std::memcpy(chunk, source, bytes) : std::memset(chunk, 0, bytes); });
}

void CommitCopies() { CurrentThread().copies.Commit(); }
void WaitCopies(int pending) { Perform(CurrentThread().copies, pending); }

}  // namespace emulator
