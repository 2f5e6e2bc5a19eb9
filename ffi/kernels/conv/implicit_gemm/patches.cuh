// Loads an implicit GEMM's input once for all the taps of a plane, where im2col loads it for each.
//
// A tile is then a box of positions, 8 wide. Its patch holds all that their windows read, a pixel
// to a row of shared memory, and one tap of a line of the box is a run of eight rows:
//
//   line 0:  x0 x1 x2 x3 x4 x5 x6 x7 x8 x9
//   line 1:     x1 .  .  .  .  .  .  x8       tap (1, 1) of the box's first line
//
// As each pixel arrives only once, a prologue can rewrite it in place, such as a norm and its
// activation. The producer's three spare warps do all this, a patch ahead of the consumers.
//
// Here `Windows` slides whole boxes, so its "pixels" are tiles.
#pragma once

#include "common/pipeline.cuh"
#include "common/tf32.cuh"
#include "conv/implicit_gemm/padded_input.cuh"
#include "conv/prologue.cuh"

constexpr int kBoxWidth = 8, kPatchStages = 2, kPatchWarps = 3;

struct PatchShape {
  FastDivmod width;
  int lines;
  int taps;          // Those that share a patch.
  int sizes[3];      // Of the input, from the innermost axis.
  int positions[2];  // Of the result, likewise.
  int channels;      // Of the input.
  PrologueOperands prologue;
};

struct PatchBarriers {
  Pipeline<kPatchStages> pipeline;
  u64 landed[kPatchStages];  // A patch waits for its prologue.

  DEVICE void initialise(bool has_prologue, int consumers) {
    UNROLL for (u64& each : landed) mbarrier_init(shared_address(&each), 1);
    pipeline.initialise(has_prologue ? kPatchWarps : 1, consumers);
  }
};

// Where a tile's box starts in the result. The planes of all images count as one axis.
struct BoxCorner {
  int x, y, plane;

  template <int RANK>
  DEVICE BoxCorner(const Windows<RANK>& windows, int tile) : plane(tile) {
    x = windows.axes[0].positions.divmod(plane) * kBoxWidth;
    y = windows.axes[1].positions.divmod(plane) * windows.axes[1].stride;
  }

  // The place in the result of one of the tile's rows, or -1 if the box passes the edge there.
  DEVICE int pixel(const PatchShape& shape, int row) const {
    const int own_x = x + row % kBoxWidth, own_y = y + row / kBoxWidth;
    const auto [width, height] = shape.positions;
    return own_x < width && own_y < height ? (plane * height + own_y) * width + own_x : -1;
  }
};

template <class Config>
class PatchLoader {
  using Element = typename Config::Element;
  using Patch = Tile<Config::patch_rows, kPanel>;
  static constexpr int kRank = Config::rank, kMode = Config::padding_mode;
  static constexpr int kThreads = kPatchWarps * kWarp;
  using Pixel = typename Windows<kRank>::Corner;

 public:
  // Otherwise one thread is enough.
  static constexpr bool kNeedsWarps = Config::has_prologue || kMode != kZeros;

  const WindowedInput<kRank, kMode>& input;
  const Windows<kRank>& windows;
  const PatchShape& shape;
  Patch* patches;
  PatchBarriers& barriers;
  int thread;
  PipelineState<kPatchStages> state;

  // Loads a tile's patches of the panel of channels from `channel` on: one for each plane of taps.
  DEVICE void load(int tile, int channel, Range planes) {
    Pixel corner = windows.corner(tile);
    const Axis& depth = windows.axes[kRank - 1];
    if constexpr (kRank > 2) corner.at[2] += planes.begin * depth.dilation;
    NO_UNROLL for (int plane = planes.begin; plane < planes.end; ++plane) {
      const Patch& patch = patches[state.stage()];
      const u32 barrier = Config::has_prologue ? shared_address(barriers.landed + state.stage())
                                               : barriers.pipeline.full_barrier(state);
      barriers.pipeline.producer_acquire(state);
      copy(patch.panel(0), barrier, channel, corner);
      if constexpr (Config::has_prologue) {
        rewrite(patch, barrier, channel, corner);
        barriers.pipeline.producer_commit(state);
      } else if constexpr (kNeedsWarps) {
        sync_named(1, kThreads);  // Keeps the threads on one stage, or one could miss its phase.
      }
      state.advance();
      if constexpr (kRank > 2) corner.at[2] += depth.dilation;
    }
  }

