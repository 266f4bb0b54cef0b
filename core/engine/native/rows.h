// Embedding rows. A row is a trip to memory, so each loop asks for its rows some way ahead.

constexpr int64_t kAhead = 12;
constexpr int32_t kPadding = INT32_MAX;

// Unless it is inlined, GCC finds that it has no effect, and drops the calls.
[[gnu::always_inline]] inline void prefetch(const Lookups& lookups, int64_t place,
                                            const float* array, int64_t width) {
  if (width == 0 || !lookups.has(place)) return;
  const float* row = array + lookups.ids[place] * width;
  for (int64_t at = 0; at < width; at += 16) __builtin_prefetch(row + at);
  __builtin_prefetch(row + width - 1);
}

// A NaN stays one, as in jnp.clip.
inline float clip(float value, float low, float high) {
  value = value < low ? low : value;
  return value > high ? high : value;
}

void gather(const Lookups& lookups, const float* table, float* vectors, int64_t begin,
            int64_t end) {
  const int64_t features = lookups.features;
  for (int64_t place = begin; place < end; ++place) {
    prefetch(lookups, place + 3 * kAhead, table, features);
    float* vector = vectors + place * features;
    if (lookups.has(place)) {
      const float* row = table + lookups.ids[place] * features;
#pragma omp simd
      for (int64_t f = 0; f < features; ++f) vector[f] = row[f];
    } else {
      std::fill_n(vector, features, 0.f);
    }
  }
}

// Each id once, in order of first use. A hash table with linear probing holds their new places.
void merge(const Lookups& lookups, const float* values, int32_t* merged_ids, float* merged) {
  const int64_t features = lookups.features;
  int bits = 1;
  while ((int64_t{1} << bits) < 2 * lookups.count) ++bits;
  std::vector<int32_t> slots(int64_t{1} << bits, -1);
  std::fill_n(merged_ids, lookups.count, kPadding);
  std::fill_n(merged, lookups.count * features, 0.f);
  int32_t distinct = 0;
  for (int64_t place = 0; place < lookups.count; ++place) {
    if (!lookups.has(place)) continue;
    const int32_t id = lookups.ids[place];
    uint64_t slot = id * uint64_t{0x9E3779B97F4A7C15} >> (64 - bits);
    while (slots[slot] >= 0 && merged_ids[slots[slot]] != id) slot = (slot + 1) & (slots.size() - 1);
    if (slots[slot] < 0) {
      slots[slot] = distinct;
      merged_ids[distinct++] = id;
    }
    float* sum = merged + slots[slot] * features;
#pragma omp simd
    for (int64_t f = 0; f < features; ++f) sum[f] += values[place * features + f];
  }
}

// Each of these turns a row's gradient `g` into the direction of its step, and advances its state.
inline void adagrad(const RowSettings& settings, int64_t features, float* g, float* state) {
  const float scale = std::sqrt(settings.initial_g2sum / (settings.initial_g2sum + *state));
  float squares = 0;
#pragma omp simd reduction(+ : squares)
  for (int64_t f = 0; f < features; ++f) {
    squares += g[f] * g[f];
    g[f] *= scale;
  }
  *state += squares / features;
}

inline void adam(const RowSettings& settings, int64_t features, float* g, float* state) {
  const auto given = settings.adam;
  float *m = state, *v = m + features, *powers = v + features;
  const float correction = std::sqrt(1 - powers[1]) / (1 - powers[0]);
#pragma omp simd
  for (int64_t f = 0; f < features; ++f) {
    m[f] = given.b1 * m[f] + given.rest1 * g[f];
    v[f] = given.b2 * v[f] + given.rest2 * g[f] * g[f];
    g[f] = correction * m[f] / (std::sqrt(v[f]) + given.eps);
  }
  powers[0] *= given.b1;
  powers[1] *= given.b2;
}

Squares update(const RowUpdate& work, int64_t begin, int64_t end) {
  const Lookups lookups = work.lookups;
  const RowSettings settings = work.settings;
  const int64_t features = lookups.features;
  std::vector<float> sums(2 * features);
  float *changed = sums.data(), *gained = changed + features;
  for (int64_t place = begin; place < end; ++place) {
    prefetch(lookups, place + kAhead, work.table, features);
    prefetch(lookups, place + kAhead, work.state, work.state_width);
    float* step = work.changes + place * features;
    if (!lookups.has(place)) {
      std::fill_n(step, features, 0.f);
      continue;
    }
    const float* g = work.gradients + place * features;
    float* w = work.table + lookups.ids[place] * features;
    float* state = work.state + lookups.ids[place] * work.state_width;
#pragma omp simd
    for (int64_t f = 0; f < features; ++f) step[f] = clip(g[f], -settings.clip, settings.clip);
    if (work.rule == Rule::kAdagrad) adagrad(settings, features, step, state);
    if (work.rule == Rule::kAdam) adam(settings, features, step, state);
#pragma omp simd
    for (int64_t f = 0; f < features; ++f) {
      const float old = w[f];
      const float moved = old - settings.rate * (step[f] + settings.weight_decay * old);
      const float bounded = clip(moved, settings.low, settings.high);
      const float change = bounded - old;
      w[f] = bounded;
      step[f] = change;
      changed[f] += change * change;
      gained[f] += change * (change + 2 * old);
    }
  }
  return {std::accumulate(changed, gained, 0.f), std::accumulate(gained, gained + features, 0.f)};
}

// LazyEMA.moved: a row of `gaps` is its features, and then the clock at which they held.
void move_averages(const Lookups& lookups, const float* changes, const float* clock, float* gaps,
                   int64_t begin, int64_t end) {
  const int64_t features = lookups.features;
  for (int64_t place = begin; place < end; ++place) {
    prefetch(lookups, place + kAhead, gaps, features + 2);
    if (!lookups.has(place)) continue;
    float* gap = gaps + lookups.ids[place] * (features + 2);
    float* stamp = gap + features;
    const float decay = std::exp((clock[0] - stamp[0]) + (clock[1] - stamp[1]));
#pragma omp simd
    for (int64_t f = 0; f < features; ++f) gap[f] = gap[f] * decay - changes[place * features + f];
    stamp[0] = clock[0];
    stamp[1] = clock[1];
  }
}
