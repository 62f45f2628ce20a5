// The arithmetic of each reduction, which every backend shares.
//
// Elements are read as a `Value`: float, double or int64_t. `lift` converts one to a `State`,
// `combine` is the commutative operation on states, and `finalize` returns the `Result`. Some
// reducers also have `get_extra`, for the backward pass. All are branch-free, so loops over them
// vectorize.
#pragma once

#include <bit>
#include <cmath>
#include <limits>

#include "csrc/kernels/segments.h"

namespace torchlot {

struct UnusedField {};

// The common form of every reducer's state, so that a kernel can store it as a structure of arrays.
// [[no_unique_address]] would be shorter, but nvcc 13.0 then uses a different layout on the device.
template <typename A, typename B = UnusedField, typename C = UnusedField>
struct Fields {
  A a;
  B b;
  C c;
};

template <typename A, typename B>
struct Fields<A, B, UnusedField> {
  A a;
  B b;
  static constexpr UnusedField c{};
};

template <typename A>
struct Fields<A, UnusedField, UnusedField> {
  A a;
  static constexpr UnusedField b{};
  static constexpr UnusedField c{};
};

template <typename Value>
struct Sum;

// A double accumulator of floats neither overflows nor stagnates, and its error is far below one
// float ulp.
template <>
struct Sum<float> {
  using Value = float;
  using State = Fields<double>;
  using Result = float;
  bool is_mean;

  static TORCHLOT_HOST_DEVICE State identity() { return {}; }
  static TORCHLOT_HOST_DEVICE State lift(Value x, int64_t) { return {.a = x}; }
  static TORCHLOT_HOST_DEVICE State combine(State x, State y) { return {.a = x.a + y.a}; }
  [[nodiscard]] TORCHLOT_HOST_DEVICE Result finalize(State x, double row_count) const {
    return static_cast<Result>(is_mean ? x.a / row_count : x.a);
  }
};

// a is the sum. b is the sum scaled by 2^-64, which is used if a partial sum in a overflows.
template <>
struct Sum<double> {
  using Value = double;
  using State = Fields<double, double>;
  using Result = double;
  bool is_mean;

  static TORCHLOT_HOST_DEVICE State identity() { return {}; }
  static TORCHLOT_HOST_DEVICE State lift(Value x, int64_t) { return {.a = x, .b = x * 0x1p-64}; }
  static TORCHLOT_HOST_DEVICE State combine(State x, State y) {
    return {.a = x.a + y.a, .b = x.b + y.b};
  }
  [[nodiscard]] TORCHLOT_HOST_DEVICE Result finalize(State x, double row_count) const {
    const double divisor = is_mean ? row_count : 1;
    const bool overflowed = !(std::abs(x.a) <= std::numeric_limits<double>::max());
    return (overflowed ? x.b : x.a) / divisor * (overflowed ? 0x1p64 : 1);
  }
};

// a is the exact sum modulo 2^64. b is an approximate sum, which detects overflow.
template <>
struct Sum<int64_t> {
  using Value = int64_t;
  using State = Fields<uint64_t, double>;
  using Result = int64_t;

  static TORCHLOT_HOST_DEVICE State identity() { return {}; }
  static TORCHLOT_HOST_DEVICE State lift(Value x, int64_t) {
    return {.a = static_cast<uint64_t>(x), .b = static_cast<double>(x)};
  }
  static TORCHLOT_HOST_DEVICE State combine(State x, State y) {
    return {.a = x.a + y.a, .b = x.b + y.b};
  }
  static TORCHLOT_HOST_DEVICE Result finalize(State x, double) { return static_cast<Result>(x.a); }
  static TORCHLOT_HOST_DEVICE bool is_in_range(State x) {
    return std::abs(x.b - static_cast<double>(finalize(x, 0))) < 0x1p63;
  }
};

// Integer products wrap, as torch.prod's do.
template <typename V>
struct Prod {
  using Value = V;
  using Wide = std::conditional_t<std::is_integral_v<V>, uint64_t, double>;
  using State = Fields<Wide>;
  using Result = V;

