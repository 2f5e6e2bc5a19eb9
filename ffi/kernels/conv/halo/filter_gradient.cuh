// The filter gradient of a convolution with few channels or small groups, on mma.sync.
//
// For each group, a block multiplies (taps, channels) x (positions) by (positions) x (columns),
// both gathered from halos. It loops over many boxes of positions, and loads the next while it
// multiplies one. Its sums are among the splits that SumPartials adds.
#pragma once

#include "common/fragment.cuh"
#include "conv/halo/halo.cuh"

template <class Config>
struct HaloFilterGradient {
  using Element = typename Config::Element;
  using Input = Halo<Element, Config::unit_bytes, Config::whole_units, Config::thread_units,
                     Config::toeplitz, Config::padding_mode>;
  using Gradient = Halo<Element, 16, Config::whole_gradient_units, 1, Config::toeplitz>;
  static constexpr int kThreads = Config::warps * kWarp, kResidentBlocks = Config::resident_blocks;
  static constexpr int kRowTiles = Config::row_tiles, kColumnTiles = Config::column_tiles;
  static constexpr int kColumns = 8 * kColumnTiles;
  static constexpr bool kFloat32 = is_same<Element, float>;
  static constexpr bool kPairedRows = !kFloat32 && Input::kUnitBytes == 4;
  static constexpr int kDepth = kFloat32 ? 8 : 16;  // Positions in one mma.

  struct Arguments {
    Input input;
    Gradient gradient;
    Global<float> partials;  // (split, group, pass, row, column)
    Extents boxes, box, slabs;
    FastDivmod column_blocks, group_blocks, passes;
    FastDivmod column_warps, group_warps, row_warps;
    int position_warps;
    int box_count, splits;
    int gradient_start, stage_bytes;
  };

  // Its size is an argument: two stages of both halos, then each position's offset in the two.
  struct Storage {};

  struct Work {
    Region input, gradient;
    int pass, first_column, split;
    int row, group, column, share;  // The warp's first, within the block.

    DEVICE explicit Work(const Arguments& arguments) : input{}, gradient{} {
      split = block_index(), share = warp_index();
      const int column_block = arguments.column_blocks.divmod(split);
      first_column = column_block * arguments.column_warps.value * kColumns;
      gradient.unit = column_block * arguments.gradient.group_units.value;
      input.group = gradient.group =
          arguments.group_blocks.divmod(split) * arguments.group_warps.value;
      input.unit = pass = arguments.passes.divmod(split);
      input.tap = arguments.input.taps.corner(arguments.slabs.take(input.unit));
      input.unit *= arguments.input.group_units.value;
      column = arguments.column_warps.divmod(share) * kColumns;
      group = arguments.group_warps.divmod(share);
      row = arguments.row_warps.divmod(share) * kRowTiles * 16;
    }
  };

  using Sums = Fragment<kColumns>[kRowTiles];

  // The parts of a lane's addresses that do not depend on the position.
  struct Operands {
    int rows[kRowTiles][kFloat32 ? 2 : 1];
    int columns[kColumnTiles];
    u32 table;

    DEVICE Operands(const Arguments& arguments, const Work& work) {
      const int lane = lane_index();
      const Input& input = arguments.input;
      const Gradient& gradient = arguments.gradient;
      table = shared_start() + 2 * arguments.stage_bytes;
      UNROLL for (int m = 0; m < kRowTiles; ++m) {
        UNROLL for (int half = 0; half < (kFloat32 ? 2 : 1); ++half) {
          const int row = work.row + 16 * m;
          rows[m][half] = input.group_offset(work.group) +
                          (kFloat32      ? input.word_offset(row + 8 * half + lane / 4)
                           : kPairedRows ? input.word_offset(row / 2 + lane / 4)
                                         : input.unit_offset(row / 8 + lane / 8 % 2));
        }
      }
      UNROLL for (int n = 0; n < kColumnTiles; ++n) {
        const int column = work.column + 8 * n;
        columns[n] = arguments.gradient_start + gradient.group_offset(work.group) +
                     (kFloat32 ? gradient.word_offset(column + lane / 4)
                               : gradient.unit_offset(column / 8 + lane / 16));
      }
    }

    DEVICE int in_input(int position) const { return load_shared<int>(table + 8 * position); }
    DEVICE int in_gradient(int position) const {
      return load_shared<int>(table + 8 * position + 4);
    }

