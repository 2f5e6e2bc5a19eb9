// The operations of jax.lax on scalars, for the code that jaxplay/_codegen writes. Where C++ leaves
// a result undefined, these give XLA's.
#pragma once

#include "common/scalar_array.cuh"
#include "ptx/libm.cuh"

namespace scalar {

template <class T>
constexpr bool kIsFloat = is_same<T, float> || is_same<T, double>;
template <class T>
constexpr bool kIsSigned = !is_same<T, bool> && T(-1) < T(1);
template <class T>
constexpr int kBits = 8 * sizeof(T);
template <class T>
constexpr T kMost = T(~0ull >> (64 - kBits<T> + kIsSigned<T>));

// Integers wrap in this type.
template <class T>
using Wrapping = Either<kIsFloat<T>, T, Either<sizeof(T) == 8, u64, u32>>;

// The integer's bits, with zeros above them.
template <class T>
DEVICE Wrapping<T> unsigned_bits(T x) {
  return Wrapping<T>(x) & Wrapping<T>(~0ull >> (64 - kBits<T>));
}

template <class T>
DEVICE auto load(const ScalarArray& array, int index) {
  if constexpr (is_same<T, Float16> || is_same<T, BFloat16>) {
    return unpack<T>(array.load<u16>(index)).at[0];
  } else if constexpr (is_same<T, bool>) {
    return array.load<u8>(index) != 0;
  } else {
    return array.load<T>(index);
  }
}

// Casts

template <class Half>
DEVICE float rounded(float x) {
  return unpack<Half>(pack<Half>(x, 0)).at[0];
}

template <class To, class From>
DEVICE To bitcast(From x) {
  return __builtin_bit_cast(To, x);
}

// A float saturates as an integer, and NaN becomes 0.
template <class To, class From>
DEVICE To convert(From x) {
  if constexpr (!kIsFloat<From> || kIsFloat<To> || is_same<To, bool>) {
    return To(x);
  } else if constexpr (is_same<From, float> && is_same<To, int>) {
    return truncated(x);
  } else {
    constexpr To kLeast = ~kMost<To>;
    return x != x ? 0 : x >= From(kMost<To>) ? kMost<To> : x <= From(kLeast) ? kLeast : To(x);
  }
}

// Arithmetic

template <class T>
DEVICE T add(T a, T b) {
  return Wrapping<T>(a) + Wrapping<T>(b);
}

template <class T>
DEVICE T sub(T a, T b) {
  return Wrapping<T>(a) - Wrapping<T>(b);
}

template <class T>
DEVICE T mul(T a, T b) {
  if constexpr (is_same<T, float>) return rounded_product(a, b);
  return Wrapping<T>(a) * Wrapping<T>(b);
}

template <class T>
DEVICE T neg(T x) {
  return -Wrapping<T>(x);
}

template <class T>
DEVICE T div(T a, T b) {
  if constexpr (kIsFloat<T>) return a / b;
  return b == 0 ? T(-1) : kIsSigned<T> && b == T(-1) ? neg(a) : T(a / b);
}

template <class T>
DEVICE T rem(T a, T b) {
  if constexpr (kIsFloat<T>) {
    return ::fmod(a, b);
  } else {
    return b == 0 ? a : kIsSigned<T> && b == T(-1) ? 0 : T(a % b);
  }
}

template <class T>
DEVICE T abs(T x) {
  if constexpr (kIsFloat<T>) {
    return ::fabs(x);
  } else {
    return x > 0 ? x : kIsSigned<T> ? neg(x) : x;
  }
}

// Zeros and NaN stay as they are.
template <class T>
DEVICE T sign(T x) {
  return x > 0 ? T(1) : kIsSigned<T> && x != 0 && x == x ? T(-1) : x;
}

// Both give NaN if either argument is one.
template <class T>
DEVICE T max(T a, T b) {
  if constexpr (is_same<T, float>) return maximum_or_nan(a, b);
  return a > b || a != a ? a : b;
}

template <class T>
DEVICE T min(T a, T b) {
  if constexpr (is_same<T, float>) return -maximum_or_nan(-a, -b);
  return a < b || a != a ? a : b;
}

// The same integer, but ptxas cannot join what made it with what uses it. Up to CUDA 13.3, it joins
// two minima or two maxima wrongly: min(min(a, -b), c) becomes min(a, b, c).
template <class T>
DEVICE T opaque(T x) {
  return Wrapping<T>(x) + opaque_zero();
}

// An integer on its way into a comparison, which may become such a maximum.
template <class T>
DEVICE T compared(T x) {
  return kMergesComparisons ? opaque(x) : x;
}

// Bits. A shift by the width or more, or by a negative count, moves all of them out.

template <class T>
DEVICE T shift_left(T x, T count) {
  return unsigned_bits(count) < kBits<T> ? unsigned_bits(x) << count : 0;
}

template <class T>
DEVICE T shift_right_logical(T x, T count) {
  return unsigned_bits(count) < kBits<T> ? unsigned_bits(x) >> count : 0;
}

template <class T>
DEVICE T shift_right_arithmetic(T x, T count) {
  const T fill = unsigned_bits(x) >> (kBits<T> - 1) ? T(-1) : T(0);
  return shift_right_logical(T(x ^ fill), count) ^ fill;
}

template <class T>
DEVICE T population_count(T x) {
  return set_bits(unsigned_bits(x));
}

template <class T>
DEVICE T clz(T x) {
  return leading_zeros(unsigned_bits(x)) - (64 - kBits<T>);
}

// Floats

template <class T>
DEVICE bool is_finite(T x) {
  return ::fabs(x) < T(kInfinity);
}

template <class T>
DEVICE T logistic(T x) {
  return 1 / (1 + ::exp(-x));
}

template <class T>
DEVICE T round_even(T x) {
  return ::rint(x);
}

template <class T>
DEVICE T round_away(T x) {
  return ::round(x);
}

DEVICE float rough_div(float a, float b) { return a * fast_reciprocal(b); }
DEVICE float rough_exp(float x) { return fast_exp2(x * kLog2e); }
DEVICE float rough_log(float x) { return fast_log2(x) * kLn2; }
DEVICE float rough_logistic(float x) { return fast_reciprocal(1 + rough_exp(-x)); }
DEVICE float rough_tanh(float x) { return fast_tanh(x); }

using ::acos, ::acosh, ::asin, ::asinh, ::atan, ::atan2, ::atanh, ::cbrt, ::ceil, ::cos, ::cosh;
using ::erf, ::erfc, ::exp, ::exp2, ::expm1, ::floor, ::lgamma, ::log, ::log1p, ::log2, ::pow;
using ::rsqrt, ::sin, ::sinh, ::sqrt, ::tan, ::tanh;

}  // namespace scalar
