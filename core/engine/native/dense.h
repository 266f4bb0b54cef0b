// Passes over whole arrays that XLA would make several of.

void adam_step(const AdamStep& work, int64_t begin, int64_t end) {
  const AdamSettings given = work.settings;
  const float *g = work.gradient, *w = work.weight;
  float *m = work.m, *v = work.v, *change = work.change;
#pragma omp simd
  for (int64_t i = begin; i < end; ++i) {
    const float mean = given.b1 * m[i] + given.rest1 * g[i];
    const float square = given.b2 * v[i] + given.rest2 * g[i] * g[i];
    const float spread = std::sqrt(square * given.correction2 + given.eps_root) + given.eps;
    change[i] = -given.rate * (mean * given.correction1 / spread + given.weight_decay * w[i]);
    m[i] = mean;
    v[i] = square;
  }
}

// Threefry-2x32 with 20 rounds (Salmon et al., 2011), which makes JAX's random numbers.
void threefry(const Threefry& work, int64_t begin, int64_t end) {
  static constexpr int kTurns[] = {13, 15, 26, 6, 17, 29, 16, 24};
  const Threefry given = work;
#pragma omp simd
  for (int64_t i = begin; i < end; ++i) {
    uint32_t key = given.keys[0][i], next = given.keys[1][i], last = key ^ next ^ 0x1BD11BDA;
    uint32_t x = given.counts[0][i] + key, y = given.counts[1][i] + next;
#pragma GCC unroll 20
    for (int round = 0; round < 20; ++round) {
      x += y;
      y = (y << kTurns[round % 8] | y >> (32 - kTurns[round % 8])) ^ x;
      if (round % 4 == 3) {
        const uint32_t used = key;
        key = next;
        next = last;
        last = used;
        x += key;
        y += next + round / 4 + 1;
      }
    }
    given.bits[0][i] = x;
    given.bits[1][i] = y;
  }
}
