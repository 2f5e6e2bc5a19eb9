// The filter windows that a convolution slides over its input. Axes run from the innermost.
#pragma once

#include "common/tile.cuh"

struct Axis {
  FastDivmod positions;  // Of the window.
  FastDivmod taps;
  int corner;  // Of the first window. Negative where the input is padded.
  int stride, dilation;
};

struct Range {
  int begin, end;

  DEVICE int size() const { return end - begin; }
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

  // The taps of the outermost axis, which has this `size`, at which the pixels from `first` to
  // `last` read more than padding. There is at least one.
  DEVICE Range outer_taps_inside(int first, int last, int size) const {
    const Axis& axis = axes[RANK - 1];
    const int taps = axis.taps.value;
    const Corner low = corner(first), high = corner(last);
    if (low.image != high.image) return {0, taps};
    const int begin = imin(ceil_div(imax(-high.at[RANK - 1], 0), axis.dilation), taps - 1);
    const int end = imin(ceil_div(imax(size - low.at[RANK - 1], 0), axis.dilation), taps);
    return {begin, imax(end, begin + 1)};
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
