// Dequantizes a whole tensor, or chosen slices of it: values = code x scale. Bound by the writes.
//
// A block works inside one slice. A thread converts vectors of eight codes, each into one 16-byte store, and
// starts the loads of all its vectors before it uses any. A tensor that does not divide into such vectors, or
// into blocks of codes, takes a thread per value.
#include "common/codes.cuh"
#include "common/dtype.cuh"
#include "quantize/layout.cuh"

namespace narrowcast {
namespace {

constexpr int kThreads = 128;
constexpr int kVectorsPerThread = 2;

struct Work {
  Dequantization args;
  Selection selection;
  GroupLayout layout;
  int64_t rows_per_slice, items_per_slice;  // an item is eight values or a single value
  Divisor items_per_row, blocks_per_slice;
};

struct Nvfp4Scale {
  uint8_t stored;
  float global_scale;

  __device__ operator float() const { return Nvfp4::group_scale(stored, global_scale); }
};

struct CompactInt4Scale {
  uint16_t stored;
  uint8_t zeros;
  bool is_fp16, is_high;

  __device__ operator float() const {
    const float2 scale = unpack_pair(is_fp16 ? DType::kFloat16 : DType::kBFloat16, stored);
    return __uint_as_float(__float_as_uint(scale.x) | (is_high ? zeros >> 4 : zeros & Int4::kLargestCode));
  }
};

struct Slice {
  int64_t source, target, block;
  bool valid;  // an invalid slice comes out as NaN

  __device__ explicit Slice(const Work& work) {
    const Selection& selection = work.selection;
    const auto [position, block_in_slice] = work.blocks_per_slice.divide(blockIdx.x);
    target = position;
    block = block_in_slice;
    source = selection.indexes.data ? selection.indexes[target] : target;
    if (source < 0) source += selection.slices;
    valid = source >= 0 && source < selection.slices;
    if (!valid) source = 0;
    if (!valid && block == 0 && threadIdx.x == 0) selection.errors[kIndexOutOfRange] = 1;
  }

  template <typename Scale>
  __device__ Scale scale(const Work& work, int64_t row, int64_t column) const {
    row += source * work.rows_per_slice;
    if constexpr (std::is_same_v<Scale, Nvfp4Scale>) {
      const int64_t last = Nvfp4::global_scale_word(work.layout.columns);
      const float* words = static_cast<const float*>(work.args.scales) + row * (last + 1);
      return {__ldg(reinterpret_cast<const uint8_t*>(words) + column / Nvfp4::kGroup),
              valid ? __ldg(words + last) : NAN};
    } else if constexpr (std::is_same_v<Scale, CompactInt4Scale>) {
      constexpr uint16_t kNan = 0x7fff;  // in both types
      const int64_t group = work.layout.group_columns.divide(column).quotient;
      const int64_t padded = (work.layout.scales_per_row + 1) & -2;
      const auto* scales = static_cast<const uint16_t*>(work.args.scales) + row * work.args.scales_pitch;
      const auto* zeros = reinterpret_cast<const uint8_t*>(scales + padded);
      return {
          valid ? __ldg(scales + group) : kNan,
          padded < work.args.scales_pitch ? __ldg(zeros + group / 2) : uint8_t(SymmetricInt4::kZero * 0x11),
          work.args.scales_dtype == DType::kFloat16, bool(group & 1)};
    } else {
      const auto* scales = static_cast<const Scale*>(work.args.scales);
      return valid ? __ldg(scales + work.layout.scale_index(row, column)) : Scale(NAN);
    }
  }
};

// Eight codes, as pairs.
template <typename Format>
struct EightCodes : PackedCodes<Format, 8> {};

template <typename Format>
  requires(Format::kBits < 8)
struct EightCodes<Format> {
  static constexpr int kAlignment = 16;

  InterleavedRun<Format> run;
  int j;

  __device__ void load(const uint8_t* codes, uint64_t index) {
    run.load(codes, index / 4);
    j = index % 4;
  }

