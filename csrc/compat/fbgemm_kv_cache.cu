// Dequantizes a cache in FBGEMM's layout. A thread takes eight values of a key and the same of a value; rows
// are only 4-byte aligned. Bound by the writes.
#include "common/dtype.cuh"
#include "common/formats.cuh"
#include "common/launch.cuh"
#include "compat/fbgemm_kv_cache.h"

namespace narrowcast {
namespace {

constexpr int kThreads = 256, kValues = 8;

template <int kBits>
__device__ uint4 decode(const uint32_t (&words)[kBits / 4], uint32_t scale_and_shift) {
  const auto [scale, shift] = unpack_pair(DType::kFloat16, scale_and_shift);
  const auto pair = [&, scale = scale, shift = shift](int i) {
    const uint32_t codes = words[i * kBits / 16] >> i * 2 * kBits % 32;
    const float2 steps =
        kBits == 8 ? Fp8E4M3::decode_pair(codes & 0xffff) : float2{float(codes & 15), float(codes >> 4 & 15)};
    return pack_pair(DType::kBFloat16, fmaf(steps.x, scale, shift), fmaf(steps.y, scale, shift));
  };
  return {pair(0), pair(1), pair(2), pair(3)};
}

// A row has `pieces`, a sequence `rows` and a page `page_rows`. With `tails`, it only zeroes the rest of each
// sequence's last page. That pass runs first, since a longer sequence may share the page.
template <int kBits>
__global__ void __launch_bounds__(kThreads)
    dequantize_rows_kernel(const __grid_constant__ RowCache args, Divisor pieces, Divisor rows,
                           Divisor page_rows, bool tails) {
  const auto [index, piece] = pieces.divide(global_thread());
  auto [sequence, in_sequence] = rows.divide(index);
  if (sequence >= args.batch) return;
  int64_t length = args.lengths[sequence], row = index;
  if (uint64_t(length) > uint64_t(args.sequence_pages) * args.page_tokens)
    args.errors[kLengthOutsideCache] = 1, length = 0;
  if (args.block_table.data) {
    if (tails) in_sequence += length / args.page_tokens * page_rows.value;
    const auto [number, in_page] = page_rows.divide(in_sequence);
    if (number * args.page_tokens >= length || tails == (in_sequence < length * args.heads)) return;
    const int64_t page = args.block_table[sequence * args.sequence_pages + number];
    if (page < 0 || page >= args.tokens / args.page_tokens) {
      args.errors[kPageOutsidePool] = 1;
      return;
    }
    row = page * page_rows.value + in_page;
  }

  const bool exists = in_sequence < length * args.heads;
  const int header = args.qparams[0] ? 0 : args.groups,
            group = small_quotient(piece * args.groups, pieces.value);
  uint32_t words[2][kBits / 4] = {}, scale_and_shift[2] = {};
#pragma unroll
  for (int side = 0; side < 2; ++side) {
    if (!exists) break;
    const auto* source =
        reinterpret_cast<const uint32_t*>(args.rows[side]) + row * (header + pieces.value * kBits / 4);
    scale_and_shift[side] = __ldg(header ? source + group : args.qparams[side] + row);
#pragma unroll
    for (int i = 0; i < kBits / 4; ++i) words[side][i] = __ldg(source + header + piece * (kBits / 4) + i);
  }
#pragma unroll
  for (int side = 0; side < 2; ++side)
    static_cast<uint4*>(args.outputs[side])[row * pieces.value + piece] =
        decode<kBits>(words[side], scale_and_shift[side]);
}

}  // namespace

void dequantize_rows(const RowCache& args, Stream stream) {
  const Divisor pieces(args.head_size / kValues), page_rows(int64_t(args.page_tokens) * args.heads);
  const auto run = [&](const Divisor& rows, bool tails) {
    launch(args.bits == 4 ? dequantize_rows_kernel<4> : dequantize_rows_kernel<8>,
           {ceil_div(args.batch * rows.value * pieces.value, kThreads), kThreads}, stream, args, pieces, rows,
           page_rows, tails);
  };
  if (args.block_table.data) run(page_rows, true);
  run(Divisor(args.sequence_pages * page_rows.value), false);
}

}  // namespace narrowcast
