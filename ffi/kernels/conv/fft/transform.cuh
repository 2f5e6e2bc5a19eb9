// A Fourier transform of 2N real values that stays in a block's registers and shared memory.
//
// It is the right-angle form. The values are a polynomial modulo X^2N + 1, and x[n] + i x[n + N]
// is its remainder modulo X^N - i. Each stage of butterflies splits every remainder in two:
//
//   a + b X^m  modulo X^2m - r^2    gives    a + r b  modulo X^m - r,    a - r b  modulo X^m + r
//
// What is left are its values at N roots of -1. They multiply one by one, in whatever order they
// lie, so nothing is sorted, and no step unpacks a real spectrum. A window that passes the frame's
// end wraps with its sign changed.
//
// A thread holds VALUES complex numbers. The stages go by in three passes, of radix VALUES, VALUES
// and LAST_RADIX, and the threads exchange their numbers between passes.
#pragma once

#include "common/warp.cuh"
#include "ptx/libm.cuh"

using Complex = Vector<float, 2>;

DEVICE Complex times(Complex a, Complex b) {
  return {a.at[0] * b.at[0] - a.at[1] * b.at[1], a.at[0] * b.at[1] + a.at[1] * b.at[0]};
}

DEVICE Complex conjugate(Complex a) { return {a.at[0], -a.at[1]}; }

// The butterflies that split one remainder into RADIX.
template <int RADIX>
struct Butterflies {
  // A stage with n remainders has its roots from n / 2 on. Each odd remainder's root is i times its
  // neighbour's, and is left out.
  Complex roots[RADIX / 2];

  // Angles are in half turns. They are fractions of a power of two, which floats hold exactly.
  // This is the angle of the modulus of one of the COUNT remainders that come from one of `angle`.
  template <int COUNT>
  static DEVICE float angle_of(float angle, int remainder) {
    UNROLL for (int bit = COUNT / 2; bit > 0; bit /= 2) angle = angle / 2 + !!(remainder & bit);
    return angle;
  }

  template <int COUNT = 1>
  DEVICE void prepare(float angle) {
    UNROLL for (int j = 0; j < COUNT; j += 2) {
      roots[(COUNT + j) / 2] = unit_circle(angle_of<COUNT>(angle, j) / 2);
    }
    if constexpr (2 * COUNT < RADIX) prepare<2 * COUNT>(angle);
  }

  template <int COUNT = 1>
  DEVICE void forward(Complex* values) const {
    for_pairs<COUNT>(values, [](Complex& a, Complex& b, Complex root) {
      const auto [c, s] = root.at;
      const Complex sum = {multiply_add(c, b.at[0], multiply_add(-s, b.at[1], a.at[0])),
                           multiply_add(c, b.at[1], multiply_add(s, b.at[0], a.at[1]))};
      // a - r b = 2 a - (a + r b), which takes one instruction for each part.
      b = {multiply_add(2, a.at[0], -sum.at[0]), multiply_add(2, a.at[1], -sum.at[1])};
      a = sum;
    });
    if constexpr (2 * COUNT < RADIX) forward<2 * COUNT>(values);
  }

  // It leaves the values RADIX times too large.
  template <int COUNT = RADIX / 2>
  DEVICE void inverse(Complex* values) const {
    for_pairs<COUNT>(values, [](Complex& a, Complex& b, Complex root) {
      const Complex difference = {a.at[0] - b.at[0], a.at[1] - b.at[1]};
      a = {a.at[0] + b.at[0], a.at[1] + b.at[1]};
      b = times(difference, conjugate(root));
    });
    if constexpr (COUNT > 1) inverse<COUNT / 2>(values);
  }

 private:
  template <int COUNT, class Visit>
  DEVICE void for_pairs(Complex* values, Visit visit) const {
    constexpr int kHalf = RADIX / COUNT / 2;
    UNROLL for (int pair = 0; pair < RADIX / 2; ++pair) {
      const int remainder = pair / kHalf, first = pair + remainder * kHalf;
      const Complex root = roots[(COUNT + remainder) / 2];
      visit(values[first], values[first + kHalf],
            remainder % 2 ? Complex{-root.at[1], root.at[0]} : root);
    }
  }
};

template <int VALUES, int LAST_RADIX>
class BlockTransform {
 public:
  static constexpr int kThreads = VALUES * LAST_RADIX, kSize = kThreads * VALUES;
  // In a signal, value j of thread t is number t + j kThreads. In a spectrum it is t VALUES + j.
  using Values = Complex[VALUES];
  using FirstPass = Butterflies<VALUES>;  // The same for all threads, so it is an argument.

  struct Exchange {
    Complex numbers[kSize + kThreads];  // A gap after every VALUES avoids bank conflicts.
  };

  DEVICE BlockTransform(const FirstPass& first, Exchange& exchange) : first_(first) {
    const u32 thread = thread_index(), start = shared_address(&exchange);
    const u32 remainder = thread / LAST_RADIX;
    starts_[0] = start + bytes(thread);
    starts_[1] = start + bytes(remainder * kThreads + thread % LAST_RADIX);
    starts_[2] = start + bytes(thread * VALUES);

    const float angle = FirstPass::template angle_of<VALUES>(0.5f, remainder);
    second_.prepare(angle);
    UNROLL for (int i = 0; i < kLastGroups; ++i) {
      const int own = thread % LAST_RADIX * kLastGroups + i;
      last_[i].prepare(FirstPass::template angle_of<VALUES>(angle, own));
    }
  }

  // A thread overwrites only the places that it read last, so a transform may follow one in the
  // other direction at once. Two in one direction need a sync_block between them.
  DEVICE void forward(Values& values) const {
    first_.forward(values);
    exchange<0, 1>(values);
    second_.forward(values);
    exchange<1, 2>(values);
    UNROLL for (int i = 0; i < kLastGroups; ++i) last_[i].forward(values + i * LAST_RADIX);
  }

  // It leaves the values kSize times too large.
  DEVICE void inverse(Values& values) const {
    UNROLL for (int i = 0; i < kLastGroups; ++i) last_[i].inverse(values + i * LAST_RADIX);
    exchange<2, 1>(values);
    second_.inverse(values);
    exchange<1, 0>(values);
    first_.inverse(values);
  }

 private:
  static constexpr int kLastGroups = VALUES / LAST_RADIX;

  static constexpr u32 bytes(u32 number) { return sizeof(Complex) * (number + number / VALUES); }

  template <int PASS>
  DEVICE u32 address(int j) const {
    return starts_[PASS] + bytes(j * (PASS == 0 ? kThreads : PASS == 1 ? LAST_RADIX : 1));
  }

  template <int FROM, int TO>
  DEVICE void exchange(Values& values) const {
    UNROLL for (int j = 0; j < VALUES; ++j) store_shared(address<FROM>(j), values[j]);
    // Threads read what others wrote. After the first pass, a remainder stays within a warp.
    if constexpr (FROM == 0 || TO == 0) {
      sync_block();
    } else {
      sync_warp();
    }
    UNROLL for (int j = 0; j < VALUES; ++j) values[j] = load_shared<Complex>(address<TO>(j));
  }

  const FirstPass& first_;
  Butterflies<VALUES> second_;
  Butterflies<LAST_RADIX> last_[kLastGroups];
  u32 starts_[3];  // Of the thread's numbers in shared memory, in each pass.
};
