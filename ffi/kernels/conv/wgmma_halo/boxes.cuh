// How the kernels of this folder cut up the positions, and how they count a filter's elements.
//
// A halo holds all that the windows of a box of positions read, a pixel to a row. One tap of eight
// neighbouring positions is then a run of eight rows, which wgmma reads in place:
//
//   line 0:  x0 x1 x2 x3 x4 x5 x6 x7 x8 x9
//   line 1:     x1 .  .  .  .  .  .  x8       tap (1, 1) of positions 0 to 7
//
// A tile has eight such runs, below or beside each other. With a stride of 2 or 4, a row holds that
// many pixels, and so that many taps.
#pragma once

#include "conv/extents.cuh"

struct Box {
  int image;
  Point corner;
};

// A box is TILES tiles of 64 positions.
template <int TILES>
struct Boxes {
  struct Tile {
    Point corner;
    int offset;  // Of its first window in the halo, in units of 16 bytes.
  };

  Extents grid, extents;
  Tile tiles[TILES];
  FastDivmod tile_width;
  Point positions;  // In one image.
  int run_step;     // In the halo, in bytes.
  int count;

  // They count from the array's end, for the L2 cache: see implicit_gemm/forward.cuh.
  DEVICE Box box(int number) const {
    number = count - 1 - number;
    const Point corner = extents.corner(grid.take(number));
    return {number, corner};
  }

  // Where a tile's row lies in a tensor map, whose last axis runs over the slices of all images.
  // A slice past its image's end becomes -1, which is outside the map.
  DEVICE Point coordinates(const Box& box, int tile, int row = 0) const {
    const int column = tile_width.divmod(row), depth = positions.at[2];
    Point place = box.corner + tiles[tile].corner + Point{{column, row, 0}};
    place.at[2] = place.at[2] < depth ? box.image * depth + place.at[2] : -1;
    return place;
  }

  // The number of a row's pixel in the array, or -1 if it has none.
  DEVICE int pixel(const Box& box, int tile, int row) const {
    const auto [x, y, z] = coordinates(box, tile, row).at;
    const int width = positions.at[0], height = positions.at[1];
    return x < width && y < height && z >= 0 ? (z * height + y) * width + x : -1;
  }
};

struct FilterShape {
  Point taps;
  int inputs, outputs;

  // The number of a tap, or -1 if it is padding.
  DEVICE int tap_number(Point tap) const {
    bool exists = true;
    UNROLL for (int axis = 0; axis < 3; ++axis) exists &= tap.at[axis] < taps.at[axis];
    return exists ? (tap.at[2] * taps.at[1] + tap.at[1]) * taps.at[0] + tap.at[0] : -1;
  }

  DEVICE int tap_count() const { return taps.at[0] * taps.at[1] * taps.at[2]; }
  DEVICE int index(int tap, int input, int output) const {
    return (tap * inputs + input) * outputs + output;
  }
};
