// Last kernel of the backward. A block scales and rounds the query gradient of one tile, and puts
// it in the order of the queries.
#pragma once

#include "attention/flash/gradient_layout.cuh"
#include "attention/problem.cuh"

template <class Config>
struct FlashBackwardFinish {
  using Element = typename Config::Element;
  static constexpr int kQueries = Config::queries;
  using Layout = QueryGradientLayout<kQueries, Config::head_size>;
  static constexpr int kThreads = Layout::kPieces * kWarpgroup;

  struct Arguments {
    TensorMap query_gradient;
    Global<float> sums;
    PerHead<float> scale;
    FastDivmod tiles, heads;
  };

  struct Storage {
    Tile<kQueries, Config::head_size> tile;
  };

  static DEVICE void run(const Arguments& arguments) {
    auto& tile = shared_storage<Storage>().tile;
    int batch = block_index();
    const int head = arguments.heads.divmod(batch);
    const int tile_index = arguments.tiles.divmod(batch);
    const int scratch_tile =
        (batch * arguments.heads.value + head) * arguments.tiles.value + tile_index;
    const int piece = warp_index() / 4, warp = warp_index() % 4;

    typename Layout::Piece sums;
    const i64 first = Layout::warp_offset(scratch_tile, piece, warp);
    UNROLL for (int i = 0; i < sums.kSize; i += 4) {
      const auto four =
          arguments.sums.template load<Vector<float, 4>>(first + Layout::thread_offset(i));
      UNROLL for (int j = 0; j < 4; ++j) sums[i + j] = four.at[j];
    }
    sums.scale(arguments.scale.at(batch, head));
    tile.write_transposed(sums.template packed<Element>(), Layout::first_query(piece),
                          Layout::panel(piece) * kPanel + 16 * warp);
    fence_async();
    sync_block();  // TMA must see every warp's part of the tile.

    if (thread_index() == 0) {
      UNROLL for (int i = 0; i < tile.kPanels; ++i) {
        tma_store(arguments.query_gradient, tile.panel(i), i * kPanel, head, tile_index * kQueries,
                  batch);
      }
      commit_stores();
      wait_stores_read<0>();
    }
  }
};
