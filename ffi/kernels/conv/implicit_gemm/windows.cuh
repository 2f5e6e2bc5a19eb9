// The filter windows that a convolution slides over its input. Axes run from the innermost.
#pragma once

#include "common/tile.cuh"

struct Axis {
  FastDivmod positions;  // Of the window.
  FastDivmod taps;
  int corner;  // Of the first window. Negative where the input is padded.
  int stride, dilation;
};

template <int RANK>
struct Windows {
  Axis axes[RANK];

  struct Corner {
    int at[RANK];
    int image;
  };

  struct Tap {
    int offset[RANK];
  };

  // Pixels count the windows of all images.
  DEVICE Corner corner(int pixel) const {
    Corner result;
    UNROLL for (int i = 0; i < RANK; ++i) {
      result.at[i] = axes[i].corner + axes[i].positions.divmod(pixel) * axes[i].stride;
    }
    result.image = pixel;
    return result;
  }

  DEVICE Tap tap(int index) const {
    Tap result;
    UNROLL for (int i = 0; i < RANK; ++i) {
      result.offset[i] = axes[i].taps.divmod(index) * axes[i].dilation;
    }
    return result;
  }
};

// Maps a count over nested axes to a place in a larger array.
template <int RANK>
struct Placement {
  int first;
  int steps[RANK];
  int outer_step;

  DEVICE int of(int index, const Windows<RANK>& windows, FastDivmod Axis::* extent) const {
    int place = first;
    UNROLL for (int i = 0; i < RANK; ++i) {
      place += (windows.axes[i].*extent).divmod(index) * steps[i];
    }
    return place + index * outer_step;
  }
};
