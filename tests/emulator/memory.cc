// Checked access to global and shared memory.
#include <cstring>

#include "machine.h"

namespace emulator {

using std::to_string;

void* CheckGlobal(const void* array, i64 offset, i64 bytes, int alignment, bool write) {
  const Call& call = CurrentCall();
  const auto* start = static_cast<const std::byte*>(array);
  for (size_t index = 0; index < call.buffers.size(); ++index) {
    const jaxplay::Buffer buffer = call.buffers[index];
    if (start < buffer.data() || start >= buffer.data() + buffer.size()) continue;
    offset += start - buffer.data();
    if (offset < 0 || offset + bytes > std::ssize(buffer)) {
      Fail(std::string(write ? "global store" : "global load") + " out of bounds: bytes " +
           to_string(offset) + " to " + to_string(offset + bytes) + " of buffer " +
           to_string(index) + ", which has " + to_string(buffer.size()));
    }
    if (offset % alignment) Fail("misaligned global access at byte " + to_string(offset));
    if (write && index < call.operands) Fail("global store to operand " + to_string(index));
    return buffer.data() + offset;
  }
  Fail("global access through a pointer into no buffer");
}

void* SharedStorage(u32 bytes, bool is_all) {
  Block& block = CurrentBlock();
  if (bytes > block.shared_bytes) Fail("the launch has too little shared memory");
  if (is_all) block.shared_bytes = bytes;  // What lies beyond the struct is out of bounds too.
  return block.shared;
}

u32 SharedAddress(const void* pointer) {
  return kSharedBase + (static_cast<const u8*>(pointer) - CurrentBlock().shared);
}

u8* CheckShared(u32 address, int bytes, int alignment) {
  Block& block = CurrentBlock();
  const i64 offset = i64(address) - kSharedBase;
  if (offset < 0 || offset + bytes > block.shared_bytes) {
    Fail("shared access out of bounds: bytes " + to_string(offset) + " to " +
         to_string(offset + bytes) + " of " + to_string(block.shared_bytes));
  }
  if (address & (alignment - 1)) Fail("misaligned shared access at byte " + to_string(offset));
  return block.shared + offset;
}

const u8* AsyncRead(u32 address, int bytes) {
  const u8* data = CheckShared(address, bytes, kChunk);
  const short* writers = &CurrentBlock().unfenced_by[(address - kSharedBase) / kChunk];
  for (int chunk = 0; chunk < bytes / kChunk; ++chunk) {
    if (writers[chunk] >= 0) {
      Fail("TMA or wgmma reads what thread " + to_string(writers[chunk]) +
           " stored without a fence");
    }
  }
  return data;
}

u8* AsyncWrite(u32 address, int bytes) {
  u8* data = CheckShared(address, bytes, kChunk);
  Block& block = CurrentBlock();
  const u32 first = (address - kSharedBase) / kChunk;
  for (u32 chunk = first; chunk < first + bytes / kChunk; ++chunk) {
    if (block.unfenced_loaders[chunk]) Fail("TMA overwrites what a thread loaded without a fence");
    block.unfenced_by[chunk] = -1;
    block.written_by_tma[chunk] = true;
  }
  return data;
}

namespace {

void LoadAs(Thread& thread, u32 address, void* value, int bytes, int alignment) {
  std::memcpy(value, CheckShared(address, bytes, alignment), bytes);
  Block& block = CurrentBlock();
  const u32 offset = address - kSharedBase;
  for (u32 chunk = offset / kChunk; chunk * kChunk < offset + bytes; ++chunk) {
    if (!block.written_by_tma[chunk] || thread.loaded[chunk]) continue;
    thread.loaded[chunk] = true;
    thread.loads.push_back(chunk);
    ++block.unfenced_loaders[chunk];
  }
}

void StoreAs(Thread& thread, u32 address, const void* value, int bytes, int alignment) {
  std::memcpy(CheckShared(address, bytes, alignment), value, bytes);
  const u32 offset = address - kSharedBase;
  for (u32 chunk = offset / kChunk; chunk * kChunk < offset + bytes; ++chunk) {
    short& writer = CurrentBlock().unfenced_by[chunk];
    if (writer != thread.index) thread.unfenced.push_back(chunk);
    writer = thread.index;
  }
}

}  // namespace

void LoadShared(u32 address, void* value, int bytes, int alignment) {
  LoadAs(CurrentThread(), address, value, bytes, alignment);
}

void StoreShared(u32 address, const void* value, int bytes, int alignment) {
  StoreAs(CurrentThread(), address, value, bytes, alignment);
}

void StoreMatrices(u32 address, const u32* pairs, bool transpose) {
  u32* own = CurrentWarp().matrices[ThreadIndex() % kWarp];
  std::memcpy(own, pairs, 4 * sizeof(u32));
  own[4] = address;
  MeetWarp("stmatrix", [transpose] {
    const auto& lanes = CurrentWarp().matrices;
    for (int lane = 0; lane < kWarp; ++lane) {
      // In registers, row r of a matrix lies in lanes 4r to 4r + 3, two values to a lane.
      u16 line[8];
      for (int i = 0; i < 8; ++i) {
        const int row = transpose ? i : lane % 8, column = transpose ? lane % 8 : i;
        line[i] = lanes[4 * row + column / 2][lane / 8] >> column % 2 * 16;
      }
      Thread& writer = CurrentBlock().threads[ThreadIndex() / kWarp * kWarp + lane];
      StoreAs(writer, lanes[lane][4], line, sizeof line, kChunk);
    }
  });
}

void LoadMatrices(u32* words, u32 address, bool transpose) {
  u32* own = CurrentWarp().matrices[ThreadIndex() % kWarp];
  own[4] = address;
  MeetWarp("ldmatrix", [transpose] {
    auto& lanes = CurrentWarp().matrices;
    u16 lines[kWarp][8];
    for (int lane = 0; lane < kWarp; ++lane) {
      Thread& reader = CurrentBlock().threads[ThreadIndex() / kWarp * kWarp + lane];
      LoadAs(reader, lanes[lane][4], lines[lane], kChunk, kChunk);
    }
    for (int lane = 0; lane < kWarp; ++lane) {
      for (int matrix = 0; matrix < 4; ++matrix) {
        auto at = [&, row = lane / 4](int column) -> u32 {
          return transpose ? lines[8 * matrix + column][row] : lines[8 * matrix + row][column];
        };
        lanes[lane][matrix] = at(lane % 4 * 2) | at(lane % 4 * 2 + 1) << 16;
      }
    }
  });
  std::memcpy(words, own, 4 * sizeof(u32));
}

void FenceAsync() {
  Thread& thread = CurrentThread();
  for (u32 chunk : thread.unfenced) {
    short& writer = CurrentBlock().unfenced_by[chunk];
    if (writer == thread.index) writer = -1;
  }
  thread.unfenced.clear();
  for (u32 chunk : thread.loads) {
    thread.loaded[chunk] = false;
    --CurrentBlock().unfenced_loaders[chunk];
  }
  thread.loads.clear();
}

}  // namespace emulator
