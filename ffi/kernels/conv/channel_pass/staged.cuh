// A channel pass on the sums of a wgmma kernel, in place of its stores.
//
// A warp writes its rows to its staging buffer. Each lane then reads a few neighbouring channels of
// one row after another, so that it keeps to its own channels and the warp moves whole lines of
// memory. The rows that are still staged at the end can wait for the next tile's product, during
// which the warp is otherwise idle.
#pragma once

#include "common/staging.cuh"
#include "conv/channel_pass/pass.cuh"

// How persistent workers divide the tiles. A run is every `per_image`th tile of one image. Its
// worker sums over the whole run, and writes partial sums only at its end.
struct Runs {
  FastDivmod per_image;
  int image_tiles, count, workers;
  int first_slot;  // A strided input gradient is several launches, which share the slots.

  struct Place {
    int run, tile;  // The tile counts within its image.
  };

  DEVICE Place start(int run) const {
    int image = run;
    return {run, per_image.divmod(image)};
  }

  DEVICE bool exists(Place place) const { return place.run < count; }
  DEVICE bool ends_run(Place place) const { return place.tile + per_image.value >= image_tiles; }
  DEVICE int slot(Place place) const { return first_slot + start(place.run).tile; }

  // Images count from the array's end, for the L2 cache: see implicit_gemm/forward.cuh.
  DEVICE int image(Place place) const { return per_image.quotient(count - 1 - place.run); }

  DEVICE Place next(Place place) const {
    if (ends_run(place)) return start(place.run + workers);
    return {place.run, place.tile + per_image.value};
  }
};

// A warp's pass over BLOCKS x 16 rows of each tile, and over the COLUMNS channels from `channel`
// on, which stay the same throughout a run. `pixel_of(block, row)` is a row's place in the array,
// or -1 if it has none. The array has fewer than 2^31 elements.
template <class Config, int BLOCKS, int COLUMNS>
class StagedPass {
  using Pass = ChannelPass<Config>;
  using Value = typename Config::Result;
  using Staging = EpilogueStaging<Config::staging_panels>;
  static constexpr int kVector = COLUMNS > 128 ? 8 : 4;
  static_assert(!Config::has_pass || (COLUMNS <= kWarp * kVector && kVector * sizeof(Value) <= 16));
  // With few channels, groups of this many lanes take different rows.
  static constexpr int kLanes = COLUMNS > 64 ? 32 : COLUMNS > 32 ? 16 : COLUMNS > 16 ? 8 : 4;
  static constexpr int kGroups = kWarp / kLanes;

  // The rows are staged in slabs of eight, as many at once as there is room for and lanes to
  // follow.
  static constexpr int kRowBytes = round_up(COLUMNS * sizeof(Value), kPanelRowBytes);
  static constexpr int kRoom = sizeof(Staging) / (8 * kRowBytes);
  static_assert(!Config::has_pass || kRoom > 0);
  static constexpr int kSlabs = kRoom >= 4 && BLOCKS % 2 == 0 ? 4 : kRoom >= 2 ? 2 : 1;
  static constexpr int kRows = 8 * kSlabs;

  // A lane has a batch of rows on their way. Their operands fill up to 24 registers, or 16 beside
  // many sums. A step of a product has time for eight channels.
  static constexpr int kRowWords = imax(Pass::kOperands, 1) * kVector * sizeof(Value) / 4;
  static constexpr int kRoomyWords = BLOCKS * COLUMNS <= 128 ? 6 : 4;
  static constexpr int kBatch = imin(kRowWords > kRoomyWords ? 2 : 4, kRows / kGroups);
  static constexpr int kStepBatch = imin(8 / kVector, kBatch);
  struct Row {
    int start;  // In the array. It is negative if the row is absent.
    typename Pass::template Operands<kVector> operands;
  };

 public:
  DEVICE StagedPass(const Pass& pass, const Global<Value>& output, Staging& staging, int channel)
      : pass_(pass),
        output_(output),
        staging_(shared_address(&staging)),
        channel_(channel + lane_index() % kLanes * kVector) {}

  // Call this while a tile's product runs, so that the pass finds its operands in the L2 cache.
  template <class PixelOf>
  DEVICE void prefetch(PixelOf pixel_of) const {
    constexpr int kLineColumns = 128 / sizeof(Value);
    UNROLL for (int block = 0; Pass::kOperands > 0 && block < BLOCKS; ++block) {
      const int lane = fresh_lane_index(), pixel = pixel_of(block, lane % 16);
      const int first = shuffle(channel_, 0);
      UNROLL for (int pair = 0; pair < COLUMNS; pair += 2 * kLineColumns) {
        const int column = pair + lane / 16 * kLineColumns;
        if (pixel >= 0 && column < COLUMNS && first + column < pass_.channels) {
          pass_.prefetch(pixel * pass_.channels + first + column);
        }
      }
    }
  }

  // Finishes the previous tile and begins this one. A run has a slot for each of `warps` warps.
  template <class PixelOf>
  DEVICE void begin(const Fragment<COLUMNS> (&blocks)[BLOCKS], PixelOf pixel_of, const Runs& runs,
                    Runs::Place place, int warp, int warps) {
    UNROLL for (int first = 0; first < 2 * BLOCKS; first += kSlabs) {
      finish();
      if (first == 0) {
        image_ = runs.image(place);
        affine_ = pass_.template affine<kVector>(image_, channel_, has_channels());
      }
      const u32 lane = fresh_lane_index(), row = 8 * first + lane % kRows;
      row_start_ = pixel_of(kRows > 16 ? row / 16 : first / 2, row % 16) * pass_.channels;
      row_ = 0;
      sync_warp();  // Every lane has read the previous rows.
      UNROLL for (int slab = 0; slab < kSlabs; ++slab) {
        stage(blocks[(first + slab) / 2], (first + slab) % 2, 8 * slab, lane);
      }
      sync_warp();  // Lanes read what others wrote.
    }
    if (runs.ends_run(place)) slot_ = runs.slot(place) * warps + warp;
  }

