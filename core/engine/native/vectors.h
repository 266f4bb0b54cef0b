// Vectors of kLanes floats, and matrices made of them.

typedef float Floats __attribute__((vector_size(4 * kLanes), aligned(4), may_alias));
typedef uint32_t Words __attribute__((vector_size(4 * kLanes)));

inline Floats& at(float* place) { return *reinterpret_cast<Floats*>(place); }
inline Floats at(const float* place) { return *reinterpret_cast<const Floats*>(place); }
inline Floats splat(float value) { return value - Floats{}; }

inline float total(Floats values) {
  float sum = 0;
#pragma omp simd reduction(+ : sum)
  for (int lane = 0; lane < kLanes; ++lane) sum += values[lane];
  return sum;
}

inline float largest(Floats values) {
  float most = values[0];
#pragma omp simd reduction(max : most)
  for (int lane = 0; lane < kLanes; ++lane) most = values[lane] > most ? values[lane] : most;
  return most;
}

// 2^x for x <= 0, as 2^whole times the Taylor series of 2^rest. It is within 2e-7 of that.
inline Floats power_of_two(Floats x) {
  const Floats shifted = x + 12582912.f;  // 1.5 * 2^23, at which floats are whole numbers.
  const Floats rest = (x - (shifted - 12582912.f)) * 0.69314718f;
  Floats series = splat(1.f / 720);
  for (float term : {1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1.f, 1.f}) series = series * rest + term;
  const Floats whole = (Floats)(((Words)shifted + 127) << 23);
  return x < -125.f ? Floats{} : series * whole;
}

inline int64_t rounded_up(int64_t count, int64_t unit) { return (count + unit - 1) / unit * unit; }

// The first place from here that begins a line of the cache.
inline float* on_a_line(float* data) { return data + -reinterpret_cast<uintptr_t>(data) % 64 / 4; }

// A view of part of a matrix. Only a left factor or the source of a copy may be transposed.
struct View {
  float* data;
  int64_t down, across = 1;

  float* row(int64_t index) const { return data + index * down; }
  View from(int64_t row, int64_t column) const {
    return {data + row * down + column * across, down, across};
  }
  View transposed() const { return {data, across, down}; }
};

// These lanes of the two vectors, taken end to end.
template <size_t... lane>
inline Floats picked(Floats first, Floats second) {
#ifdef __clang__
  return __builtin_shufflevector(first, second, lane...);
#else
  return __builtin_shuffle(first, second, Words{lane...});
#endif
}

// Transposes a square. Each round interleaves the rows of its upper half with those of its lower.
template <size_t... lane>
inline void transpose_square(View from, View to, std::index_sequence<lane...>) {
  Floats rows[kLanes] = {at(from.row(lane))...};
#pragma GCC unroll 4
  for (int round = 1; round < kLanes; round *= 2) {
    const Floats old[kLanes] = {rows[lane]...};
#pragma GCC unroll 8
    for (int i = 0; i < kLanes / 2; ++i) {
      const Floats upper = old[i], lower = old[i + kLanes / 2];
      rows[2 * i] = picked<lane / 2 + lane % 2 * kLanes...>(upper, lower);
      rows[2 * i + 1] = picked<(lane + kLanes) / 2 + lane % 2 * kLanes...>(upper, lower);
    }
  }
  ((at(to.row(lane)) = rows[lane]), ...);
}

// Either the rows or the columns of `from` are contiguous.
inline void copy(View from, View to, int64_t rows, int64_t columns) {
  for (int64_t top = 0; top < rows; top += kLanes) {
    int64_t done = 0;
    for (; from.down == 1 && top + kLanes <= rows && done + kLanes <= columns; done += kLanes) {
      const View square = from.from(top, done).transposed();
      transpose_square(square, to.from(top, done), std::make_index_sequence<kLanes>());
    }
    for (int64_t i = top; i < std::min(top + kLanes, rows); ++i) {
      for (int64_t j = done; j < columns; ++j) to.row(i)[j] = from.row(i)[j * from.across];
    }
  }
}

// As many rows of two vectors as leave registers for the factors.
constexpr int kTileRows = kLanes == 16 ? 8 : 4;

template <int kVectors>
inline void multiply_tile(View a, View b, View c, int64_t depth, bool adds) {
  Floats sums[kTileRows][kVectors] = {};
  for (int64_t k = 0; k < depth; ++k) {
#pragma GCC unroll 8
    for (int i = 0; i < kTileRows; ++i) {
      const float factor = a.row(i)[k * a.across];
      for (int j = 0; j < kVectors; ++j) sums[i][j] += factor * at(b.row(k) + j * kLanes);
    }
  }
#pragma GCC unroll 8
  for (int i = 0; i < kTileRows; ++i) {
    for (int j = 0; j < kVectors; ++j) {
      Floats& result = at(c.row(i) + j * kLanes);
      result = adds ? result + sums[i][j] : sums[i][j];
    }
  }
}

// c = a b, or c += a b. The rows are a multiple of 8, and the columns of 16.
inline void multiply(View a, View b, View c, int64_t rows, int64_t depth, int64_t columns,
                     bool adds = false) {
  for (int64_t j = 0; j < columns; j += 2 * kLanes) {
    const auto tile = j + kLanes < columns ? multiply_tile<2> : multiply_tile<1>;
    for (int64_t i = 0; i < rows; i += kTileRows) {
      tile(a.from(i, 0), b.from(0, j), c.from(i, j), depth, adds);
    }
  }
}
