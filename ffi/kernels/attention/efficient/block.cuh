// What the three `efficient` kernels share. A block keeps a tile of rows, 16 to a warp, and loops
// over tiles of columns. Each result has one writer, so it repeats bit for bit.
//
// Heads up to 128 stay in shared memory, and the next columns load during a step. Wider ones are
// streamed: their products are summed 128 features at a time, and a block gives one such slice of
// the results.
#pragma once

#include "attention/bias.cuh"
#include "attention/kv_loader.cuh"
#include "attention/tile_iterator.cuh"
#include "common/padded_tile.cuh"

template <class Config>
struct BlockArguments {
  using Source = Positions<typename Config::Element>;
  Source query, output_gradient;  // The second is unused in the forward.
  KvLoader<Source> kv;
  Problem<Config> problem;
  FastDivmod slices, tiles, heads;
};

// Queries meet keys, and output gradients meet values. One side of each pair is the rows.
template <class Config, bool OF_VALUES, bool HAS_ROWS = true>
struct PairStorage {
  using Element = typename Config::Element;
  static constexpr bool kOfValues = OF_VALUES, kHasRows = HAS_ROWS;
  static constexpr int kWidth = OF_VALUES ? Config::value_size : Config::head_size;
  PaddedTile<Element, Config::columns, kWidth> columns[Config::streamed ? 1 : 2];
  If<HAS_ROWS, PaddedTile<Element, 16 * Config::warps, kWidth>> rows;
};

// If TRANSPOSED, the rows are keys and the columns queries.
template <class Config, bool TRANSPOSED, bool BACKWARD>
struct EfficientBlock {
  using Element = typename Config::Element;
  using Products = WarpGemm<Element, Config::exact, TRANSPOSED>;
  using Scores = Fragment<Config::columns>;
  static constexpr int kThreads = kWarp * Config::warps, kRows = 16 * Config::warps;
  static constexpr bool kStreamed = Config::streamed;

  struct Storage {
    PairStorage<Config, false> head_pair;
    PairStorage<Config, true, BACKWARD> value_pair;
    BiasBufferIf<Config, Config::columns, TRANSPOSED> bias[Config::warps];
  };

  const BlockArguments<Config>& arguments;
  const Problem<Config>& problem = arguments.problem;
  Storage& shared = shared_storage<Storage>();
  const int warp = warp_index();
  int batch, head, row, slice;  // `head` is that of the rows.
  Band band;
  float scale;
  int stage = 0, column_head, column, flags;  // Of the current step.

  DEVICE explicit EfficientBlock(const BlockArguments<Config>& arguments) : arguments(arguments) {
    batch = block_index();
    slice = arguments.slices.divmod(batch);
    const int rank = arguments.tiles.divmod(batch);
    head = arguments.heads.divmod(batch);
    row = (TRANSPOSED ? rank : arguments.tiles.value - 1 - rank) * kRows;  // Longest first.
    band = problem.band.at(batch, 0);
    if (TRANSPOSED) band = band.transposed();
    scale = problem.scale.at(batch, 0);
  }

  DEVICE Patch<Config> patch() const {
    return {problem, batch, TRANSPOSED ? column_head : head, row, 16 * warp, column};
  }

  // Calls `body` for each step. One group of copies is started after the bias's.
  template <class Body>
  DEVICE void mainloop(Body body) {
    TileIterator<Config, Config::columns> steps(problem, band, batch, head, row, kRows,
                                                TRANSPOSED ? problem.group : 1);
    band = steps.band;
    const int first_head = TRANSPOSED ? head * problem.group : head / problem.group;
    auto load_next_columns = [&](int into) {
      for_both_pairs([&](auto& pair) {
        load_columns(pair, into, first_head + steps.member, steps.column(), 0);
      });
    };

    // Prologue: the rows, and the first columns.
    for_both_pairs([&]<class Pair>(Pair& pair) {
      if constexpr (Pair::kHasRows) load_rows(pair, 0);
    });
    load_next_columns(0);
    commit_copies();
    wait_copies<0>();
    for_both_pairs([&]<class Pair>(Pair& pair) {
      if constexpr (Pair::kHasRows) round(pair.rows);
    });

    NO_UNROLL do {
      column_head = first_head + steps.member;
      const Step step = steps.next();
      column = step.column, flags = step.flags;
      wait_copies<0>();
      for_both_pairs([&](auto& pair) { round(pair.columns[stage]); });
      // Every thread's share of this stage has arrived, and no warp still reads the other stage.
      sync_block();
      if constexpr (Config::has_bias) shared.bias[warp].fetch(patch());
      if (!(flags & Step::kLast)) load_next_columns(stage ^ 1);
      commit_copies();
      body();
      if (!kStreamed) stage ^= 1;
    }
    while (!(flags & Step::kLast));
    wait_copies<0>();
  }

