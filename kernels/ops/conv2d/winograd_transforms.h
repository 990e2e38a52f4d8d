// The transforms of Winograd's F(4 x 4, 3 x 3), on eight channels at once.
//
// They interpolate at 0, infinity, ±a and ±b. With a and b on either side of 1, the rounding error is several times
// smaller than with the usual 1 and 2.
#pragma once

namespace ort_ops::cpu::winograd {

constexpr int kLanes = 8, kTile = 4, kTaps = 3, kSide = kTile + kTaps - 1, kPoints = kSide * kSide;
typedef float Vector __attribute__((vector_size(kLanes * sizeof(float)), aligned(alignof(float)), may_alias));

constexpr float a = 0.625f, b = 1.5f, a2 = a * a, b2 = b * b;
constexpr float kAtZero = 1 / (a2 * b2), kAtA = 1 / (2 * a2 * (a2 - b2)), kAtB = 1 / (2 * b2 * (b2 - a2));

struct ImageToPoints {
  static constexpr int kIn = kSide, kOut = kSide;

  static void apply(const Vector* d, Vector* p) {
    const Vector even_a = d[4] - b2 * d[2], odd_a = a * (d[3] - b2 * d[1]);
    const Vector even_b = d[4] - a2 * d[2], odd_b = b * (d[3] - a2 * d[1]);
    p[0] = a2 * b2 * d[0] - (a2 + b2) * d[2] + d[4];
    p[1] = even_a + odd_a, p[2] = even_a - odd_a, p[3] = even_b + odd_b, p[4] = even_b - odd_b;
    p[5] = a2 * b2 * d[1] - (a2 + b2) * d[3] + d[5];
  }
};

struct WeightsToPoints {
  static constexpr int kIn = kTaps, kOut = kSide;

  static void apply(const Vector* w, Vector* p) {
    const Vector even_a = kAtA * w[0] + kAtA * a2 * w[2], odd_a = kAtA * a * w[1];
    const Vector even_b = kAtB * w[0] + kAtB * b2 * w[2], odd_b = kAtB * b * w[1];
    p[0] = kAtZero * w[0];
    p[1] = even_a + odd_a, p[2] = even_a - odd_a, p[3] = even_b + odd_b, p[4] = even_b - odd_b;
    p[5] = w[2];
  }
};

struct PointsToOutput {
  static constexpr int kIn = kSide, kOut = kTile;

  static void apply(const Vector* p, Vector* y) {
    const Vector even_a = p[1] + p[2], odd_a = p[1] - p[2], even_b = p[3] + p[4], odd_b = p[3] - p[4];
    y[0] = p[0] + even_a + even_b;
    y[1] = a * odd_a + b * odd_b;
    y[2] = a2 * even_a + b2 * even_b;
    y[3] = a2 * a * odd_a + b2 * b * odd_b + p[5];
  }
};

// The transposes of the last two, for the weights' gradient.

struct OutputToPoints {
  static constexpr int kIn = kTile, kOut = kSide;

  static void apply(const Vector* y, Vector* p) {
    const Vector even_a = y[0] + a2 * y[2], odd_a = a * y[1] + a2 * a * y[3];
    const Vector even_b = y[0] + b2 * y[2], odd_b = b * y[1] + b2 * b * y[3];
    p[0] = y[0];
    p[1] = even_a + odd_a, p[2] = even_a - odd_a, p[3] = even_b + odd_b, p[4] = even_b - odd_b;
    p[5] = y[3];
  }
};

struct PointsToWeights {
  static constexpr int kIn = kSide, kOut = kTaps;

  static void apply(const Vector* p, Vector* w) {
    const Vector even_a = kAtA * (p[1] + p[2]), even_b = kAtB * (p[3] + p[4]);
    w[0] = kAtZero * p[0] + even_a + even_b;
    w[1] = kAtA * a * (p[1] - p[2]) + kAtB * b * (p[3] - p[4]);
    w[2] = a2 * even_a + b2 * even_b + p[5];
  }
};

// Transforms a square along both axes. `from(i)` and `to(i)` say where its entries are, row by row.
template <class Transform, class From, class To>
void transform_square(const From& from, const To& to) {
  constexpr int kIn = Transform::kIn, kOut = Transform::kOut;
  Vector half[kIn][kOut];
#pragma GCC unroll 6
  for (int row = 0; row < kIn; ++row) {
    Vector in[kIn];
#pragma GCC unroll 6
    for (int i = 0; i < kIn; ++i) in[i] = *reinterpret_cast<const Vector*>(from(row * kIn + i));
    Transform::apply(in, half[row]);
  }
#pragma GCC unroll 6
  for (int column = 0; column < kOut; ++column) {
    Vector in[kIn], out[kOut];
#pragma GCC unroll 6
    for (int i = 0; i < kIn; ++i) in[i] = half[i][column];
    Transform::apply(in, out);
#pragma GCC unroll 6
    for (int i = 0; i < kOut; ++i) *reinterpret_cast<Vector*>(to(i * kOut + column)) = out[i];
  }
}

}  // namespace ort_ops::cpu::winograd
