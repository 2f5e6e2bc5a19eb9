// Runs the epilogue on sums as wgmma leaves them: a warp has BLOCKS runs of 16 pixels in registers.
#pragma once

#include "conv/epilogue.cuh"
#include "conv/side_operand.cuh"

enum Stored { kResult, kPreactivation };

// For the COLUMNS channels from `channel` on, of `outputs`. See SideOperand for `row_start`.
template <class Config, int BLOCKS, int COLUMNS, class RowStart>
class FragmentEpilogue {
  using Own = Epilogue<Config>;
  using Sums = Fragment<COLUMNS>[BLOCKS];
  using Side =
      SideOperand<typename Config::Side, BLOCKS, COLUMNS, Config::staging_panels, RowStart>;

 public:
  DEVICE FragmentEpilogue(const Own& epilogue, EpilogueStaging<Config::staging_panels>& staging,
                          int channel, int outputs, RowStart row_start)
      : epilogue_(epilogue),
        side_{staging, epilogue.side, outputs - channel, row_start},
        channel_(channel),
        outputs_(outputs) {}

  // Call this once before `finish`, while the product runs.
  DEVICE void prefetch() {
    // An auxiliary operand is read after a preactivation has passed through the staging buffer.
    if constexpr (Own::kHasSide && !(Config::has_auxiliary && Own::kSaves)) side_.start();
  }

  // Calls store(which) when the sums hold the preactivation, if it is saved, and then the result.
  template <class Store>
  DEVICE void finish(Sums& sums, Store store) {
    if constexpr (Own::kSaves) {
      for_each(sums, Config::has_residual,
               [](auto& pair, float& sum, int c, float side) { pair.add(sum, c, side); });
      store(kPreactivation);
      if constexpr (Config::has_auxiliary) side_.start();
      for_each(sums, Config::has_auxiliary,
               [](auto& pair, float& sum, int c, float side) { pair.activate(sum, c, side); });
    } else if (!epilogue_.is_identity()) {
      for_each(sums, Own::kHasSide, [](auto& pair, float& sum, int c, float side) {
        pair.add(sum, c, side);
        pair.activate(sum, c, side);
      });
    }
    store(kResult);
  }

 private:
  // Calls visit(the epilogue of a pair of channels, sum, its channel in the pair, side operand).
  template <class Visit>
  DEVICE void for_each(Sums& sums, bool reads_side, Visit visit) {
    UNROLL for (int block = 0; block < BLOCKS; ++block) {
      UNROLL for (int i = 0; i < sums[0].kSize; i += 4) {
        const int own = channel_ + sums[0].first_column() + sums[0].column_step(i);
        const auto pair = epilogue_.template for_channels<2>(own, own < outputs_);
        UNROLL for (int j = i; j < i + 4; j += 2) {
          const auto sides = reads_side ? side_.take(block, j) : typename Side::Pair{};
          UNROLL for (int c = 0; c < 2; ++c) visit(pair, sums[block][j + c], c, sides[c]);
        }
      }
    }
  }

  const Own& epilogue_;
  Side side_;
  int channel_, outputs_;
};
