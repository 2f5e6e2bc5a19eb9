// An array that generated code reads. The code knows its type, and keeps its indices in range.
#pragma once

#include "ptx/ptx.cuh"

struct ScalarArray {
  Global<u8> bytes;
  i64 start;

  template <class T>
  DEVICE T load(int index) const {
    return bytes.load<T>(start + i64(index) * i64(sizeof(T)));
  }
};