 private:
  // The number of a pixel's plane among those of all images, or -1 if it is padding.
  DEVICE int plane_of(const Pixel& pixel) const {
    if constexpr (kRank == 2) return pixel.image;
    const int z = pixel.at[kRank - 1];
    return is_below(z, shape.sizes[2]) ? pixel.image * shape.sizes[2] + z : -1;
  }

  DEVICE void copy(u32 patch, u32 barrier, int channel, Pixel corner) const {
    const int width = shape.width.value;
    if (thread == 0) mbarrier_arrive_expecting(barrier, shape.lines * width * kPanelRowBytes);
    if constexpr (kMode == kZeros) {
      if (thread > 0) return;
      tma_load(patch, input, barrier, channel, corner.at[0], corner.at[1], plane_of(corner));
    } else {
      // A warp issues its lanes' copies one by one, so the warps take the lines in turn.
      const int line = thread % kWarp * kPatchWarps + thread / kWarp;
      corner.at[1] += line;
      if (line >= shape.lines) return;
      input.load_line(patch, barrier, channel, corner, line * width, (line + 1) * width);
    }
  }

  // A thread keeps to 16 bytes of channels. Zeros that are padding stay.
  DEVICE void rewrite(const Patch& patch, u32 landed, int first_channel,
                      const Pixel& corner) const {
    constexpr int kVector = 16 / sizeof(Element);
    using Values = PackedVector<Element, kVector>;
    const int chunk = thread % 8, channel = first_channel + chunk * kVector;
    const bool exists = channel < shape.channels && (kMode != kZeros || plane_of(corner) >= 0);
    const i64 own = i64(corner.image) * shape.channels + channel;
    const Prologue<Config, kVector> prologue(shape.prologue, own, exists);
    mbarrier_wait(landed, state.parity());

    const int rows = exists ? shape.lines * shape.width.value : 0;
    auto read = [&](int row) {
      return row < rows ? load_shared<Values>(patch.chunk(row, 8 * chunk)) : Values{};
    };
    Values next = read(thread / 8);
    NO_UNROLL for (int row = thread / 8; row < rows; row += kThreads / 8) {
      const Values values = next;
      next = read(row + kThreads / 8);
      Values results = prologue.apply(values);
      UNROLL for (int c = 0; is_same<Element, float> && c < kVector; ++c) {
        results.words[c] = bits_of(round_for_tf32(results[c]));
      }
      int y = row;
      const int x = shape.width.divmod(y);
      const bool is_inside =
          is_below(corner.at[0] + x, shape.sizes[0]) && is_below(corner.at[1] + y, shape.sizes[1]);
      store_shared(patch.chunk(row, 8 * chunk), kMode != kZeros || is_inside ? results : values);
    }
  }
};

// Leads a consumer warp through the taps of each patch, and through the patches of each tile.
template <class Config, class Patch>
struct PatchReader {
  const Windows<Config::rank>& windows;
  const PatchShape& shape;
  const Patch* patches;
  Pipeline<kPatchStages>& pipeline;
  PipelineState<kPatchStages> state;
  int tap = 0;

  DEVICE void begin_tile() { pipeline.consumer_wait(state); }
  DEVICE void end_tile() { pipeline.consumer_release(state.previous()); }

  // The current tap of the 64 positions from the tile's row `first` on.
  DEVICE Operand<false, Patch::kPanelBytes> rows(int first) const {
    int y = tap;
    const int x = windows.axes[0].taps.divmod(y) * windows.axes[0].dilation;
    const int line = first / kBoxWidth + y * windows.axes[1].dilation, width = shape.width.value;
    return {patches[state.stage()].panel(0, line * width + x), u32(width * kPanelRowBytes)};
  }

  // Call this while a step's GEMM is in flight, and no earlier one.
  DEVICE void end_step(int step, int steps) {
    if (tap == 0 && step > 0) pipeline.consumer_release(state.previous());
    if (++tap < shape.taps) return;
    tap = 0;
    state.advance();
    if (step + 1 < steps) pipeline.consumer_wait(state);
  }
};
