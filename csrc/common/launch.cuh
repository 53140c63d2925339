// Launching kernels, and the integer arithmetic that sizes their grids.
#pragma once

#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "common/types.h"

namespace narrowcast {

constexpr int kWarpSize = 32;
constexpr unsigned kWholeWarp = 0xffffffff;

template <typename A, typename B>
__host__ __device__ constexpr A ceil_div(A a, B b) {
  return (a + b - 1) / b;
}

template <typename A, typename B>
__host__ __device__ constexpr A round_up(A a, B b) {
  return ceil_div(a, b) * b;
}

inline bool is_aligned(const void* pointer, int bytes) { return uintptr_t(pointer) % bytes == 0; }

inline void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(std::string("CUDA: ") + cudaGetErrorString(status));
}

struct Grid {
  int64_t blocks;
  int threads;
  int shared_bytes = 0;
  int cluster_size = 1;
  int rows = 1;  // of blocks: gridDim.y
  // Programmatic dependent launch, from sm_90 on. The kernel must call wait_for_previous_grid.
  bool starts_early = false;
};

template <typename... Parameters, typename... Arguments>
void launch(void (*kernel)(Parameters...), Grid grid, Stream stream, const Arguments&... arguments) {
  if (grid.blocks > INT32_MAX) throw std::length_error("the tensor is too large for one launch: split it");
  cudaLaunchAttribute attributes[] = {{cudaLaunchAttributeClusterDimension},
                                      {cudaLaunchAttributeProgrammaticStreamSerialization}};
  attributes[0].val.clusterDim = {unsigned(grid.cluster_size), 1, 1};
  attributes[1].val.programmaticStreamSerializationAllowed = 1;
  const unsigned first = grid.cluster_size == 1, count = 1 + grid.starts_early - first;
  const cudaLaunchConfig_t config{dim3(grid.blocks, grid.rows), dim3(grid.threads), size_t(grid.shared_bytes),
                                  cudaStream_t(stream),         attributes + first, count};
  check(cudaLaunchKernelEx(&config, kernel, arguments...));
}

__device__ inline int64_t global_thread() { return int64_t(blockIdx.x) * blockDim.x + threadIdx.x; }

__device__ inline int lane_id() { return threadIdx.x % kWarpSize; }

// Hides how `value` was computed, or the compiler would compute it again at every step of a loop.
template <typename T>
__device__ T in_register(T value) {
  return __shfl_sync(kWholeWarp, value, lane_id());
}

// a / b. Exact below 2^20, in a fifth of the instructions of an integer division.
__device__ inline int small_quotient(int a, int b) {
  float inverse;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(float(b)));
  return (a + 0.5f) * inverse;
}

// Divides by a number known at launch with one high multiply; a true 64-bit division is a subroutine.
struct Divisor {
  int64_t value;
  uint64_t inverse;

  explicit Divisor(int64_t value) : value(value), inverse(UINT64_MAX / value) {}

  struct Result {
    int64_t quotient, remainder;
  };

  __device__ Result divide(int64_t n) const {
    const int64_t quotient = __umul64hi(n, inverse);  // right, or one too small
    const int64_t remainder = n - quotient * value;
    return remainder < value ? Result{quotient, remainder} : Result{quotient + 1, remainder - value};
  }
};

}  // namespace narrowcast