    DEVICE void multiply(u32 stage, int first, Sums& sums) const {
      const int lane = lane_index();
      u32 right[round_up(2 * kColumnTiles, 4)];
      if constexpr (kFloat32) {
        UNROLL for (int half = 0; half < 2; ++half) {
          const u32 position = stage + in_gradient(first + 4 * half + lane % 4);
          UNROLL for (int n = 0; n < kColumnTiles; ++n) {
            right[2 * n + half] =
                bits_of(round_for_tf32(load_shared<float>(position + columns[n])));
          }
        }
      } else {
        const u32 position = stage + in_gradient(first + lane % 16);
        UNROLL for (int n = 0; n < kColumnTiles; n += 2) {
          load_matrices<true>(right + 2 * n, position + columns[n]);
        }
      }

      constexpr int kPositions = kFloat32 ? 2 : kPairedRows ? 4 : 1;  // That a lane reads from.
      u32 positions[kPositions];
      UNROLL for (int i = 0; i < kPositions; ++i) {
        const int own = kFloat32      ? lane % 4 + 4 * i
                        : kPairedRows ? lane % 4 * 2 + i % 2 + i / 2 * 8
                                      : lane % 8 + lane / 16 * 8;
        positions[i] = stage + in_input(first + own);
      }
      UNROLL for (int m = 0; m < kRowTiles; ++m) {
        u32 left[4];
        load_rows(left, positions, rows[m]);
        UNROLL for (int n = 0; n < kColumnTiles; ++n) {
          mma<Element>(sums[m].values + 4 * n, left, right + 2 * n);
        }
      }
    }

    static DEVICE void load_rows(u32 (&left)[4], const u32* positions, const int* row) {
      if constexpr (kFloat32) {
        UNROLL for (int i = 0; i < 4; ++i) left[i] =
            load_shared<u32>(positions[i / 2] + row[i % 2]);
        round_operands<Element>(left);
      } else if constexpr (kPairedRows) {
        // A word holds two rows of one position, and mma wants two positions of one row.
        u32 words[4];
        UNROLL for (int i = 0; i < 4; ++i) words[i] = load_shared<u32>(positions[i] + row[0]);
        UNROLL for (int i = 0; i < 4; ++i) left[i] = halves(words[i & 2], words[i | 1], i % 2);
      } else {
        load_matrices<true>(left, positions[0] + row[0]);
      }
    }
  };

  static DEVICE void load(const Arguments& arguments, Work& work, int box, u32 stage) {
    work.input.position = work.gradient.position = arguments.box.corner(arguments.boxes.take(box));
    work.input.image = work.gradient.image = box;
    arguments.gradient.template load<kThreads>(stage + arguments.gradient_start, work.gradient);
    arguments.input.template load<kThreads>(stage, work.input);
    commit_copies();
  }

  static DEVICE void store(const Arguments& arguments, const Work& work, const Sums& sums) {
    const int group = work.input.group + work.group, groups = arguments.input.groups;
    if (group >= groups) return;
    const int rows = arguments.row_warps.value * kRowTiles * 16;
    const int columns = arguments.column_blocks.value * arguments.column_warps.value * kColumns;
    const i64 split = work.split * arguments.position_warps + work.share;
    const i64 first = ((split * groups + group) * arguments.passes.value + work.pass) * rows;
    UNROLL for (int m = 0; m < kRowTiles; ++m) {
      UNROLL for (int half = 0; half < 2; ++half) {
        const int own = kPairedRows ? lane_index() / 4 * 2 + half : sums[m].row(half);
        const i64 start = (first + work.row + 16 * m + own) * columns;
        sums[m].store_row(half, arguments.partials, start + work.first_column + work.column,
                          kColumns);
      }
    }
  }

  static DEVICE void run(const Arguments& arguments) {
    Work work(arguments);
    const Operands operands(arguments, work);
    const int positions = arguments.box.volume();  // A multiple of 16.
    for (int i = thread_index(); i < positions; i += kThreads) {
      const Point position = arguments.box.point(i);
      store_shared(operands.table + 8 * i,
                   Vector<int, 2>{arguments.input.position_offset(position),
                                  arguments.gradient.position_offset(position)});
    }

    Sums sums;
    UNROLL for (int m = 0; m < kRowTiles; ++m) sums[m].clear();
    u32 stage = shared_start(), other = stage + arguments.stage_bytes;
    // The first turn only loads, and the last only multiplies.
    NO_UNROLL for (int box = work.split - arguments.splits; box < arguments.box_count;
                   box += arguments.splits) {
      wait_copies<0>();
      // This stage has arrived, and no warp still reads the other, which the next box overwrites.
      sync_block();
      const int next = box + arguments.splits;
      if (next < arguments.box_count) load(arguments, work, next, other);
      NO_UNROLL for (int first = work.share * kDepth; box >= 0 && first < positions;
                     first += arguments.position_warps * kDepth) {
        operands.multiply(stage, first, sums);
      }
      const u32 used = stage;
      stage = other, other = used;
    }
    store(arguments, work, sums);
  }
};
