// The epilogue's staging buffer: a warp's own shared memory for results on their way out by TMA.
#pragma once

#include "common/tile.cuh"

// Makes the warp's writes visible to TMA, and has one lane issue a group of stores.
template <class Issue>
DEVICE void store_from_warp(Issue issue) {
  fence_async();
  sync_warp();
  if (elect()) {
    issue();
    commit_stores();
  }
}

// Returns once all but the warp's newest PENDING groups of stores have left shared memory.
template <int PENDING>
DEVICE void wait_warp_stores() {
  if (elect()) wait_stores_read<PENDING>();
  sync_warp();
}

template <int PANELS>
struct EpilogueStaging {
  using Panel = Tile<16, kPanel>;
  Panel panels[PANELS];

  // Rounds and stores the warp's 16 rows, a panel at a time. `store(address, column)` issues one
  // panel's copy. `next` is the panel to use, and goes round.
  template <class Element, int COLUMNS, class Store>
  DEVICE void send(const Fragment<COLUMNS>& fragment, int& next, Store store) {
    const int lane = fresh_lane_index();
    UNROLL for (int column = 0; column < COLUMNS; column += kPanel) {
      Panel& panel = panels[next];
      next = next + 1 == PANELS ? 0 : next + 1;
      wait_warp_stores<PANELS - 1>();
      UNROLL for (int i = 0; i < imin(kPanel, COLUMNS - column); i += 16) {
        panel.write(fragment.template packed<Element, 16>(column + i), 0, i, lane);
      }
      store_from_warp([&] { store(panel.panel(0), column); });
    }
  }
};