  // scores = the warp's rows times the step's columns.
  template <class Pair>
  DEVICE void multiply(Scores& scores, Pair& pair) {
    const int size = (Pair::kOfValues ? arguments.output_gradient : arguments.query).size;
    scores.clear();
    NO_UNROLL for (int feature = 0; feature < (kStreamed ? size : 1); feature += pair.kWidth) {
      if constexpr (kStreamed) stream<true>(pair, feature);
      Products::rows_by_rows(scores, pair.rows, 16 * warp, pair.columns[stage]);
    }
  }

  // sums += weights times this block's slice of the step's columns.
  template <class Pair>
  DEVICE void accumulate(Fragment<Pair::kWidth>& sums, const Scores& weights, Pair& pair) {
    if constexpr (kStreamed) stream<false>(pair, slice * pair.kWidth);
    Products::fragment_by_tile(sums, weights, pair.columns[stage]);
  }

  template <int WIDTH>
  DEVICE void store(const Fragment<WIDTH>& sums, const Positions<Element>& to) const {
    UNROLL for (int half = 0; half < 2; ++half) {
      const int position = patch().own_row(half).position, feature = slice * WIDTH;
      if (position < (TRANSPOSED ? problem.keys : problem.queries)) {
        sums.store_row(half, to.array, to.start(batch, head, position) + feature,
                       to.size - feature);
      }
    }
  }

 private:
  // Streamed pairs load nothing ahead.
  template <class Visit>
  DEVICE void for_both_pairs(Visit visit) {
    if constexpr (!kStreamed) {
      visit(shared.head_pair);
      visit(shared.value_pair);
    }
  }

  template <bool WITH_ROWS, class Pair>
  DEVICE void stream(Pair& pair, int feature) {
    sync_block();  // No warp still reads the slice that this overwrites.
    if constexpr (WITH_ROWS) load_rows(pair, feature);
    load_columns(pair, 0, column_head, column, feature);
    commit_copies();
    wait_copies<0>();
    if constexpr (WITH_ROWS) round(pair.rows);
    round(pair.columns[0]);
    sync_block();  // Every thread's share has arrived.
  }

  template <class Pair>
  DEVICE void load_rows(Pair& pair, int feature) {
    load<TRANSPOSED, Pair::kOfValues>(pair.rows, {batch, head, row, band.rows}, feature);
  }

  template <class Pair>
  DEVICE void load_columns(Pair& pair, int into, int of_head, int first, int feature) {
    load<!TRANSPOSED, Pair::kOfValues>(pair.columns[into], {batch, of_head, first, band.columns},
                                       feature);
  }

  template <bool KEY_SIDE, bool OF_VALUES, class Tile>
  DEVICE void load(Tile& tile, PositionRange range, int feature) {
    const CopyByThreads<kThreads> copy = {feature};
    if constexpr (!KEY_SIDE) {
      copy(tile, OF_VALUES ? arguments.output_gradient : arguments.query, range);
    } else if constexpr (OF_VALUES) {
      arguments.kv.load_values(tile, range, copy);
    } else {
      arguments.kv.load_keys(tile, range, copy);
    }
  }

  // Tensor cores would truncate float32 to TF32. Each thread rounds what it has copied instead.
  template <class Tile>
  static DEVICE void round(Tile& tile) {
    if constexpr (is_same<Element, float> && !Config::exact)
      tile.template round_to_tf32<kThreads>();
  }
};
