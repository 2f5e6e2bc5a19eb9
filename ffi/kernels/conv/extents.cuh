// Places in a grid of three axes.
#pragma once

#include "ptx/ptx.cuh"

// Three axes, from the innermost.
struct Point {
  int at[3];

  DEVICE Point operator+(Point other) const {
    return {{at[0] + other.at[0], at[1] + other.at[1], at[2] + other.at[2]}};
  }

  DEVICE Point operator-(Point other) const {
    return {{at[0] - other.at[0], at[1] - other.at[1], at[2] - other.at[2]}};
  }
};

struct Extents {
  FastDivmod of[3];

  // Leaves in `number` what lies beyond the three axes.
  DEVICE Point take(int& number) const {
    return {{of[0].divmod(number), of[1].divmod(number), of[2].divmod(number)}};
  }

  DEVICE Point point(int number) const {
    return {{of[0].divmod(number), of[1].divmod(number), number}};
  }

  DEVICE int volume() const { return of[0].value * of[1].value * of[2].value; }

  // The corner of the box at `index` in a grid of boxes with these extents.
  DEVICE Point corner(Point index) const {
    UNROLL for (int i = 0; i < 3; ++i) index.at[i] *= of[i].value;
    return index;
  }
};
