// What a producer tells its consumers of the rows that their block stays with.
#pragma once

struct alignas(16) Work {
  static constexpr int kNone = -1;
  int batch, head;
  int row;  // kNone when nothing is left.
  float scale;
};
