// Types and integer helpers that need no instruction of their own.
#pragma once

using i8 = signed char;
using i16 = short;
using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using i64 = long long;
using u64 = unsigned long long;

// 16-bit element types. Kernels never compute in them: values travel as packed pairs in a u32.
struct Float16 {
  u16 bits;
};
struct BFloat16 {
  u16 bits;
};

// Keys and values may be stored in these, or in i8.
struct Float8E4M3 {
  u8 bits;
};
struct Float8E5M2 {
  u8 bits;
};

template <class A, class B>
constexpr bool is_same = false;
template <class A>
constexpr bool is_same<A, A> = true;

// Takes the place of a member that a variant does not have.
struct Nothing {};

template <bool FIRST, class A, class B>
struct Alternatives {
  using Type = A;
};
template <class A, class B>
struct Alternatives<false, A, B> {
  using Type = B;
};
template <bool FIRST, class A, class B>
using Either = typename Alternatives<FIRST, A, B>::Type;
template <bool PRESENT, class T>
using If = Either<PRESENT, T, Nothing>;

template <class...>
struct TypeList {};

// Loaded and stored in one instruction.
template <class T, int N>
struct alignas(sizeof(T) * N) Vector {
  T at[N];
};

struct alignas(128) TensorMap {
  u64 opaque[16];
};

constexpr int kWarp = 32;
constexpr int kWarpgroup = 128;
constexpr float kInfinity = __builtin_bit_cast(float, 0x7f800000);
constexpr float kLargestFloat = __builtin_bit_cast(float, 0x7f7fffff);
constexpr float kLog2e = 1.4426950408889634f;
constexpr float kLn2 = 0.6931471805599453f;

constexpr u32 bits_of(float value) { return __builtin_bit_cast(u32, value); }
constexpr float float_from(u32 bits) { return __builtin_bit_cast(float, bits); }

constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
constexpr int round_up(int a, int b) { return ceil_div(a, b) * b; }
// CUDA's own min and max are not constexpr.
constexpr int imin(int a, int b) { return a < b ? a : b; }
constexpr int imax(int a, int b) { return a > b ? a : b; }

// False for a negative index too.
constexpr bool is_below(int index, int size) { return u32(index) < u32(size); }

// Divides numbers below 2^31 with a multiplication. The host works out the constants.
struct FastDivmod {
  int value;
  u32 multiplier;
  u32 shift;

  constexpr int quotient(int number) const {
    return (u32(u64(u32(number)) * multiplier >> 32) + u32(number)) >> shift;
  }

  // Returns the remainder, and leaves the quotient in `number`. Calls in a row thus take a flat
  // index apart, from its innermost axis.
  constexpr int divmod(int& number) const {
    const int whole = number;
    number = quotient(whole);
    return whole - number * value;
  }
};
