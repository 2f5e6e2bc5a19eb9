// Types and integer helpers that need no instruction of their own.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using i64 = long long;
using u64 = unsigned long long;

// Element types. Kernels never compute in them: values travel as packed pairs in a u32.
struct Float16 {
  u16 bits;
};
struct BFloat16 {
  u16 bits;
};

template <class A, class B>
constexpr bool is_same = false;
template <class A>
constexpr bool is_same<A, A> = true;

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

constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
constexpr int round_up(int a, int b) { return ceil_div(a, b) * b; }
constexpr int smaller(int a, int b) { return a < b ? a : b; }
constexpr int larger(int a, int b) { return a > b ? a : b; }

// Divides numbers below 2^31 with a multiplication. The host works out the constants.
struct Divisor {
  int value;
  u32 multiplier;
  u32 shift;

  // Leaves the quotient in `number`.
  constexpr int take_remainder(int& number) const {
    const int whole = number;
    number = (u32(u64(u32(whole)) * multiplier >> 32) + u32(whole)) >> shift;
    return whole - number * value;
  }
};
