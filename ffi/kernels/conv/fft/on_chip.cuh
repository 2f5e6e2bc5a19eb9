// Depthwise convolution with a long filter, and its gradients, by transforms that stay on chip.
//
// The arrays are channels-first, so that a signal is contiguous. A signal goes by in overlapping
// frames (overlap-save), each of which gives `hop` results. A block keeps to one channel, and takes
// every `splits`-th frame of all its images.
#pragma once

#include "conv/epilogue.cuh"
#include "conv/fft/transform.cuh"
#include "conv/padding.cuh"

template <class Config>
struct OnChipFrames {
  using Element = typename Config::Element;
  using Transform = BlockTransform<Config::values, Config::last_radix>;
  using Values = typename Transform::Values;
  static constexpr int kThreads = Transform::kThreads, kValues = Config::values;

  typename Transform::FirstPass first_pass;
  Global<Element> signals;  // What the windows read: (image, channel, position).
  FastDivmod splits, signal_frames;
  int frames;  // Of one channel.
  int channels, size, corner, hop, results, taps;

  struct Frame {
    i64 signal;
    int first, count;  // Of its results.
  };

  DEVICE Frame frame(int number, int channel) const {
    const int first = signal_frames.divmod(number) * hop;
    return {i64(number) * channels + channel, first, imin(hop, results - first)};
  }

  // Calls visit(value, n) for the thread's part of a frame, where n counts from its first place.
  template <class Visit>
  static DEVICE void for_places(Values& values, Visit visit) {
    UNROLL for (int i = 0; i < 2 * kValues; ++i) {
      visit(values[i % kValues].at[i / kValues], i * kThreads);
    }
  }

  // Fills a frame with `count` elements from `start` on, `step` apart, and then with zeros.
  static DEVICE void load(Values& values, Global<Element> array, i64 start, int count,
                          int step = 1) {
    const Cursor first(array, start + step * thread_index());
    for_places(values, [&](float& value, int n) {
      value = PackedVector<Element, 1>::load(first, step * n, n < count - thread_index())[0];
    });
  }

  // Fills a frame with all that the windows of its results read, and nothing else.
  DEVICE void load_windows(Values& values, const Frame& frame) const {
    const int first = corner + frame.first + thread_index();
    const int left = frame.count + taps - 1 - thread_index();
    const Cursor signal(signals, frame.signal * size + first);
    for_places(values, [&](float& value, int n) {
      const int at = padding_source<Config::padding_mode>(first + n, size);
      const int offset = Config::padding_mode == kZeros ? n : at - first;
      value = PackedVector<Element, 1>::load(signal, offset, is_below(at, size) & (n < left))[0];
    });
  }
};

// The forward, and with the taps reversed the input gradient.
template <class Config>
struct OnChipConvolution {
  using Frames = OnChipFrames<Config>;
  using Transform = typename Frames::Transform;
  static constexpr int kThreads = Frames::kThreads, kResidentBlocks = Config::resident_blocks;

  struct Arguments {
    Frames frames;
    Global<typename Config::Element> filter;  // (channel, tap)
    Epilogue<Config> epilogue;
    Global<typename Config::Result> output;
    int first_tap, tap_step;
  };

  struct Storage {
    typename Transform::Exchange exchange;
  };

  static DEVICE void store(const Arguments& arguments, const typename Frames::Frame& frame,
                           int channel, typename Frames::Values& sums) {
    const auto& epilogue = arguments.epilogue;
    const auto own = epilogue.template for_channels<1>(channel, !epilogue.is_identity());
    const i64 first = frame.signal * arguments.frames.results + frame.first + thread_index();
    const int left = frame.count - thread_index();
    Frames::for_places(sums, [&](float& sum, int n) {
      if (n >= left) return;
      epilogue.finish(own, &sum, epilogue.template load_side<1>(first + n), arguments.output,
                      first + n);
    });
  }

  static DEVICE void run(const Arguments& arguments) {
    const Frames& frames = arguments.frames;
    const Transform transform(frames.first_pass, shared_storage<Storage>().exchange);
    int channel = block_index();
    const int split = frames.splits.divmod(channel);

    // H = conj(F w) / N. The conjugate makes the product a correlation.
    typename Frames::Values response, values;
    Frames::load(response, arguments.filter, i64(channel) * frames.taps + arguments.first_tap,
                 frames.taps, arguments.tap_step);
    transform.forward(response);
    UNROLL for (int j = 0; j < Frames::kValues; ++j) {
      constexpr float kScale = 1.0f / Transform::kSize;
      response[j] = {kScale * response[j].at[0], -kScale * response[j].at[1]};
    }
    sync_block();  // Every warp is done with the exchange of the filter's transform.

    // y = F^-1 (F x . H)
    NO_UNROLL for (int number = split; number < frames.frames; number += frames.splits.value) {
      const auto frame = frames.frame(number, channel);
      frames.load_windows(values, frame);
      transform.forward(values);
      UNROLL for (int j = 0; j < Frames::kValues; ++j) values[j] = times(values[j], response[j]);
      transform.inverse(values);
      store(arguments, frame, channel, values);
    }
  }
};

// A block sums its frames' spectra, and transforms the sum back once.
template <class Config>
struct OnChipFilterGradient {
  using Frames = OnChipFrames<Config>;
  using Transform = typename Frames::Transform;
  static constexpr int kThreads = Frames::kThreads, kResidentBlocks = Config::resident_blocks;

  struct Arguments {
    Frames frames;
    Global<typename Config::Element> output_gradient;
    Global<typename Config::Result> sums;  // (split, channel, tap)
    i64 split_stride;
  };

  struct Storage {
    typename Transform::Exchange exchange;
    Shared<Complex> held[Frames::kValues][kThreads];  // A spectrum that the registers cannot hold.
  };

  static DEVICE void run(const Arguments& arguments) {
    const Frames& frames = arguments.frames;
    Storage& shared = shared_storage<Storage>();
    const Transform transform(frames.first_pass, shared.exchange);
    int channel = block_index();
    const int split = frames.splits.divmod(channel), thread = thread_index();

    // dw = F^-1 (sum of F x . conj(F dy))
    typename Frames::Values sums = {}, values;
    NO_UNROLL for (int number = split; number < frames.frames; number += frames.splits.value) {
      const auto frame = frames.frame(number, channel);
      frames.load_windows(values, frame);
      sync_block();  // Every warp is done with the exchange of the transform before.
      transform.forward(values);
      UNROLL for (int j = 0; j < Frames::kValues; ++j) shared.held[j][thread].store(values[j]);

      Frames::load(values, arguments.output_gradient, frame.signal * frames.results + frame.first,
                   frame.count);
      sync_block();  // The same again.
      transform.forward(values);
      UNROLL for (int j = 0; j < Frames::kValues; ++j) {
        const Complex term = times(shared.held[j][thread].load(), conjugate(values[j]));
        sums[j] = {sums[j].at[0] + term.at[0], sums[j].at[1] + term.at[1]};
      }
    }
    transform.inverse(sums);

    const i64 first = split * arguments.split_stride + i64(channel) * frames.taps + thread;
    Frames::for_places(sums, [&](float sum, int n) {
      sum *= 1.0f / Transform::kSize;
      const auto rounded = PackedVector<typename Config::Result, 1>::rounding(&sum);
      if (n < frames.taps - thread) arguments.sums.store(first + n, rounded);
    });
  }
};
