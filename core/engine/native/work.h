// What each kernel is given. Arrays are dense, with the last axis innermost.
#pragma once

#include <cstdint>

// An embedding table, and `count` ids into it.
struct Lookups {
  const int32_t* ids;
  int64_t count, rows, features;

  // Any other id is padding. This is the only test between an id and memory.
  bool has(int64_t place) const { return place < count && ids[place] >= 0 && ids[place] < rows; }
};

enum class Rule : int32_t { kSgd, kAdagrad, kAdam };

// In the order in which core/sparse/native.py and rows.py give them.
struct RowSettings {
  float clip, low, high, rate, weight_decay;
  union {
    float initial_g2sum;
    struct {
      float b1, rest1, b2, rest2, eps;  // Each rest is 1 - b, rounded once.
    } adam;
  };
};

struct RowUpdate {
  Lookups lookups;
  Rule rule;
  RowSettings settings;
  int64_t state_width;
  const float* gradients;
  float *table, *state, *changes;
};

// The sums of change^2 and of new^2 - old^2.
struct Squares {
  float change, gain;
};

// q and the mix are (batch, length, heads, size), and k and v have `key_heads`.
struct Attention {
  int64_t length, heads, key_heads, size, window;
  const float *q, *k, *v, *segments;
  float* mix;
  const float* d_mix;
  float *d_q, *d_k, *d_v;
};

// In the order in which core/native/adam.py gives them. Each correction is 1 / (1 - b^t).
struct AdamSettings {
  float rate, weight_decay, b1, rest1, correction1, b2, rest2, correction2, eps, eps_root;
};

struct AdamStep {
  AdamSettings settings;
  const float *gradient, *weight;
  float *m, *v, *change;
};

struct Threefry {
  const uint32_t *keys[2], *counts[2];
  uint32_t* bits[2];
};

// The kernels for one set of vector instructions. Each call does one task of several.
struct Kernels {
  int lanes;
  void (*gather)(const Lookups&, const float* table, float* vectors, int64_t begin, int64_t end);
  void (*merge)(const Lookups&, const float* values, int32_t* merged_ids, float* merged);
  Squares (*update)(const RowUpdate&, int64_t begin, int64_t end);
  void (*move_averages)(const Lookups&, const float* changes, const float* clock, float* gaps,
                        int64_t begin, int64_t end);
  void (*attend)(const Attention&, int64_t task);
  void (*attend_backward)(const Attention&, int64_t task);
  void (*adam_step)(const AdamStep&, int64_t begin, int64_t end);
  void (*threefry)(const Threefry&, int64_t begin, int64_t end);
};
