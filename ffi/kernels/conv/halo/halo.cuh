// A halo: all that the windows of a box of positions read, held in shared memory. mma.sync gathers
// its operands from there, so each pixel is loaded once however many windows hold it.
//
// A halo is made of units: a few channels of one pixel, in 4 or 16 bytes. Columns are sorted into
// phases by their remainder modulo the stride. Neighbouring positions then read neighbouring
// pixels, and an address is the sum of a position's part and a tap's part. With a stride of 2:
//
//   phase 0: x0 x2 x4 x6    tap 0 of positions 0 to 2 reads x0 x2 x4, and tap 2 reads x2 x4 x6
//   phase 1: x1 x3 x5       tap 1 reads x1 x3 x5
//
// In a Toeplitz halo a unit is eight neighbouring pixels of one channel instead. A depthwise filter
// then acts as a Toeplitz matrix, whose column j holds the taps from row j on: a fold of 8.
#pragma once

#include "common/packed_vector.cuh"
#include "common/tf32.cuh"
#include "conv/extents.cuh"
#include "conv/padding.cuh"

// The first of each that a halo serves.
struct Region {
  int image;
  Point position, tap;
  int group, unit;
};

// With WHOLE_UNITS, a group's channels fill whole units, which cp.async can then copy. A thread
// loads THREAD_UNITS neighbouring units of one group.
template <class Element, int UNIT_BYTES, bool WHOLE_UNITS, int THREAD_UNITS, bool TOEPLITZ,
          int PADDING_MODE = kZeros>
struct Halo {
  static constexpr int kUnitBytes = UNIT_BYTES, kUnitWords = UNIT_BYTES / 4;
  static constexpr int kUnitElements = UNIT_BYTES / sizeof(Element);
  using Unit = Vector<u32, kUnitWords>;
  static_assert(!WHOLE_UNITS || THREAD_UNITS == 1);

  struct Axis {
    int size, corner;
    int step;              // Pixels of the array from one of the halo's to the next.
    int stride, dilation;  // In the halo's pixels.
  };

  Global<Element> array;
  Axis axes[3];
  Extents pixels, taps;
  FastDivmod column_stride;
  FastDivmod group_units;    // In one pixel.
  FastDivmod pixel_threads;  // That load one pixel, for all of the halo's groups.
  int groups, group_channels;
  int unit_step, pixel_step, line_step, slice_step, phase_step;  // In bytes.

  DEVICE int position_offset(Point position) const {
    return position.at[0] * pixel_step + position.at[1] * axes[1].stride * line_step +
           position.at[2] * axes[2].stride * slice_step;
  }

  DEVICE int group_offset(int group) const { return group * group_units.value * unit_step; }

  // A window counts its units by tap, then by channel. Past its end, the last one repeats.
  DEVICE int unit_offset(int index) const {
    index = imin(index, taps.volume() * group_units.value - 1);
    const int unit = group_units.divmod(index);
    Point pixel = taps.point(index);
    UNROLL for (int i = 0; i < 3; ++i) pixel.at[i] *= axes[i].dilation;
    return offset(pixel, unit);
  }

  DEVICE int word_offset(int index) const {
    return unit_offset(index / kUnitWords) + index % kUnitWords * 4;
  }

  // The block starts loading. What lies outside the array follows the padding mode.
  template <int THREADS>
  DEVICE void load(u32 start, const Region& region) const {
    Point origin;
    UNROLL for (int i = 0; i < 3; ++i) {
      const auto& axis = axes[i];
      const int first = region.position.at[i] * axis.stride + region.tap.at[i] * axis.dilation;
      origin.at[i] = axis.corner + first * axis.step;
    }
    if constexpr (TOEPLITZ) {
      load_transposed<THREADS>(start, region, origin);
    } else {
      load_units<THREADS>(start, region, origin);
    }
  }

 private:
  struct Source {
    int pixel, column;
    bool line_exists;
  };

  DEVICE int offset(Point pixel, int unit) const {
    const int phase = column_stride.divmod(pixel.at[0]);
    return unit * unit_step + phase * phase_step + pixel.at[2] * slice_step +
           pixel.at[1] * line_step + pixel.at[0] * pixel_step;
  }

  DEVICE Source source(int image, const Point& origin, Point pixel) const {
    UNROLL for (int i = 0; i < 3; ++i) {
      pixel.at[i] = origin.at[i] + pixel.at[i] * axes[i].step;
      // A Toeplitz unit spans eight columns, each of which has its own source.
      if (!TOEPLITZ || i > 0) pixel.at[i] = padding_source<PADDING_MODE>(pixel.at[i], axes[i].size);
    }
    const auto [x, y, z] = pixel.at;
    const u32 number = ((u32(image) * axes[2].size + z) * axes[1].size + y) * axes[0].size + x;
    return {int(number), x, is_below(y, axes[1].size) && is_below(z, axes[2].size)};
  }

