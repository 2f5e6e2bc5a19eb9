// Applies a convolution's prologue, scales the result and rounds it to FP8. XLA's own pass takes
// nearly twice as long, because it divides exactly and rounds in software.
#pragma once

#include "conv/channel_pass/partial_sums.cuh"
#include "conv/prologue.cuh"

template <class Config>
struct QuantiseInput {
  static constexpr int kThreads = 256, kVector = 8, kAtOnce = 4;
  using Values = PackedVector<typename Config::Element, kVector>;

  struct Arguments {
    Global<typename Config::Element> input;
    Global<u8> output;
    PrologueOperands prologue;
    Global<float> factors;  // (image, channel)
    SummingGrid grid;
  };

  struct Storage {};

  static DEVICE void run(const Arguments& arguments) {
    const SummingGrid& grid = arguments.grid;
    const auto thread = grid.thread();
    if (thread.first_tile >= thread.end_tile) return;
    const i64 channels = (i64(thread.image) * grid.vectors + thread.vector) * kVector;
    const Prologue<Config, kVector> prologue(arguments.prologue, channels, true);
    const auto factors = PackedVector<float, kVector>::load(arguments.factors, channels);
    auto place = [&](int pixel) {
      return ((i64(thread.image) * grid.image_tiles + pixel) * grid.vectors + thread.vector) *
             kVector;
    };

    NO_UNROLL for (int first = thread.first_tile; first < thread.end_tile;
                   first += kAtOnce * thread.step) {
      Values values[kAtOnce];
      UNROLL for (int i = 0; i < kAtOnce; ++i) {
        const int pixel = first + i * thread.step;
        values[i] = Values::load(arguments.input, place(pixel), pixel < thread.end_tile);
      }
      UNROLL for (int i = 0; i < kAtOnce; ++i) {
        const Values results = prologue.apply(values[i]);
        // An infinity becomes NaN, where the rounding would saturate it.
        auto scaled = [&](int c) {
          return multiply_add(results[c], factors[c], results[c] - results[c]);
        };
        auto word = [&](int c) {
          return pack_bytes<Float8E4M3>(scaled(c), scaled(c + 1), scaled(c + 2), scaled(c + 3));
        };
        const int pixel = first + i * thread.step;
        const Vector<u32, 2> words = {word(0), word(4)};
        if (pixel < thread.end_tile) arguments.output.store(place(pixel), words);
      }
    }
  }
};
