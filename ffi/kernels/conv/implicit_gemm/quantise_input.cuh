// Applies any prologue to a convolution's input, scales the result and rounds it to FP8. XLA's own
// pass takes nearly twice as long, because it divides exactly and rounds in software.
//
// An image's scale may be a guess, which spares reading the image for its largest value. The kernel
// then notes the scale that the image needs, if that is larger, and a second launch redoes only
// those.
#pragma once

#include "conv/channel_pass/partial_sums.cuh"
#include "conv/prologue.cuh"

template <class Config>
struct QuantiseInput {
  static constexpr int kThreads = 256, kVector = 8, kAtOnce = 4;
  static constexpr float kLargest = 448;
  static constexpr u32 kExponentBits = 0x7f800000;
  using Values = PackedVector<typename Config::Element, kVector>;

  struct Arguments {
    Global<typename Config::Element> input;
    Global<u8> output;
    PrologueOperands prologue;
    Global<float> factors;  // (channel)
    Global<float> scales;   // (image)
    Global<int> needed;     // (image), as the bits of a float. It starts at zero.
    int redoes;
    SummingGrid grid;
  };

  struct Storage {};

  static DEVICE void run(const Arguments& arguments) {
    const SummingGrid& grid = arguments.grid;
    const auto thread = grid.thread();
    if (thread.first_tile >= thread.end_tile) return;
    const i64 channels = (i64(thread.image) * grid.vectors + thread.vector) * kVector;
    const float scale = Config::guesses && arguments.redoes
                            ? float_from(arguments.needed.load(thread.image))
                            : arguments.scales.load(thread.image);
    if (scale == 0) return;
    const Prologue<Config, kVector> prologue(arguments.prologue, channels, Config::has_prologue);
    const auto factors =
        PackedVector<float, kVector>::load(arguments.factors, thread.vector * kVector);
    const float inverse = fast_reciprocal(scale);
    float largest = 0;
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
        const int pixel = first + i * thread.step;
        if (pixel >= thread.end_tile) break;
        Values results = values[i];
        if constexpr (Config::has_prologue) results = prologue.apply(results);
        // An infinity becomes NaN, where the rounding would saturate it.
        auto scaled = [&](int c) {
          const float value = multiply_add(results[c], factors[c], results[c] - results[c]);
          largest = maximum(largest, magnitude(value));
          return value * inverse;
        };
        auto word = [&](int c) {
          return pack_bytes<Float8E4M3>(scaled(c), scaled(c + 1), scaled(c + 2), scaled(c + 3));
        };
        arguments.output.store(place(pixel), Vector<u32, 2>{word(0), word(4)});
      }
    }
    const u32 needed = bits_of(largest * (2 / kLargest)) & kExponentBits;
    if (Config::guesses && needed > bits_of(scale)) arguments.needed.raise_to(thread.image, needed);
  }
};