  // A thread keeps to the same units. It loads those of several pixels before it waits for any.
  template <int THREADS>
  DEVICE void load_units(u32 start, const Region& region, const Point& origin) const {
    constexpr int kAtOnce = WHOLE_UNITS ? 1 : kUnitWords == 1 ? 6 : 4;
    int first = thread_index();
    const int unit = pixel_threads.divmod(first) * THREAD_UNITS;
    const int step = pixel_threads.quotient(THREADS);
    int group = unit;
    const int in_group = (region.unit + group_units.divmod(group)) * kUnitElements;
    group += region.group;
    const Cursor first_pixel(array, group * group_channels + in_group);
    const int pixel_bytes = groups * group_channels * sizeof(Element);
    const int channels_left = group < groups ? group_channels - in_group : 0;
    const int count = first < step ? pixels.volume() : 0;

    NO_UNROLL for (; first < count; first += kAtOnce * step) {
      Unit held[kAtOnce][THREAD_UNITS];
      u32 addresses[kAtOnce];
      UNROLL for (int i = 0; i < kAtOnce; ++i) {
        const Point pixel = pixels.point(first + i * step);
        const Source from = source(region.image, origin, pixel);
        const bool exists =
            first + i * step < count && from.line_exists && is_below(from.column, axes[0].size);
        const Cursor place = first_pixel.moved(from.pixel, pixel_bytes);
        addresses[i] = start + offset(pixel, unit);
        if constexpr (WHOLE_UNITS) {
          copy_chunk<kUnitBytes>(addresses[i], place, exists && channels_left > 0);
        } else {
          UNROLL for (int j = 0; j < THREAD_UNITS; ++j) {
            held[i][j] = gather(place, j * kUnitElements, exists ? channels_left : 0);
          }
        }
      }
      UNROLL for (int i = 0; i < kAtOnce; ++i) {
        if (WHOLE_UNITS || first + i * step >= count) continue;
        UNROLL for (int j = 0; j < THREAD_UNITS; ++j) {
          store_shared(addresses[i] + j * unit_step, held[i][j]);
        }
      }
    }
  }

  DEVICE Unit gather(Cursor<Element> place, int first, int channels) const {
    constexpr int kPerWord = 4 / sizeof(Element);
    Unit unit = {};
    UNROLL for (int i = 0; i < kUnitElements; ++i) {
      const u32 bits =
          PackedVector<Element, 1>::load(place, first + i, first + i < channels).words[0];
      unit.at[i / kPerWord] |= bits << i % kPerWord * 16;
    }
    return unit;
  }

  // A thread turns eight pixels of eight channels into one unit of each channel.
  template <int THREADS>
  DEVICE void load_transposed(u32 start, const Region& region, const Point& origin) const {
    NO_UNROLL for (int number = thread_index(); number < pixels.volume(); number += THREADS) {
      const Point pixel = pixels.point(number);
      const Source from = source(region.image, origin, pixel);
      const Cursor first(array, i64(from.pixel) * groups + region.group);
      PackedVector<Element, 8> square[8];
      UNROLL for (int i = 0; i < 8; ++i) {
        const int column = padding_source<PADDING_MODE>(from.column + i, axes[0].size);
        const bool exists = from.line_exists && is_below(column, axes[0].size);
        const Cursor place = first.moved(column - from.column, 2 * groups);
        square[i] = PackedVector<Element, 8>::load(place, 0, exists);
      }
      const u32 address = start + offset(pixel, 0);
      UNROLL for (int channel = 0; channel < 8; ++channel) {
        Unit unit;
        UNROLL for (int i = 0; i < 4; ++i) {
          unit.at[i] = halves(square[2 * i].words[channel / 2],
                              square[2 * i + 1].words[channel / 2], channel % 2);
        }
        store_shared(address + channel * unit_step, unit);
      }
    }
  }
};

// Rounds float32 operands. The tensor cores would truncate them, which biases every sum.
template <class Element, class Word, int COUNT>
DEVICE void round_operands(Word (&words)[COUNT]) {
  if constexpr (is_same<Element, float>) {
    UNROLL for (int i = 0; i < COUNT; ++i) words[i] = bits_of(round_for_tf32(float_from(words[i])));
  }
}