  static TORCHLOT_HOST_DEVICE State identity() { return {.a = 1}; }
  static TORCHLOT_HOST_DEVICE State lift(Value x, int64_t) { return {.a = static_cast<Wide>(x)}; }
  static TORCHLOT_HOST_DEVICE State combine(State x, State y) { return {.a = x.a * y.a}; }
  static TORCHLOT_HOST_DEVICE Result finalize(State x, double) { return static_cast<Result>(x.a); }
};

// a is the product, and b its derivative along the rows that are zero: with exactly one zero, the
// product of the other rows.
template <typename V>
struct ZeroCofactor {
  using Value = V;
  using State = Fields<double, double>;
  using Result = V;

  static TORCHLOT_HOST_DEVICE State identity() { return {.a = 1, .b = 0}; }
  static TORCHLOT_HOST_DEVICE State lift(Value x, int64_t) {
    return {.a = x, .b = x == 0 ? 1.0 : 0.0};
  }
  static TORCHLOT_HOST_DEVICE State combine(State x, State y) {
    return {.a = x.a * y.a, .b = (x.a * y.b) + (x.b * y.a)};
  }
  static TORCHLOT_HOST_DEVICE Result finalize(State x, double) { return static_cast<Result>(x.a); }
  static TORCHLOT_HOST_DEVICE Result get_extra(State x) { return static_cast<Result>(x.b); }
};

// Maps values to integers such that the requested extremum has the greatest rank. NaN ranks
// highest.
template <typename V>
struct Ranking {
  using Value = V;
  using Rank = SameWidthInt<V>;
  static constexpr Rank kMaxRank = std::numeric_limits<Rank>::max();
  static constexpr Rank kMinRank = std::numeric_limits<Rank>::min();
  Rank flip_mask;  // all ones for the minimum, and none for the maximum

  [[nodiscard]] TORCHLOT_HOST_DEVICE Rank encode_rank(V x) const {
    if constexpr (std::is_integral_v<V>) {
      return x ^ flip_mask;
    } else {
      const Rank rank =
          order_sign_magnitude(std::bit_cast<Rank>(x + V{0})) ^ flip_mask;  // -0 + 0 is +0
      return std::isnan(x) ? kMaxRank : rank;
    }
  }

  [[nodiscard]] TORCHLOT_HOST_DEVICE V decode_rank(Rank rank) const {
    if constexpr (std::is_integral_v<V>) {
      return rank ^ flip_mask;
    } else {
      return std::bit_cast<V>(order_sign_magnitude(rank ^ flip_mask));
    }
  }

  // Converts between sign-magnitude and two's complement order. It is its own inverse.
  static TORCHLOT_HOST_DEVICE Rank order_sign_magnitude(Rank bits) {
    return bits < 0 ? bits ^ kMaxRank : bits;
  }
};

template <typename V>
struct Extreme : Ranking<V> {
  using State = Fields<SameWidthInt<V>>;
  using Result = V;

  static TORCHLOT_HOST_DEVICE State identity() { return {.a = Ranking<V>::kMinRank}; }
  [[nodiscard]] TORCHLOT_HOST_DEVICE State lift(V x, int64_t) const {
    return {.a = this->encode_rank(x)};
  }
  static TORCHLOT_HOST_DEVICE State combine(State x, State y) {
    return {.a = x.a > y.a ? x.a : y.a};
  }
  [[nodiscard]] TORCHLOT_HOST_DEVICE Result finalize(State x, double) const {
    return this->decode_rank(x.a);
  }
};

// a is the greatest rank, and b the first row that has it.
template <typename V, typename Row = int64_t>
struct ArgExtreme : Ranking<V> {
  using State = Fields<SameWidthInt<V>, Row>;
  using Result = int64_t;

