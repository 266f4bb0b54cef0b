// The kernels as XLA calls them: each checks its arrays' shapes, and shares out its tasks.

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>
#include <optional>
#include <string_view>
#include <utility>
#include <vector>

#include "parallel.h"
#include "work.h"
#include "xla/ffi/api/ffi.h"

#define PRAGMA(words) _Pragma(#words)
#ifdef __clang__
#define BEGIN_TARGET(features) \
  PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define END_TARGET PRAGMA(clang attribute pop)
#else
#define BEGIN_TARGET(features) PRAGMA(GCC push_options) PRAGMA(GCC target(features))
#define END_TARGET PRAGMA(GCC pop_options)
#endif

namespace {

namespace baseline {
constexpr int kLanes = 4;
#include "each_width.h"
}  // namespace baseline

#ifdef __x86_64__
BEGIN_TARGET("avx2,fma")
namespace avx2 {
constexpr int kLanes = 8;
#include "each_width.h"
}  // namespace avx2
END_TARGET

BEGIN_TARGET("avx2,fma,avx512f")
namespace avx512 {
constexpr int kLanes = 16;
#include "each_width.h"
}  // namespace avx512
END_TARGET
#endif

const Kernels* widest(int most_lanes) {
#ifdef __x86_64__
  __builtin_cpu_init();
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  if (most_lanes >= 16 && has_avx2 && __builtin_cpu_supports("avx512f")) return &avx512::kKernels;
  if (most_lanes >= 8 && has_avx2) return &avx2::kKernels;
#endif
  return &baseline::kKernels;
}

const Kernels* kernels = widest(16);

namespace ffi = xla::ffi;
using ffi::Error, ffi::Result, ffi::ThreadPool;
using Ids = ffi::BufferR1<ffi::S32>;
using Words = ffi::Buffer<ffi::U32>;
using Array = ffi::Buffer<ffi::F32>;
using Vector = ffi::BufferR1<ffi::F32>;
using Matrix = ffi::BufferR2<ffi::F32>;
using Heads = ffi::BufferR4<ffi::F32>;

constexpr int64_t kRowsATask = 1024;
constexpr int64_t kNumbersATask = 32768;

Error misfit() { return Error::InvalidArgument("The arrays do not fit this kernel."); }

template <typename Buffer>
bool has_shape(const Buffer& buffer, std::initializer_list<int64_t> shape) {
  return std::equal(shape.begin(), shape.end(), buffer.dimensions().begin());
}

template <typename Buffer>
bool are_alike(const Buffer& a, const Buffer& b) {
  return a.dimensions() == b.dimensions();
}

template <typename Buffer>
bool is_in_place(const Buffer& input, const Buffer& output) {
  return are_alike(input, output) &&
         (input.element_count() == 0 || input.typed_data() == output.typed_data());
}

Lookups lookups_of(const Ids& ids, int64_t rows, int64_t features) {
  return {ids.typed_data(), ids.dimensions()[0], rows, features};
}

Error GatherRows(ThreadPool pool, Matrix table, Ids ids, Result<Matrix> vectors) {
  const Lookups lookups = lookups_of(ids, table.dimensions()[0], table.dimensions()[1]);
  if (!has_shape(*vectors, {lookups.count, lookups.features})) return misfit();
  return in_blocks(pool, lookups.count, kRowsATask, [&](int64_t begin, int64_t end) {
    kernels->gather(lookups, table.typed_data(), vectors->typed_data(), begin, end);
  });
}

Error MergeRows(ThreadPool pool, Ids ids, Matrix values, int64_t rows, Result<Ids> merged_ids,
                Result<Matrix> merged) {
  const Lookups lookups = lookups_of(ids, rows, values.dimensions()[1]);
  const bool fits = has_shape(values, {lookups.count}) && lookups.count < INT32_MAX;
  if (!fits || !are_alike(ids, *merged_ids) || !are_alike(values, *merged)) return misfit();
  return in_parallel(pool, 1, [&](int64_t) {
    kernels->merge(lookups, values.typed_data(), merged_ids->typed_data(), merged->typed_data());
  });
}

// Each id must come once, or two threads would share its row.
Error UpdateRows(ThreadPool pool, Matrix table, Matrix state, Ids ids, Matrix gradients,
                 Vector settings, std::string_view rule, Result<Matrix> new_table,
                 Result<Matrix> new_state, Result<Matrix> changes, Result<Vector> squares) {
  const Lookups lookups = lookups_of(ids, table.dimensions()[0], table.dimensions()[1]);
  const Rule chosen = rule == "adam" ? Rule::kAdam : rule == "adagrad" ? Rule::kAdagrad : Rule::kSgd;
  const int64_t width = chosen == Rule::kAdam ? 2 * lookups.features + 2 : chosen == Rule::kAdagrad;
  RowUpdate work = {lookups, chosen, {}, width, gradients.typed_data(),
                    new_table->typed_data(), new_state->typed_data(), changes->typed_data()};
  const bool fits = is_in_place(table, *new_table) && is_in_place(state, *new_state) &&
                    state.dimensions()[0] >= lookups.rows &&
                    state.dimensions()[1] == work.state_width &&
                    has_shape(gradients, {lookups.count, lookups.features}) &&
                    are_alike(gradients, *changes) && has_shape(*squares, {2}) &&
                    settings.size_bytes() <= sizeof(RowSettings);
  if (!fits) return misfit();
  std::memcpy(&work.settings, settings.typed_data(), settings.size_bytes());

  std::vector<Squares> parts(lookups.count / kRowsATask + 1);
  const Error error = in_blocks(pool, lookups.count, kRowsATask, [&](int64_t begin, int64_t end) {
    parts[begin / kRowsATask] = kernels->update(work, begin, end);
  });
  float* sums = squares->typed_data();
  sums[0] = sums[1] = 0;
  for (const Squares& part : parts) {
    sums[0] += part.change;
    sums[1] += part.gain;
  }
  return error;
}

Error MoveAverages(ThreadPool pool, Matrix gaps, Vector clock, Ids ids, Matrix changes,
                   Result<Matrix> new_gaps) {
  const Lookups lookups = lookups_of(ids, gaps.dimensions()[0], gaps.dimensions()[1] - 2);
  const bool fits = is_in_place(gaps, *new_gaps) && has_shape(clock, {2}) &&
                    has_shape(changes, {lookups.count, lookups.features});
  if (!fits) return misfit();
  return in_blocks(pool, lookups.count, kRowsATask, [&](int64_t begin, int64_t end) {
    kernels->move_averages(lookups, changes.typed_data(), clock.typed_data(),
                           new_gaps->typed_data(), begin, end);
  });
}

// Nothing, if the arrays do not fit each other. Places are counted in floats.
std::optional<Attention> attention_of(Heads q, Heads k, Heads v, Matrix segments, int64_t window) {
  const int64_t batch = q.dimensions()[0], length = q.dimensions()[1];
  const int64_t heads = q.dimensions()[2], key_heads = k.dimensions()[2], size = q.dimensions()[3];
  const bool fits = has_shape(k, {batch, length, key_heads, size}) && are_alike(k, v) &&
                    has_shape(segments, {batch, length}) && key_heads > 0 &&
                    heads % key_heads == 0 && window > 0 && length < (1 << 23);
  if (!fits) return std::nullopt;
  return Attention{length,         heads,          key_heads,      size, std::min(window, length),
                   q.typed_data(), k.typed_data(), v.typed_data(), segments.typed_data()};
}

Error Attend(ThreadPool pool, Heads q, Heads k, Heads v, Matrix segments, int64_t window,
             Result<Heads> mix) {
  auto work = attention_of(q, k, v, segments, window);
  if (!work || !are_alike(q, *mix)) return misfit();
  work->mix = mix->typed_data();
  return in_parallel(pool, q.dimensions()[0] * work->key_heads,
                     [&](int64_t task) { kernels->attend(*work, task); });
}

Error AttendBackward(ThreadPool pool, Heads d_mix, Heads q, Heads k, Heads v, Matrix segments,
                     int64_t window, Result<Heads> d_q, Result<Heads> d_k, Result<Heads> d_v) {
  auto work = attention_of(q, k, v, segments, window);
  const bool fits =
      are_alike(q, d_mix) && are_alike(q, *d_q) && are_alike(k, *d_k) && are_alike(v, *d_v);
  if (!work || !fits) return misfit();
  work->d_mix = d_mix.typed_data();
  work->d_q = d_q->typed_data();
  work->d_k = d_k->typed_data();
  work->d_v = d_v->typed_data();
  return in_parallel(pool, q.dimensions()[0] * work->key_heads,
                     [&](int64_t task) { kernels->attend_backward(*work, task); });
}

Error Adam(ThreadPool pool, Array m, Array v, Array gradient, Array weight, Vector settings,
           Result<Array> new_m, Result<Array> new_v, Result<Array> change) {
  const bool fits = is_in_place(m, *new_m) && is_in_place(v, *new_v) && are_alike(m, v) &&
                    are_alike(m, gradient) && are_alike(m, weight) && are_alike(m, *change) &&
                    settings.size_bytes() == sizeof(AdamSettings);
  if (!fits) return misfit();
  AdamStep work = {{}, gradient.typed_data(), weight.typed_data(),
                   new_m->typed_data(), new_v->typed_data(), change->typed_data()};
  std::memcpy(&work.settings, settings.typed_data(), sizeof(AdamSettings));
  return in_blocks(pool, m.element_count(), kNumbersATask,
                   [&](int64_t begin, int64_t end) { kernels->adam_step(work, begin, end); });
}

Error RandomBits(ThreadPool pool, Words first_key, Words second_key, Words first, Words second,
                 Result<Words> first_bits, Result<Words> second_bits) {
  for (const Words& each : {first_key, second_key, second, *first_bits, *second_bits}) {
    if (!are_alike(first, each)) return misfit();
  }
  const Threefry work = {{first_key.typed_data(), second_key.typed_data()},
                         {first.typed_data(), second.typed_data()},
                         {first_bits->typed_data(), second_bits->typed_data()}};
  return in_blocks(pool, first.element_count(), kNumbersATask,
                   [&](int64_t begin, int64_t end) { kernels->threefry(work, begin, end); });
}

auto bind() { return ffi::Ffi::Bind().Ctx<ThreadPool>(); }

}  // namespace

