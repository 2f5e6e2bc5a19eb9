// Moves a channels-last array into the frames that cuFFT transforms, or back out of them.
//
// Each channel of each image has a frame of float32, which holds its pixels among zeros. A block
// transposes a tile of places and channels, so that it reads and writes whole lines on both sides.
#pragma once

#include "conv/epilogue.cuh"

// Pixel i stands at (start + i * step) modulo the period.
struct FrameAxis {
  FastDivmod pixels;
  FastDivmod places;  // The innermost axis has two more than its period, which the spectrum needs.
  FastDivmod step;
  int period, start;
};

template <class Config>
struct FrameCopy {
  using Element = typename Config::Result;  // Or that of an operand, on its way into the frames.
  static constexpr int kThreads = 256, kValues = 16, kResidentBlocks = 4;
  static constexpr int kChannels = Config::channels, kLength = kThreads * kValues / kChannels;

  struct Arguments {
    Global<Element> array;  // (image, pixel, channel)
    Global<float> frames;   // (image, channel, place)
    Epilogue<Config> epilogue;
    FrameAxis axes[3];  // From the innermost.
    FastDivmod channel_tiles, tiles;
    int channels, pixels, places;
  };

  struct Storage {
    Shared<float> values[kChannels][kLength + 1];
    Shared<int> counterparts[kLength];  // On the side that is read. Negative if there is none.
  };

  static DEVICE int pixel_at(const Arguments& arguments, int place) {
    int pixel = 0, stride = 1;
    bool exists = true;
    UNROLL for (int i = 0; i < 3; ++i) {
      const FrameAxis& axis = arguments.axes[i];
      const int at = axis.places.divmod(place);
      int index = at - axis.start + (at < axis.start ? axis.period : 0);
      const bool on_step = axis.step.divmod(index) == 0;
      exists = exists && on_step && at < axis.period && index < axis.pixels.value;
      pixel += exists ? index * stride : 0, stride *= axis.pixels.value;
    }
    return exists && place == 0 ? pixel : -1;
  }

  static DEVICE int place_of(const Arguments& arguments, int pixel) {
    int place = 0, stride = 1;
    UNROLL for (int i = 0; i < 3; ++i) {
      const FrameAxis& axis = arguments.axes[i];
      const int at = axis.start + axis.pixels.divmod(pixel) * axis.step.value;
      place += (at < axis.period ? at : at - axis.period) * stride, stride *= axis.places.value;
    }
    return pixel == 0 ? place : -1;
  }

  static DEVICE void run(const Arguments& arguments) {
    Storage& shared = shared_storage<Storage>();
    int image = block_index();
    const int first_channel = arguments.channel_tiles.divmod(image) * kChannels;
    const int first = arguments.tiles.divmod(image) * kLength;
    const int channels = arguments.channels - first_channel;
    auto in_array = [&](int pixel, int channel) {
      return (i64(image) * arguments.pixels + pixel) * arguments.channels + first_channel + channel;
    };
    auto in_frames = [&](int place, int channel) {
      return (i64(image) * arguments.channels + first_channel + channel) * arguments.places + place;
    };
    // Calls visit(turn, index, channel), with neighbouring threads side by side in memory.
    auto for_values = [](bool of_array, auto visit) {
      UNROLL for (int turn = 0; turn < kValues; ++turn) {
        const u32 value = turn * kThreads + thread_index();
        visit(turn, of_array ? value / kChannels : value % kLength,
              of_array ? value % kChannels : value / kLength);
      }
    };

    for (int i = thread_index(); i < kLength; i += kThreads) {
      shared.counterparts[i].store(Config::into_frames ? pixel_at(arguments, first + i)
                                                       : place_of(arguments, first + i));
    }
    sync_block();  // The table of counterparts is complete.

    // All loads come before the first store, so that they are in flight together.
    float held[kValues];
    for_values(Config::into_frames, [&](int turn, int index, int channel) {
      const int source = shared.counterparts[index].load();
      const bool exists = source >= 0 && channel < channels;
      held[turn] = Config::into_frames
                       ? PackedVector<Element, 1>::load(arguments.array, in_array(source, channel),
                                                        exists)[0]
                       : PackedVector<float, 1>::load(arguments.frames, in_frames(source, channel),
                                                      exists)[0];
    });
    for_values(Config::into_frames, [&](int turn, int index, int channel) {
      shared.values[channel][index].store(held[turn]);
    });
    sync_block();  // Threads read the tile across the way it was written.

    const int length = (Config::into_frames ? arguments.places : arguments.pixels) - first;
    for_values(!Config::into_frames, [&](int, int index, int channel) {
      if (index >= length || channel >= channels) return;
      float value = shared.values[channel][index].load();
      if constexpr (Config::into_frames) {
        arguments.frames.store(in_frames(first + index, channel), value);
      } else {
        const auto& epilogue = arguments.epilogue;
        const auto own =
            epilogue.template for_channels<1>(first_channel + channel, !epilogue.is_identity());
        const i64 place = in_array(first + index, channel);
        epilogue.finish(own, &value, epilogue.template load_side<1>(place), arguments.array, place);
      }
    });
  }
};
