// What one thread of a depthwise convolution covers: a few channels of a small tile of results.
//
// A tile's results lie just so far apart that their windows fall on one lattice, whose spacing is
// the dilation. Each lattice point is then loaded once, and serves every window that holds it.
// With 3 taps at a dilation of 2, and 3 results to a tile, two tiles a and b interleave:
//
//   input     0  1  2  3  4  5  6  7  8  9
//   a0        x     x     x
//   a1              x     x     x               a loads 5 points for 9 products
//   a2                    x     x     x
//   b0           x     x     x                  and so on
#pragma once

#include "common/packed_vector.cuh"
#include "conv/padding.cuh"

// Where a tile stands on one axis.
struct Place {
  int corner;  // Of its first window.
  int first_tap, taps;
  int result;
};

// A strided input gradient has one phase for each set of taps. Other products have one in all.
template <int PHASES>
struct TileAxis {
  Place phases[PHASES];  // The first tile of each.
  FastDivmod phase_count;
  FastDivmod spread;  // So many tiles interleave.
  FastDivmod tiles;
  int size, filter_taps, results;
  int stride, dilation, tap_step, result_step;

  // Takes this axis out of a tile's number.
  DEVICE Place take(int& tile, int length) const {
    Place place = phases[PHASES == 1 ? 0 : phase_count.divmod(tile)];
    int window = spread.divmod(tile);
    window += tiles.divmod(tile) * length * spread.value;
    place.corner += window * stride;
    place.result += window * result_step;
    return place;
  }

  DEVICE int input(const Place& place, int point) const { return place.corner + point * dilation; }
  DEVICE int tap(const Place& place, int index) const { return place.first_tap + index * tap_step; }

  DEVICE int result(const Place& place, int index) const {
    return place.result + index * spread.value * result_step;
  }
};

// A tile is one result deep. Its taps go by in slabs, each small enough for registers.
template <class Config>
struct ThreadTile {
  using Element = typename Config::Element;
  static constexpr int kChannels = Config::channels, kWidth = Config::width;
  static constexpr int kHeight = Config::height, kTapsX = Config::taps_x, kTapsY = Config::taps_y;
  using Values = PackedVector<Element, kChannels>;

  TileAxis<Config::phases> x, y, z;
  // For packed segments, in one dimension: (image, result). A window's taps before this one lie in
  // another segment. In the input gradient, those after it do.
  Global<int> segment_edges;
  int read_channels, result_channels;

  struct Tile {
    Place x, y, z;
    int image;
  };

  struct Slab {
    int x, y, z;  // Its first tap.
  };

  DEVICE Tile tile(int number) const {
    const Place column = x.take(number, kWidth), row = y.take(number, kHeight);
    const Place slice = z.take(number, 1);
    return {column, row, slice, number};
  }

  static DEVICE bool has_tap(const Tile& tile, const Slab& slab, int tap_y, int tap_x) {
    return !Config::ragged || (slab.y + tap_y < tile.y.taps && slab.x + tap_x < tile.x.taps);
  }

  // `channels` counts the filter's. Left in float16, a weight would be widened again and again.
  DEVICE void load_slab(Global<Element> filter, const Tile& tile, const Slab& slab, int channel,
                        int channels, float (&weights)[kTapsY][kTapsX][kChannels]) const {
    const int line = z.tap(tile.z, slab.z) * y.filter_taps + y.tap(tile.y, slab.y);
    const Cursor first(filter, (line * x.filter_taps + x.tap(tile.x, slab.x)) * channels + channel);
    const int tap_bytes = channels * sizeof(Element);
    UNROLL for (int j = 0; j < kTapsY; ++j) {
      const Cursor row = first.moved(j * y.tap_step * x.filter_taps, tap_bytes);
      UNROLL for (int i = 0; i < kTapsX; ++i) {
        const Values tap =
            Values::load(row.moved(i, x.tap_step * tap_bytes), 0, has_tap(tile, slab, j, i));
        UNROLL for (int c = 0; c < kChannels; ++c) weights[j][i][c] = tap[c];
      }
    }
  }

  // Calls visit(row, column, cursor, whether it exists) for each of the results.
  template <class T, class Visit>
  DEVICE void for_results(Global<T> array, const Tile& tile, int channel, Visit visit) const {
    const u32 first_line = (u32(tile.image) * z.results + tile.z.result) * y.results;
    const int column_bytes = x.spread.value * x.result_step * result_channels * sizeof(T);
    UNROLL for (int row = 0; row < kHeight; ++row) {
      const int at = y.result(tile.y, row);
      const bool exists = tile.z.result < z.results && at < y.results;
      const int pixel = (first_line + at) * x.results + tile.x.result;
      const Cursor line(array, i64(pixel) * result_channels + channel);
      UNROLL for (int column = 0; column < kWidth; ++column) {
        visit(row, column, line.moved(column, column_bytes),
              exists & (x.result(tile.x, column) < x.results));
      }
    }
  }

  // Calls visit(row, column, tap_y, tap_x, values) for each result and each tap in its segment.
  template <class Visit>
  DEVICE void for_windows(Global<Element> array, const Tile& tile, const Slab& slab, int channel,
                          Visit visit) const {
    constexpr int kStrideX = Config::stride_x, kStrideY = Config::stride_y;
    constexpr int kMode = Config::padding_mode;
    const int slice = padding_source<kMode>(z.input(tile.z, slab.z), z.size);
    const int first = x.input(tile.x, slab.x);
    int edges[kWidth];
    UNROLL for (int column = 0; Config::segmented && column < kWidth; ++column) {
      const int at = imin(x.result(tile.x, column), x.results - 1);
      edges[column] = segment_edges.load(tile.image * x.results + at) - slab.x;
    }
    auto is_in_segment = [&](int column, int tap) {
      if constexpr (!Config::segmented) return true;
      return Config::segment_ends ? tap <= edges[column] : tap >= edges[column];
    };

    const u32 first_line = (u32(tile.image) * z.size + slice) * y.size;
    const int point_bytes = x.dilation * read_channels * sizeof(Element);
    UNROLL for (int j = 0; j < (kHeight - 1) * kStrideY + kTapsY; ++j) {
      const int at = padding_source<kMode>(y.input(tile.y, slab.y + j), y.size);
      const bool exists = is_below(slice, z.size) && is_below(at, y.size);
      const int pixel = (first_line + at) * x.size + first;
      const Cursor line(array, i64(pixel) * read_channels + channel);
      UNROLL for (int i = 0; i < (kWidth - 1) * kStrideX + kTapsX; ++i) {
        const int point = padding_source<kMode>(first + i * x.dilation, x.size);
        const bool inside = exists & is_below(point, x.size);  // && branches.
        const Cursor place = kMode == kZeros
                                 ? line.moved(i, point_bytes)
                                 : line.moved(point - first, read_channels * sizeof(Element));
        const Values values = Values::load(place, 0, inside);
        UNROLL for (int row = 0; row < kHeight; ++row) {
          UNROLL for (int column = 0; column < kWidth; ++column) {
            const int tap_y = j - row * kStrideY, tap_x = i - column * kStrideX;
            if (is_below(tap_y, kTapsY) && is_below(tap_x, kTapsX) &&
                has_tap(tile, slab, tap_y, tap_x) && is_in_segment(column, tap_x)) {
              visit(row, column, tap_y, tap_x, values);
            }
          }
        }
      }
    }
  }
};
