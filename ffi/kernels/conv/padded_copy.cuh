// Pads an array for a kernel that can only fill in zeros, or sums such a copy's gradient back.
//
// A thread writes one vector of channels.
#pragma once

#include "common/packed_vector.cuh"
#include "conv/padding.cuh"

template <class Config>
struct PaddedCopy {
  using Element = typename Config::Element;
  static constexpr int kThreads = 256, kVector = Config::vector, kMode = Config::padding_mode;
  using Values = PackedVector<Element, kVector>;

  struct Axis {
    FastDivmod written;  // Pixels.
    int size, before, after;
  };

  struct Arguments {
    Global<Element> source, result;
    Axis axes[3];        // From the innermost.
    FastDivmod vectors;  // In one pixel.
    int pixels;          // Of the result.
  };

  struct Storage {};

  // The places in the padded array that hold one pixel: its own, and a run in each border.
  struct Copies {
    int own, first_before, before, first_after, after;

    DEVICE Copies(const Axis& axis, int at) : own(axis.before + at) {
      const int to_last = axis.size - 1 - at, end = axis.before + axis.size;
      if constexpr (kMode == kCircular) {
        first_before = own - axis.size, before = to_last < axis.before;
        first_after = end + at, after = at < axis.after;
      } else if constexpr (kMode == kReflect) {
        first_before = axis.before - at, before = at > 0 && at <= axis.before;
        first_after = end - 1 + to_last, after = to_last > 0 && to_last <= axis.after;
      } else {
        first_before = 0, before = at == 0 ? axis.before : 0;
        first_after = end, after = to_last == 0 ? axis.after : 0;
      }
    }

    DEVICE int count() const { return 1 + before + after; }

    DEVICE int operator[](int i) const {
      return i < before ? first_before + i : i == before ? own : first_after + i - before - 1;
    }
  };

  static DEVICE Values load(const Arguments& arguments, int image, const int (&at)[3], int vector) {
    int pixel = image;
    UNROLL for (int i = 2; i >= 0; --i) {
      const Axis& axis = arguments.axes[i];
      pixel = pixel * (axis.size + (Config::transposed ? axis.before + axis.after : 0)) + at[i];
    }
    return Values::load(arguments.source,
                        (i64(pixel) * arguments.vectors.value + vector) * kVector);
  }

  static DEVICE Values sum_of_copies(const Arguments& arguments, int image, const int (&at)[3],
                                     int vector) {
    const Copies x(arguments.axes[0], at[0]), y(arguments.axes[1], at[1]);
    const Copies z(arguments.axes[2], at[2]);
    float sums[kVector] = {};
    NO_UNROLL for (int k = 0; k < z.count(); ++k) {
      NO_UNROLL for (int j = 0; j < y.count(); ++j) {
        NO_UNROLL for (int i = 0; i < x.count(); ++i) {
          const Values values = load(arguments, image, {x[i], y[j], z[k]}, vector);
          UNROLL for (int c = 0; c < kVector; ++c) sums[c] += values[c];
        }
      }
    }
    return Values::rounding(sums);
  }

  static DEVICE void run(const Arguments& arguments) {
    const auto [pixel, vector] = grid_position<kThreads>(arguments.vectors);
    if (pixel >= arguments.pixels) return;
    int image = pixel, at[3];
    UNROLL for (int i = 0; i < 3; ++i) {
      const Axis& axis = arguments.axes[i];
      at[i] = axis.written.divmod(image);
      if (!Config::transposed) at[i] = padding_source<kMode>(at[i] - axis.before, axis.size);
    }
    arguments.result.store((i64(pixel) * arguments.vectors.value + vector) * kVector,
                           Config::transposed ? sum_of_copies(arguments, image, at, vector)
                                              : load(arguments, image, at, vector));
  }
};
