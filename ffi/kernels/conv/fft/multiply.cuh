// Multiplies spectra: a product of complex matrices for each group and frequency.
#pragma once

#include "common/warp.cuh"

using Complex = Vector<float, 2>;

// Steps count whole spectra.
struct SpectrumMatrices {
  Global<Complex> spectra;
  int group_step, row_step, column_step;
};

// A thread takes one frequency of a small tile. The result may overwrite `left` if each thread
// alone reads what it writes.
template <class Config>
struct SpectrumProduct {
  static constexpr int kThreads = 256, kResidentBlocks = 2;
  static constexpr int kRows = Config::rows, kColumns = Config::columns;

  struct Arguments {
    SpectrumMatrices left, right, result;
    FastDivmod frequencies, row_tiles, column_tiles;
    int tiles, rows, columns, depth;
    float scale;
    float right_sign;  // Of its imaginary part. A correlation takes the conjugate.
  };

  struct Storage {};

  static DEVICE void run(const Arguments& arguments) {
    const GridPosition position = grid_position<kThreads>(arguments.frequencies);
    if (position.outer >= arguments.tiles) return;
    int group = position.outer;
    const int row = arguments.row_tiles.divmod(group) * kRows;
    const int column = arguments.column_tiles.divmod(group) * kColumns;
    auto index = [&](const SpectrumMatrices& matrices, int i, int j) {
      const int spectrum =
          group * matrices.group_step + i * matrices.row_step + j * matrices.column_step;
      return i64(spectrum) * arguments.frequencies.value + position.inner;
    };

    Complex sums[kRows][kColumns] = {};
    for (int k = 0; k < arguments.depth; ++k) {
      Complex left[kRows];
      UNROLL for (int i = 0; i < kRows; ++i) {
        const int own = imin(row + i, arguments.rows - 1);
        left[i] = arguments.left.spectra.load(index(arguments.left, own, k));
      }
      UNROLL for (int j = 0; j < kColumns; ++j) {
        const int own = imin(column + j, arguments.columns - 1);
        const Complex right = arguments.right.spectra.load(index(arguments.right, k, own));
        const float real = right.at[0] * arguments.scale;
        const float imaginary = right.at[1] * arguments.scale * arguments.right_sign;
        UNROLL for (int i = 0; i < kRows; ++i) {
          sums[i][j].at[0] += left[i].at[0] * real - left[i].at[1] * imaginary;
          sums[i][j].at[1] += left[i].at[0] * imaginary + left[i].at[1] * real;
        }
      }
    }

    UNROLL for (int i = 0; i < kRows; ++i) {
      UNROLL for (int j = 0; j < kColumns; ++j) {
        if (row + i >= arguments.rows || column + j >= arguments.columns) continue;
        arguments.result.spectra.store(index(arguments.result, row + i, column + j), sums[i][j]);
      }
    }
  }
};