#pragma GCC visibility push(default)

extern "C" int choose_lanes(int most_lanes) {
  kernels = widest(most_lanes);
  return kernels->lanes;
}

XLA_FFI_DEFINE_HANDLER_SYMBOL(gather_rows, GatherRows,
                              bind().Arg<Matrix>().Arg<Ids>().Ret<Matrix>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(merge_rows, MergeRows,
                              bind().Arg<Ids>().Arg<Matrix>().Attr<int64_t>("rows")
                                  .Ret<Ids>().Ret<Matrix>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(update_rows, UpdateRows,
                              bind().Arg<Matrix>().Arg<Matrix>().Arg<Ids>().Arg<Matrix>()
                                  .Arg<Vector>().Attr<std::string_view>("rule")
                                  .Ret<Matrix>().Ret<Matrix>().Ret<Matrix>().Ret<Vector>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(move_averages, MoveAverages,
                              bind().Arg<Matrix>().Arg<Vector>().Arg<Ids>().Arg<Matrix>()
                                  .Ret<Matrix>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(attend, Attend,
                              bind().Arg<Heads>().Arg<Heads>().Arg<Heads>().Arg<Matrix>()
                                  .Attr<int64_t>("window").Ret<Heads>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(attend_backward, AttendBackward,
                              bind().Arg<Heads>().Arg<Heads>().Arg<Heads>().Arg<Heads>()
                                  .Arg<Matrix>().Attr<int64_t>("window")
                                  .Ret<Heads>().Ret<Heads>().Ret<Heads>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(adam_step, Adam,
                              bind().Arg<Array>().Arg<Array>().Arg<Array>().Arg<Array>()
                                  .Arg<Vector>().Ret<Array>().Ret<Array>().Ret<Array>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(threefry, RandomBits,
                              bind().Arg<Words>().Arg<Words>().Arg<Words>().Arg<Words>()
                                  .Ret<Words>().Ret<Words>());

#pragma GCC visibility pop