  // These two do a few of the tile's rows, if any are left, in one step of the next product. Loads
  // cannot span two steps: ptxas finishes them before it waits for a pipeline's stage.

  DEVICE void fetch() { load_batch<kStepBatch>(); }

  DEVICE void advance() {
    if (row_ < kRows) run_batch<kStepBatch, false>();
  }

  // Does the rest of the tile. If that ends a run, writes the sums and starts new ones.
  DEVICE void finish() {
    if (row_ < kRows) load_batch<kBatch>();
    NO_UNROLL while (row_ < kRows) run_batch<kBatch, true>();
    row_ = kRows;  // Shows the compiler that nothing of the tile is needed any more.
    if (slot_ < 0) return;
    const bool writes = fresh_lane_index() < kLanes && has_channels();
    UNROLL for (int c = 0; c < kVector; ++c) {
      auto own = sums_.partial(c);
      UNROLL for (int lanes = kLanes; lanes < kWarp; lanes *= 2) {
        own.merge({shuffle_xor(own.count, lanes), shuffle_xor(own.first, lanes),
                   shuffle_xor(own.second, lanes), shuffle_xor(own.origin, lanes)});
      }
      if (writes) pass_.write(own, image_, slot_, channel_ + c);
    }
    sums_ = {}, slot_ = -1;
  }

 private:
  DEVICE bool has_channels() const {
    const bool is_spare = kLanes * kVector > COLUMNS && lane_index() % kLanes * kVector >= COLUMNS;
    return !is_spare && channel_ < pass_.channels;
  }

  DEVICE Row load(int i, u32 lane) const {
    const u32 row = row_ + i * kGroups, start = shuffle(row_start_, (row + lane / kLanes) % kWarp);
    const int at = has_channels() && row < kRows ? int(start + channel_) : -1;
    // A load under a predicate would go to spare registers, and be waited for and copied at once.
    return {at, pass_.template load<kVector>(0, imax(at, 0), true)};
  }

  template <int COUNT>
  DEVICE void load_batch() {
    const u32 lane = fresh_lane_index();
    UNROLL for (int i = 0; i < COUNT; ++i) batch_[i] = load(i, lane);
  }

  template <int COUNT, bool LOADS_NEXT>
  DEVICE void run_batch() {
    const u32 lane = fresh_lane_index(), row = row_ + lane / kLanes;
    row_ += COUNT * kGroups;
    UNROLL for (int i = 0; i < COUNT; ++i) {
      const auto values = read((row + i * kGroups) % kRows, lane % kLanes);
      const int at = batch_[i].start;
      const bool leads = i * kGroups % 8 == 0;
      auto operands = batch_[i].operands;
      if (at < 0) operands.norm_input = {};  // Whatever it holds must not reach the sums.
      const auto result = pass_.apply(values, operands, affine_, sums_, at >= 0, leads);
      const auto place = pass_.place(output_, 0, at);
      if (at >= 0) place.store(0, result);
      if constexpr (LOADS_NEXT) batch_[i] = load(i, lane);
    }
  }

  // As in a Tile, the order of a row's 16-byte chunks is XORed with its number.
  DEVICE u32 address(u32 row, u32 byte) const {
    return staging_ + row * kRowBytes + (byte ^ row % 8 * 16);
  }

  DEVICE void stage(const Fragment<COLUMNS>& block, int half, int first_row, u32 lane) const {
    if constexpr (is_same<Value, float>) {
      UNROLL for (int i = 2 * half; i < block.kSize; i += 4) {
        store_shared(address(first_row + lane / 4, 4 * (block.column_step(i) + lane % 4 * 2)),
                     Vector<float, 2>{block[i], block[i + 1]});
      }
    } else {
      UNROLL for (int column = 0; column < COLUMNS; column += 32) {
        u32 pairs[4] = {};
        UNROLL for (int i = 0; i < imin(4, (COLUMNS - column) / 8); ++i) {
          const int own = column / 2 + 4 * i + 2 * half;
          pairs[i] = pack<Value>(block[own], block[own + 1]);
        }
        store_matrices<false>(address(first_row + lane % 8, 2 * column + lane / 8 * 16), pairs);
      }
    }
  }

  DEVICE PackedVector<Value, kVector> read(u32 row, int vector) const {
    using Values = PackedVector<Value, kVector>;
    return load_shared<Values>(address(row, imin(vector, COLUMNS / kVector - 1) * sizeof(Values)));
  }

  const Pass& pass_;
  const Global<Value>& output_;
  const u32 staging_;
  const int channel_;  // The first of this lane's.
  int image_ = 0, slot_ = -1;
  u32 row_ = kRows;    // The first of the next batch.
  int row_start_ = 0;  // In the array, of the staged row that has this lane's number.
  Row batch_[kBatch] = {};
  typename Pass::template Affine<kVector> affine_ = {};
  typename Pass::template Sums<kVector> sums_ = {};
};
