// Threads as coroutines, and the order in which they run.
//
// The order is as unfair as a program allows. A warp runs until it cannot go on, blocks differ in
// which end they start from, and a load is delivered only when its whole block is stuck.
#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>
#include <cstring>
#include <stdexcept>

#include "machine.h"

namespace emulator {
namespace {

using std::to_string;

constexpr int kResidentBlocks = 4, kMaxThreads = 1024, kRegisters = 65536;
constexpr size_t kStackBytes = 68 * 1024;

struct Grid {
  Call& call;
  const jaxplay::Launch& launch;
  const Entry& entry;
  const void* arguments;
  Block* block = nullptr;
  Thread* thread = nullptr;
  std::jmp_buf scheduler = {};
  std::string failure = "";
};

// XLA runs the calls of several host devices at once.
thread_local Grid* grid;

struct Stacks {
  static constexpr size_t kBytes = kResidentBlocks * kMaxThreads * kStackBytes;
  void* memory = mmap(nullptr, kBytes, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  ~Stacks() { munmap(memory, kBytes); }
};
thread_local Stacks stacks;

void Open(Gate& gate) {
  gate.arrived = 0;
  ++gate.openings;
}

void Meet(Gate& gate, int threads, bool wait, const char* what) {
  if (++gate.arrived == threads) return Open(gate);
  if (wait) Await(gate, gate.openings % 2, what);
}

void RunThread() {
  grid->entry.run(grid->arguments);
  Thread& thread = *grid->thread;
  if (thread.stores.Unfinished()) Fail("exits before its bulk stores have read shared memory");
  if (thread.copies.Unfinished()) Fail("exits with a cp.async in flight");
  if (thread.products.Unfinished()) Fail("exits with a wgmma in flight");
  thread.state = Thread::kDone;
  Block& block = *grid->block;
  if (--block.running == block.barriers[0].arrived) Open(block.barriers[0]);
  _longjmp(grid->scheduler, 1);
}

// swapcontext makes a system call each time, so it is used only to get onto a new stack.
[[gnu::noinline]] void Resume(Thread& thread, int seat) {
  grid->thread = &thread;
  if (_setjmp(grid->scheduler)) return;
  if (thread.state == Thread::kStarted) _longjmp(thread.context, 1);
  thread.state = Thread::kStarted;
  ucontext_t start;
  getcontext(&start);
  start.uc_stack.ss_sp =
      static_cast<char*>(stacks.memory) + (seat * kMaxThreads + thread.index) * kStackBytes;
  start.uc_stack.ss_size = kStackBytes;
  makecontext(&start, RunThread, 0);
  setcontext(&start);
}

bool IsReady(const Thread& thread) {
  if (thread.signal) return *thread.signal >= thread.awaited;
  return thread.state != Thread::kDone &&
         (!thread.gate || thread.gate->openings % 2 != thread.parity);
}

bool RunWarp(Block& block, int warp, int seat) {
  bool any = false;
  for (bool ran = true; ran; any |= ran) {
    ran = false;
    for (int lane = 0; lane < kWarp; ++lane) {
      Thread& thread = block.threads[warp * kWarp + lane];
      if (!IsReady(thread)) continue;
      Resume(thread, seat);
      if (!grid->failure.empty()) throw std::runtime_error(grid->failure);
      ran = true;
    }
  }
  return any;
}

[[noreturn]] void ReportDeadlock(const Block& block) {
  std::string message = "deadlock in block " + to_string(block.index) + ":";
  int reported = -1;
  for (const Thread& thread : block.threads) {
    if (thread.state == Thread::kDone || thread.index / kWarp == reported) continue;
    reported = thread.index / kWarp;
    message += " thread " + to_string(thread.index) + " waits for " + thread.waiting_for + ";";
  }
  throw std::runtime_error(message);
}

// Returns whether anything happened.
bool Advance(Block& block, int seat) {
  grid->block = &block;
  const int warps = block.warps.size();
  bool ran = false;
  for (int i = 0; i < warps; ++i) ran |= RunWarp(block, block.index % 2 ? warps - 1 - i : i, seat);
  return ran || std::ranges::any_of(block.threads, [](Thread& thread) {
           return thread.mbarrier && DeliverCopies(*thread.mbarrier);
         });
}

std::unique_ptr<Block> NewBlock(int index, const jaxplay::Launch& launch) {
  auto block = std::make_unique<Block>();
  block->index = index;
  block->running = launch.threads;
  block->threads.resize(launch.threads);
  for (int i = 0; i < launch.threads; ++i) block->threads[i].index = i;
  block->warps.resize(launch.threads / kWarp);
  for (Warp& warp : block->warps) warp.registers = 0;
  block->allocation.reset(new u8[launch.shared_bytes + 1024]);
  block->shared =
      block->allocation.get() + -reinterpret_cast<uintptr_t>(block->allocation.get()) % 1024;
  block->shared_bytes = launch.shared_bytes;
  std::memset(block->shared, kPoison, launch.shared_bytes);
  const int chunks = launch.shared_bytes / kChunk + 1;
  block->unfenced_by.assign(chunks, -1);
  block->unfenced_loaders.assign(chunks, 0);
  block->written_by_tma.assign(chunks, false);
  for (Thread& thread : block->threads) thread.loaded.assign(chunks, false);
  return block;
}

void CheckLaunch(const jaxplay::Launch& launch, const Entry& entry) {
  if (launch.shared_bytes > kMaxSharedBytes) {
    throw std::runtime_error("too much shared memory: " + to_string(launch.shared_bytes) +
                             " bytes");
  }
  if (launch.threads < 1 || launch.threads > kMaxThreads || launch.threads % kWarp ||
      launch.blocks < 1 || launch.blocks >> 31) {
    throw std::runtime_error("illegal grid of " + to_string(launch.blocks) + " blocks of " +
                             to_string(launch.threads) + " threads");
  }
  if (size_t(entry.argument_bytes) > launch.arguments.size_bytes()) {
    throw std::runtime_error("the plan's arguments are too short");
  }
}

}  // namespace

Call& CurrentCall() { return grid->call; }
Block& CurrentBlock() { return *grid->block; }
Thread& CurrentThread() { return *grid->thread; }
Warp& CurrentWarp() { return grid->block->warps[grid->thread->index / kWarp]; }

void RunGrid(Call& call, const jaxplay::Launch& launch, const Entry& entry, const void* arguments) {
  CheckLaunch(launch, entry);
  Grid state{call, launch, entry, arguments};
  grid = &state;
  std::unique_ptr<Block> resident[kResidentBlocks];
  for (int started = 0, finished = 0; finished < launch.blocks;) {
    bool advanced = false;
    for (int seat = 0; seat < kResidentBlocks; ++seat) {
      auto& block = resident[seat];
      if (!block && started < launch.blocks) block = NewBlock(started++, launch);
      if (!block) continue;
      advanced |= Advance(*block, seat);
      if (block->running > 0) continue;
      for (const auto& [address, barrier] : block->mbarriers) {
        if (!barrier.copies.empty())
          throw std::runtime_error("a block exits with a load in flight");
      }
      block.reset();
      ++finished;
    }
    if (!advanced) ReportDeadlock(*state.block);
  }
}

void Fail(const std::string& message) {
  grid->failure = "block " + to_string(grid->block->index) + ", thread " +
                  to_string(grid->thread->index) + ": " + message;
  _longjmp(grid->scheduler, 1);
}

void Await(const Gate& gate, u32 parity, const char* what) {
  if (gate.openings % 2 != parity) return;
  Thread& thread = CurrentThread();
  thread.gate = &gate, thread.parity = parity, thread.waiting_for = what;
  if (!_setjmp(thread.context)) _longjmp(grid->scheduler, 1);
  thread.gate = nullptr;
}

void MeetWarp(const char* operation, const std::function<void()>& action) {
  Warp& warp = CurrentWarp();
  if (warp.gate.arrived == 0) warp.operation = operation;
  if (warp.operation != operation) {
    Fail(std::string("reaches ") + operation + " while its warp is at " + warp.operation);
  }
  if (action && warp.gate.arrived == kWarp - 1) action();
  Meet(warp.gate, kWarp, true, "its warp");
}

int ThreadIndex() { return grid->thread->index; }
int BlockIndex() { return grid->block->index; }
int BlockCount() { return grid->launch.blocks; }

void SyncBlock() { Meet(CurrentBlock().barriers[0], CurrentBlock().running, true, "its block"); }

void NamedBarrier(int barrier, int threads, bool wait) {
  if (barrier < 1 || barrier > 15 || threads % kWarp) Fail("illegal named barrier");
  MeetWarp("a named barrier");
  Meet(CurrentBlock().barriers[barrier], threads, wait, "a named barrier");
}

const u32* Exchange(u32 value) {
  Warp& warp = CurrentWarp();
  u32* values = warp.values[warp.gate.openings % 2];
  values[ThreadIndex() % kWarp] = value;
  MeetWarp("a shuffle");
  return values;
}

void AwaitSignal(const int* signal, int least) {
  Thread& thread = CurrentThread();
  thread.signal = signal, thread.awaited = least, thread.waiting_for = "another block";
  if (!_setjmp(thread.context)) _longjmp(grid->scheduler, 1);
  thread.signal = nullptr;
}

void SetRegisters(int count) {
  if (count < 24 || count > 256 || count % 8) Fail("illegal number of registers");
  CurrentWarp().registers = count;
  int total = 0;
  for (const Warp& warp : CurrentBlock().warps) total += warp.registers * kWarp;
  if (total > kRegisters) Fail("the block's warps ask for more registers than there are");
}

}  // namespace emulator