  static TORCHLOT_HOST_DEVICE State identity() {
    return {.a = Ranking<V>::kMinRank, .b = std::numeric_limits<Row>::max()};
  }
  [[nodiscard]] TORCHLOT_HOST_DEVICE State lift(V x, Row row) const {
    return {.a = this->encode_rank(x), .b = row};
  }
  static TORCHLOT_HOST_DEVICE State combine(State x, State y) {
    const Row min_row = x.b < y.b ? x.b : y.b;
    const Row best_row = x.a > y.a ? x.b : y.b;
    return {.a = x.a > y.a ? x.a : y.a, .b = x.a == y.a ? min_row : best_row};
  }
  static TORCHLOT_HOST_DEVICE Result finalize(State x, double) { return x.b; }
};

// a is the greatest rank, and b the number of rows that have it.
template <typename V, typename Count = double>
struct Ties : Ranking<V> {
  using State = Fields<SameWidthInt<V>, Count>;
  using Result = V;

  static TORCHLOT_HOST_DEVICE State identity() { return {.a = Ranking<V>::kMinRank, .b = 0}; }
  [[nodiscard]] TORCHLOT_HOST_DEVICE State lift(V x, int64_t) const {
    return {.a = this->encode_rank(x), .b = 1};
  }
  static TORCHLOT_HOST_DEVICE State combine(State x, State y) {
    return {.a = x.a > y.a ? x.a : y.a, .b = (x.a >= y.a ? x.b : 0) + (y.a >= x.a ? y.b : 0)};
  }
  [[nodiscard]] TORCHLOT_HOST_DEVICE Result finalize(State x, double) const {
    return this->decode_rank(x.a);
  }
  static TORCHLOT_HOST_DEVICE Result get_extra(State x) { return static_cast<Result>(x.b); }
};

template <typename Value>
struct Norm;

template <>
struct Norm<float> {
  using Value = float;
  using State = Fields<double>;
  using Result = float;

  static TORCHLOT_HOST_DEVICE State identity() { return {}; }
  static TORCHLOT_HOST_DEVICE State lift(Value x, int64_t) { return {.a = double{x} * x}; }
  static TORCHLOT_HOST_DEVICE State combine(State x, State y) { return {.a = x.a + y.a}; }
  static TORCHLOT_HOST_DEVICE Result finalize(State x, double) {
    return static_cast<Result>(std::sqrt(x.a));
  }
};

// Sums the squares of small, medium and large values separately, each scaled into range (Blue,
// 1978).
template <>
struct Norm<double> {
  using Value = double;
  using State = Fields<double, double, double>;
  using Result = double;

  static TORCHLOT_HOST_DEVICE State identity() { return {}; }
  static TORCHLOT_HOST_DEVICE State lift(Value x, int64_t) {
    const double magnitude = std::abs(x);
    const double small = (magnitude < 0x1p-450 ? magnitude : 0) * 0x1p600;
    const double large = (magnitude > 0x1p450 ? magnitude : 0) * 0x1p-600;
    const double not_small = magnitude < 0x1p-450 ? 0 : magnitude;
    const double medium = magnitude > 0x1p450 ? 0 : not_small;
    return {.a = small * small, .b = medium * medium, .c = large * large};
  }
  static TORCHLOT_HOST_DEVICE State combine(State x, State y) {
    return {.a = x.a + y.a, .b = x.b + y.b, .c = x.c + y.c};
  }
  static TORCHLOT_HOST_DEVICE Result finalize(State x, double) {
    const double small_and_medium = x.b == 0 ? x.a : x.b + (x.a * 0x1p-600 * 0x1p-600);
    const double small_scale = x.b == 0 ? 0x1p-600 : 1;
    const double squares = x.c == 0 ? small_and_medium : x.c + (x.b * 0x1p-600 * 0x1p-600);
    return std::sqrt(squares) * (x.c == 0 ? small_scale : 0x1p600);
  }
};

// a is the maximum, and b the sum of e^(x - a).
template <typename V>
struct LogSumExp {
  using Value = V;
  using State = Fields<V, V>;
  using Result = V;