  __device__ uint32_t pair(int first) const {
    const CodePair codes = run.strands(first / 2).pair(j);
    return codes.halves >> codes.position;
  }
};

template <typename Format, typename Scale>
__global__ void __launch_bounds__(kThreads) vector_kernel(Work work) {
  const Slice slice(work);
  const int64_t first = slice.block * kThreads * kVectorsPerThread + threadIdx.x;

  EightCodes<Format> codes[kVectorsPerThread];
  Scale scales[kVectorsPerThread];  // as stored: converting one here would wait for its load
#pragma unroll
  for (int i = 0; i < kVectorsPerThread; ++i) {
    const int64_t item = min(first + i * kThreads, work.items_per_slice - 1);
    codes[i].load(work.args.codes, slice.source * work.items_per_slice + item);
    const auto [row, item_in_row] = work.items_per_row.divide(item);
    scales[i] = slice.scale<Scale>(work, row, item_in_row * 8);
  }
#pragma unroll
  for (int i = 0; i < kVectorsPerThread; ++i) {
    const int64_t item = first + i * kThreads;
    if (item >= work.items_per_slice) return;
    float values[8];
#pragma unroll
    for (int j = 0; j < 8; j += 2) {
      const float2 pair = dequantize_pair<Format>(codes[i].pair(j), scales[i]);
      values[j] = pair.x;
      values[j + 1] = pair.y;
    }
    const int64_t offset = (slice.target * work.items_per_slice + item) * 8 * size_of(work.args.dtype);
    store_values(static_cast<char*>(work.args.values) + offset, work.args.dtype, values);
  }
}

template <typename Format, typename Scale>
__global__ void __launch_bounds__(kThreads) scalar_kernel(Work work) {
  const Slice slice(work);
  const int64_t item = slice.block * kThreads + threadIdx.x;
  if (item >= work.items_per_slice) return;
  const auto [row, column] = work.items_per_row.divide(item);
  const uint8_t* codes = work.args.codes + (slice.source * work.rows_per_slice + row) * work.layout.row_bytes;
  const uint32_t code = read_code<Format>(codes, column, work.layout.columns);
  store_value(work.args.values, work.args.dtype, slice.target * work.items_per_slice + item,
              dequantize_pair<Format>(code, slice.scale<Scale>(work, row, column)).x);
}

// Groups that tile their rows can count as rows of their own, whose scales are easier to find.
Grouping groups_as_rows(const Grouping& grouping) {
  const int64_t length = grouping.group_columns;
  if (grouping.group_rows > 1 || grouping.columns % length != 0) return grouping;
  const int64_t rows = grouping.rows * (grouping.columns / length);
  return {rows, length, rows, 1, length};
}

}  // namespace

void dequantize(const std::string& format, const Grouping& grouping, const Dequantization& args,
                const Selection& selection, Stream stream) {
  with_any_format(format, [&]<typename Format>(Format) {
    const bool vectorized =
        (Format::kBits < 8 ? is_interleaved<Format>(grouping.columns) : grouping.columns % 8 == 0) &&
        GroupLayout(grouping, Format::kBits).groups_hold_runs_of(8) &&
        is_aligned(args.codes, EightCodes<Format>::kAlignment) && is_aligned(args.values, 16);
    const bool is_compact = kHasZeroPoint<Format> && args.scales_dtype != DType::kFloat32;
    const GroupLayout layout(
        vectorized && !kHasGlobalScale<Format> && !is_compact ? groups_as_rows(grouping) : grouping,
        Format::kBits);
    const int64_t rows_per_slice = layout.rows / selection.slices;
    const int64_t items_per_row = vectorized ? layout.columns / 8 : layout.columns;
    const int64_t items = rows_per_slice * items_per_row;
    const int64_t blocks = ceil_div(items, vectorized ? kThreads * kVectorsPerThread : kThreads);
    using Scale = std::conditional_t<kHasGlobalScale<Format>, Nvfp4Scale, float>;
    auto kernel = vectorized ? vector_kernel<Format, Scale> : scalar_kernel<Format, Scale>;
    if constexpr (kMayHaveBf16Scales<Format>) {
      if (args.scales_dtype == DType::kBFloat16)
        kernel = vectorized ? vector_kernel<Format, __nv_bfloat16> : scalar_kernel<Format, __nv_bfloat16>;
    }
    if (is_compact)
      kernel = vectorized ? vector_kernel<Int4, CompactInt4Scale> : scalar_kernel<Int4, CompactInt4Scale>;
    launch(kernel, {selection.count * blocks, kThreads}, stream,
           Work{args, selection, layout, rows_per_slice, items, Divisor(items_per_row), Divisor(blocks)});
  });
}

}  // namespace narrowcast
