// Included once for each width of vector, in a namespace that has its kLanes.

#include "vectors.h"

#include "attention.h"
#include "dense.h"
#include "rows.h"

constexpr Kernels kKernels = {
    kLanes, gather, merge, update, move_averages, attend, attend_backward, adam_step, threefry,
};
