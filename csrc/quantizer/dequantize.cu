// values = code x scale, for the whole tensor or for chosen slices of it. Bound by the writes.
// A block works inside one slice. A thread widens runs of eight codes, each into one 16-byte store, and
// starts the loads of all its runs before it uses any. Tensors that do not divide into such runs take a
// thread per value.
#include "common/dtype.cuh"
#include "common/formats.cuh"
#include "quantizer/layout.cuh"

namespace narrowcast {
namespace {

constexpr int kThreads = 128;
constexpr int kRun = 8;
constexpr int kRunsPerThread = 2;

struct Work {
  Dequantization job;
  Selection selection;
  Layout layout;
  int64_t rows_per_slice, items_per_slice;  // an item is a run or a single value
  Divisor items_per_row, blocks_per_slice;
};

struct Slice {
  int64_t source, target, block;
  bool valid;  // a slice that is not comes out as NaN

  __device__ explicit Slice(const Work& work) {
    const Selection& selection = work.selection;
    const auto [position, block_in_slice] = work.blocks_per_slice.divide(blockIdx.x);
    target = position;
    block = block_in_slice;
    source = selection.indexes.data ? selection.indexes[target] : target;
    if (source < 0) source += selection.slices;
    valid = source >= 0 && source < selection.slices;
    if (!valid) source = 0;
    if (!valid && block == 0 && threadIdx.x == 0) selection.faults[kIndexOutOfRange] = 1;
  }

  __device__ float scale(const Work& work, int64_t row, int64_t column) const {
    return valid
               ? __ldg(work.job.scales + work.layout.scale_index(source * work.rows_per_slice + row, column))
               : NAN;
  }
};

template <typename Format>
__global__ void __launch_bounds__(kThreads) runs_kernel(Work work) {
  using Codes = PackedCodes<Format, kRun>;
  const Slice slice(work);
  const int64_t first = slice.block * kThreads * kRunsPerThread + threadIdx.x;

  Codes codes[kRunsPerThread];
  float scales[kRunsPerThread];
#pragma unroll
  for (int i = 0; i < kRunsPerThread; ++i) {
    const int64_t run = min(first + i * kThreads, work.items_per_slice - 1);
    codes[i].load(work.job.codes + (slice.source * work.items_per_slice + run) * Codes::kBytes);
    const auto [row, run_in_row] = work.items_per_row.divide(run);
    scales[i] = slice.scale(work, row, run_in_row * kRun);
  }
#pragma unroll
  for (int i = 0; i < kRunsPerThread; ++i) {
    const int64_t run = first + i * kThreads;
    if (run >= work.items_per_slice) return;
    float values[kRun];
#pragma unroll
    for (int j = 0; j < kRun; j += 2) {
      const float2 pair = Format::decode_pair(codes[i].pair(j));
      values[j] = pair.x * scales[i];
      values[j + 1] = pair.y * scales[i];
    }
    const int64_t offset = (slice.target * work.items_per_slice + run) * kRun * size_of(work.job.dtype);
    store_values(static_cast<char*>(work.job.values) + offset, work.job.dtype, values);
  }
}

template <typename Format>
__global__ void __launch_bounds__(kThreads) single_values_kernel(Work work) {
  const Slice slice(work);
  const int64_t item = slice.block * kThreads + threadIdx.x;
  if (item >= work.items_per_slice) return;
  const auto [row, column] = work.items_per_row.divide(item);
  const int shift = column * Format::kBits % 8;
  const uint8_t* bytes = work.job.codes + (slice.source * work.rows_per_slice + row) * work.layout.row_bytes +
                         column * Format::kBits / 8;
  const uint32_t code = (bytes[0] | (shift + Format::kBits > 8 ? bytes[1] << 8 : 0)) >> shift;
  store_value(work.job.values, work.job.dtype, slice.target * work.items_per_slice + item,
              Format::decode_pair(code).x * slice.scale(work, row, column));
}

// Groups that tile their rows in whole bytes are stored like rows of their own, whose scales are easier to
// find.
Grouping groups_as_rows(const Grouping& grouping) {
  const int64_t length = grouping.group_columns;
  if (grouping.group_rows > 1 || grouping.columns % length != 0 || length % kRun != 0) return grouping;
  const int64_t rows = grouping.rows * (grouping.columns / length);
  return {rows, length, rows, 1, length};
}

}  // namespace

void dequantize(const std::string& format, const Grouping& grouping, const Dequantization& job,
                const Selection& selection, Stream stream) {
  with_format(format, [&]<typename Format>(Format) {
    const Layout layout(groups_as_rows(grouping), Format::kBits);
    const bool in_runs = layout.columns % kRun == 0 && layout.groups_hold_runs_of(kRun) &&
                         is_aligned(job.codes, PackedCodes<Format, kRun>::kAlignment) &&
                         is_aligned(job.values, 16);
    const int64_t rows_per_slice = layout.rows / selection.slices;
    const int64_t items_per_row = in_runs ? layout.columns / kRun : layout.columns;
    const int64_t items = rows_per_slice * items_per_row;
    const int64_t blocks = ceil_div(items, in_runs ? kThreads * kRunsPerThread : kThreads);
    launch(in_runs ? runs_kernel<Format> : single_values_kernel<Format>, {selection.count * blocks, kThreads},
           stream,
           Work{job, selection, layout, rows_per_slice, items, Divisor(items_per_row), Divisor(blocks)});
  });
}

}  // namespace narrowcast
