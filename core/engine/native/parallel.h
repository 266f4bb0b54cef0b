// Sharing tasks among XLA's threads. No result depends on which thread takes which task.
#pragma once

#include <algorithm>
#include <atomic>
#include <memory>
#include <thread>

#include "xla/ffi/api/ffi.h"

// The caller takes tasks too, and waits only for those that have begun. So it ends even if every
// thread of the pool is busy, and a helper that comes late touches nothing but the counters.
template <typename Task>
xla::ffi::Error in_parallel(xla::ffi::ThreadPool pool, int64_t count, const Task& task) {
  struct Counters {
    std::atomic<int64_t> taken{0}, done{0};
    std::atomic<bool> lacked_memory{false};
  };
  const auto counters = std::make_shared<Counters>();
  const auto work = [counters, count, &task] {
    for (int64_t index; (index = counters->taken++) < count; ++counters->done) {
      try {
        task(index);
      } catch (const std::bad_alloc&) {
        counters->lacked_memory = true;
      }
    }
  };
  for (int64_t helper = std::min(pool.num_threads(), count); helper > 1; --helper) {
    pool.Schedule([work] { work(); });
  }
  work();
  while (counters->done < count) std::this_thread::yield();
  if (counters->lacked_memory) return {xla::ffi::ErrorCode::kResourceExhausted, "Out of memory."};
  return xla::ffi::Error::Success();
}

// Calls block(begin, end) for each stretch of `size` places.
template <typename Block>
xla::ffi::Error in_blocks(xla::ffi::ThreadPool pool, int64_t count, int64_t size, Block block) {
  return in_parallel(pool, (count + size - 1) / size, [&](int64_t task) {
    block(task * size, std::min((task + 1) * size, count));
  });
}
