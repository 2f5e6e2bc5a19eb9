// A warp's rows of the epilogue's side operand. They come through its staging buffer, which is idle
// between the stores of one tile and those of the next.
//
// On most shapes that measured faster than loads into registers.
#pragma once

#include "common/packed_vector.cuh"
#include "common/staging.cuh"

// The rows are BLOCKS runs of 16, cut into panels. The staging buffer is a ring of PANELS of them.
// `row_start(block, row)` gives a row's first index in the array, or a negative one if it has none.
template <class Element, int BLOCKS, int COLUMNS, int PANELS, class RowStart>
struct SideOperand {
  static constexpr int kPerChunk = 16 / sizeof(Element), kPanelColumns = 8 * kPerChunk;
  static constexpr int kBlockPanels = ceil_div(COLUMNS, kPanelColumns);
  using Pair = PackedVector<Element, 2>;

  EpilogueStaging<PANELS>& staging;
  Global<Element> array;
  int width;  // The columns that exist. It is a multiple of 16 bytes.
  RowStart row_start;

  DEVICE void start() {
    wait_warp_stores<0>();  // TMA, or every lane, has read the results that were staged here.
    UNROLL for (int panel = 0; panel < PANELS; ++panel) fetch(panel);
  }

  // The two values that go with values i and i + 1 of a block's Fragment. The whole warp asks for
  // every pair, in order.
  DEVICE Pair take(int block, int i) {
    using Sums = Fragment<COLUMNS>;
    const int panel = block * kBlockPanels + Sums::column_step(i) / kPanelColumns;
    if (i % (kPanelColumns / 2) == 0) {
      wait_copies<PANELS - 1>();
      sync_warp();  // Lanes read what others copied.
    }
    const int column = Sums::column_step(i) % kPanelColumns + Sums::first_column();
    const u32 chunk =
        staging.panels[panel % PANELS].chunk(Sums::row(Sums::half(i)), column / kPerChunk * 8);
    const auto pair = load_shared<Pair>(chunk + column % kPerChunk * sizeof(Element));
    if ((i + 2) % (kPanelColumns / 2) == 0 || i + 2 == Sums::kSize) {
      sync_warp();  // Every lane has read the panel.
      fetch(panel + PANELS);
    }
    return pair;
  }

 private:
  // One group of copies, which is empty past the last panel. Eight lanes copy a row.
  DEVICE void fetch(int panel) {
    const int lane = fresh_lane_index();
    const int column = panel % kBlockPanels * kPanelColumns + lane % 8 * kPerChunk;
    UNROLL for (int i = 0; panel < BLOCKS * kBlockPanels && i < 16; i += 4) {
      const i64 first = row_start(panel / kBlockPanels, i + lane / 8);
      copy_chunk(staging.panels[panel % PANELS].chunk(i + lane / 8, lane % 8 * 8), array,
                 first + column, first >= 0 && column < width);
    }
    commit_copies();
  }
};
