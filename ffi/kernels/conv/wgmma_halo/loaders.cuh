// The two ways in which THREADS threads fill a stage of a pipeline with a halo. They `fetch` a box
// early, and `deposit` it once the stage is free. What lies outside the array becomes zeros.
#pragma once

#include "common/packed_vector.cuh"
#include "common/pipeline.cuh"
#include "conv/wgmma_halo/boxes.cuh"

struct HaloGeometry {
  Extents pixels;
  Point sizes, corner, strides;  // Of the array, of the first window in it, and of the windows.
  int line_bytes, slice_bytes, bytes;
  int copy_offset;  // In bytes. See GatheringLoader.

  // `slice` moves it along the outermost axis.
  DEVICE Point origin(const Box& box, int slice) const {
    Point first = corner + Point{{0, 0, slice}};
    UNROLL for (int axis = 0; axis < 3; ++axis) first.at[axis] +=
        box.corner.at[axis] * strides.at[axis];
    return first;
  }
};

// For pixels of 32 bytes and more. One thread issues a copy for each slice.
template <class Config, int THREADS>
struct TmaLoader {
  static constexpr int kProducers = 1;

  struct Arguments {
    TensorMap array;
    HaloGeometry halo;
  };

  const Arguments& arguments;
  const bool issues = warp_index() % (THREADS / kWarp) == 0;

  DEVICE explicit TmaLoader(const Arguments& arguments) : arguments(arguments) {}

  DEVICE void fetch(const Box&, int) {}

  template <int STAGES>
  DEVICE void deposit(const Box& box, int slice, u32 start, Pipeline<STAGES>& pipeline,
                      PipelineState<STAGES> state) {
    if (!issues || !elect()) return;
    const HaloGeometry& halo = arguments.halo;
    const auto [x, y, first] = halo.origin(box, slice).at;
    const int depth = halo.sizes.at[2];
    pipeline.producer_acquire(state);
    const u32 barrier = pipeline.producer_expect(state, halo.pixels.volume() * Config::pixel_bytes);
    NO_UNROLL for (int i = 0; i < halo.pixels.of[2].value; ++i) {
      const int z = is_below(first + i, depth) ? box.image * depth + first + i : -1;
      tma_load(start + i * halo.slice_bytes, arguments.array, barrier, 0, x, y, z);
    }
  }
};

// For up to 8 channels, which TMA cannot pad. A thread's pixels wait in registers.
//
// A row of two pixels holds two taps. With three taps, the last row would hold a pixel from outside
// the window, and a NaN there would survive its weight of zero. So each line is followed by a copy
// that lies `shift` pixels further on, in which the last row ends with the window:
//
//   line:  (x0 x1) (x2 x3) ...    taps 0 and 1 of position 0 read (x0 x1)
//   copy:  ( . x0) (x1 x2) ...    tap 2 reads (x1 x2), and gives x1 no weight
template <class Config, int THREADS>
struct GatheringLoader {
  using Element = typename Config::Element;
  static constexpr int kProducers = THREADS / kWarp;
  static constexpr int kPixels = Config::gathered_pixels, kChannels = Config::gathered_channels;
  static constexpr int kPiece = kChannels & -kChannels;  // The most that is aligned in every pixel.

  struct Arguments {
    Global<Element> array;
    HaloGeometry halo;
  };

  const Arguments& arguments;
  const int thread = u32(thread_index()) % THREADS;
  u32 places[kPixels];  // In the halo: 12 bits for the column, and 10 for each other axis.
  PackedVector<Element, kPiece> held[kPixels][kChannels / kPiece];

  // Past the halo's end, its last pixel repeats.
  DEVICE explicit GatheringLoader(const Arguments& arguments) : arguments(arguments) {
    const Extents& pixels = arguments.halo.pixels;
    UNROLL for (int i = 0; i < kPixels; ++i) {
      const auto [x, y, z] = pixels.point(imin(i * THREADS + thread, pixels.volume() - 1)).at;
      places[i] = x | y << 12 | z << 22;
      pin_register(places[i]);
    }
  }

  DEVICE Point place_of(int i) {
    pin_register(places[i]);  // Or the compiler would keep each of them unpacked.
    return {{int(places[i] % 4096), int((places[i] >> 12) % 1024), int(places[i] >> 22)}};
  }

  DEVICE void fetch(const Box& box, int slice) {
    const Point origin = arguments.halo.origin(box, slice);
    const auto [width, height, depth] = arguments.halo.sizes.at;
    UNROLL for (int i = 0; i < kPixels; ++i) {
      const auto [x, y, z] = (origin + place_of(i)).at;
      const bool exists = is_below(x, width) & is_below(y, height) & is_below(z, depth);
      const int pixel = ((u32(box.image) * depth + z) * height + y) * width + x;
      const Cursor place = Cursor(arguments.array, 0).moved(pixel, 2 * kChannels);
      UNROLL for (int c = 0; c < kChannels; c += kPiece) {
        held[i][c / kPiece] = PackedVector<Element, kPiece>::load(place, c, exists);
      }
    }
  }

  template <int STAGES>
  DEVICE void deposit(const Box&, int, u32 start, Pipeline<STAGES>& pipeline,
                      PipelineState<STAGES> state) {
    pipeline.producer_acquire(state);
    UNROLL for (int i = 0; i < kPixels; ++i) {
      Vector<u32, Config::pixel_bytes / 4> pixel = {};
      UNROLL for (int c = 0; c < kChannels; c += imin(kPiece, 2)) {
        pixel.at[c / 2] |= u32(held[i][c / kPiece].words[c % kPiece / 2]) << c % 2 * 16;
      }
      const HaloGeometry& halo = arguments.halo;
      if constexpr (Config::shift == 0) {
        store_shared(start + (i * THREADS + thread) * Config::pixel_bytes, pixel);
      } else if (i + 1 < kPixels || i * THREADS + thread < halo.pixels.volume()) {
        const auto [x, y, z] = place_of(i).at;
        const u32 address =
            start + z * halo.slice_bytes + y * halo.line_bytes + x * Config::pixel_bytes;
        store_shared(address, pixel);
        store_shared(address + halo.copy_offset, pixel);
      }
    }
    pipeline.producer_commit(state);
  }
};

template <class Config, int THREADS>
using HaloLoader = Either<(Config::gathered_pixels > 0), GatheringLoader<Config, THREADS>,
                          TmaLoader<Config, THREADS>>;