  static TORCHLOT_HOST_DEVICE State identity() {
    return {.a = -std::numeric_limits<V>::infinity(), .b = 0};
  }
  static TORCHLOT_HOST_DEVICE State lift(Value x, int64_t) { return {.a = x, .b = 1}; }
  static TORCHLOT_HOST_DEVICE State combine(State x, State y) {
    // The difference of equal infinities would be NaN.
    const V rescale = compute_exp(x.a == y.a ? 0 : -std::abs(x.a - y.a));
    const bool is_x_greater = x.a > y.a;
    return {.a = is_x_greater ? x.a : y.a,
            .b = (is_x_greater ? x.b : y.b) + ((is_x_greater ? y.b : x.b) * rescale)};
  }
  static TORCHLOT_HOST_DEVICE Result finalize(State x, double) {
    return x.a + (std::isnan(x.b) ? x.b : compute_log(x.b));
  }
};

// False if the result has overflowed its type.
template <typename Reducer>
TORCHLOT_HOST_DEVICE bool is_result_in_range(const typename Reducer::State& state) {
  if constexpr (std::is_same_v<Reducer, Sum<int64_t>>) {
    return Reducer::is_in_range(state);
  }
  return true;
}

template <typename Result>
TORCHLOT_HOST_DEVICE Result get_empty_result(const SegmentReduceArgs& args) {
  return std::is_integral_v<Result> ? static_cast<Result>(args.empty_integer)
                                    : static_cast<Result>(args.empty_real);
}

// The `Value` type that the elements of `args.data` are read as.
inline c10::ScalarType get_value_type(const SegmentReduceArgs& args) {
  using enum c10::ScalarType;
  if (c10::isFloatingType(args.data.type)) {
    return args.data.type == Double || args.output.type == Double ? Double : Float;
  }
  return c10::isFloatingType(args.output.type) ? Double : Long;
}

// Calls `body(reducer)`. An integer `Value` supports only the reductions with an integer result.
template <typename Value, typename Body>
void visit_typed_reducer(const SegmentReduceArgs& args, const Body& body) {
  using enum Reduction;
  const Reduction reduction = args.reduction;
  const Ranking<Value> ranking{.flip_mask = reduction == kMin || reduction == kArgMin ? -1 : 0};
  if constexpr (std::is_floating_point_v<Value>) {
    if (args.extra.data != nullptr) {
      reduction == kProd ? body(ZeroCofactor<Value>{}) : body(Ties<Value>{ranking});
      return;
    }
  }
  if (reduction == kProd) {
    body(Prod<Value>{});
  } else if (reduction == kMin || reduction == kMax) {
    body(Extreme<Value>{ranking});
  } else if (reduction == kArgMin || reduction == kArgMax) {
    body(ArgExtreme<Value>{ranking});
  } else if constexpr (std::is_integral_v<Value>) {
    body(Sum<Value>{});
  } else if (reduction == kNorm) {
    body(Norm<Value>{});
  } else if (reduction == kLogSumExp) {
    body(LogSumExp<Value>{});
  } else {
    body(Sum<Value>{.is_mean = reduction == kMean});
  }
}

template <typename Body>
void visit_reducer(const SegmentReduceArgs& args, const Body& body) {
  const c10::ScalarType type = get_value_type(args);
  if (type == c10::ScalarType::Float) {
    visit_typed_reducer<float>(args, body);
  } else if (type == c10::ScalarType::Double) {
    visit_typed_reducer<double>(args, body);
  } else {
    visit_typed_reducer<int64_t>(args, body);
  }
}

}  // namespace torchlot
