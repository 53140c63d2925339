// Zeroes the rows that PyTorch's grouped matmul leaves unwritten, 16 bytes to a thread. Mostly there are
// none, so it is bound by its launch.
#include "common/launch.cuh"
#include "moe/moe.h"

namespace narrowcast {
namespace {

constexpr int kBlocks = 128, kThreads = 256;

__global__ void zero_trailing_rows_kernel(uint4* matrix, int64_t rows, int64_t row_pieces,
                                          const int32_t* end) {
  for (int64_t i = *end * row_pieces + global_thread(); i < rows * row_pieces; i += kBlocks * kThreads)
    matrix[i] = {};
}

}  // namespace

void zero_trailing_rows(void* matrix, int rows, int64_t row_bytes, const int32_t* end, Stream stream) {
  launch(zero_trailing_rows_kernel, {kBlocks, kThreads}, stream, static_cast<uint4*>(matrix), int64_t(rows),
         row_bytes / 16, end);
}

}  // namespace narrowcast
