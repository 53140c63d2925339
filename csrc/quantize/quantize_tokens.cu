// Quantizes the tokens of a GEMM. A team of warps takes a token and holds it in registers, four chunks to a
// thread, so that all its loads are in flight at once.
#include <array>

#include "common/ptx/grid.cuh"
#include "common/ptx/memory.cuh"
#include "quantize/chunk.cuh"

namespace narrowcast {
namespace {

constexpr int kMinThreads = 128, kMaxThreads = 1024, kChunks = 4;
static_assert(kMaxThreads * kChunks * kChunkValues == kMaxTokenValues);

// Of a block.
struct Teams {
  int count, threads;
};

using StoredChunk = Vector<uint32_t, kChunkValues / 2>;

// The magnitudes of fp16 are ordered as their bits are, and so as they are when read as bf16.
template <DType kDType>
__device__ float amax_of(const StoredChunk (&chunks)[kChunks]) {
  __nv_bfloat162 largest{};
#pragma unroll
  for (const StoredChunk& chunk : chunks) {
#pragma unroll
    for (const uint32_t& pair : chunk.at)
      largest = __hmax2_nan(largest, __habs2(reinterpret_cast<const __nv_bfloat162&>(pair)));
  }
  const float2 both = unpack_pair(kDType, reinterpret_cast<uint32_t&>(largest));
  return max_or_nan(both.x, both.y);
}

// Of magnitudes, whose bits order them too, with NaN last.
__device__ float token_max(float value, int team, int warps) {
  __shared__ uint32_t of_warp[kMaxThreads / kWarpSize];
  const uint32_t largest = __reduce_max_sync(kWholeWarp, __float_as_uint(value));
  if (lane_id() == 0) of_warp[threadIdx.x / kWarpSize] = largest;
  __syncthreads();
  return __uint_as_float(
      __reduce_max_sync(kWholeWarp, lane_id() < warps ? of_warp[team * warps + lane_id()] : 0));
}

// Stores a warp's codes from `column` on. The eight lanes of a block of 128 are its (a, b), and their pairs
// of codes, in the order (d, c), make an 8x8 matrix that ldmatrix transposes.
__device__ void store_interleaved(uint8_t* row, int column, int columns, const uint32_t (&words)[4]) {
  extern __shared__ uint4 matrices[];
  uint4& own = matrices[threadIdx.x];
  __syncwarp();
  own = {__byte_perm(words[0], words[2], 0x5410), __byte_perm(words[0], words[2], 0x7632),
         __byte_perm(words[1], words[3], 0x5410), __byte_perm(words[1], words[3], 0x7632)};
  __syncwarp();
  uint32_t blocks[4];
  load_matrices_transposed(shared_address(&own), blocks);
  auto* const target = reinterpret_cast<uint32_t*>(row + column) + lane_id();
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (column + i * kInterleave < columns) target[i * kWarpSize] = __byte_perm(blocks[i], 0, 0x3120);
  }
}

template <DType kDType, bool kInterleaved>
__global__ void __launch_bounds__(kMaxThreads)
    tokens_kernel(Quantization args, int tokens, int length, Teams teams) {
  launch_dependent_grid();  // a Linear's GEMM
  const int team = small_quotient(threadIdx.x, teams.threads);
  const int64_t token = blockIdx.x * teams.count + team;
  const int columns = token < tokens ? length : 0, stride = teams.threads * kChunkValues;
  const int first = (threadIdx.x - team * teams.threads) * kChunkValues;

  StoredChunk chunks[kChunks] = {};
  const auto* const source = static_cast<const uint16_t*>(args.values) + token * length + first;
#pragma unroll
  for (int i = 0; i < kChunks; ++i) {
    if (first + i * stride < columns) chunks[i] = *reinterpret_cast<const StoredChunk*>(source + i * stride);
  }
  const float amax = token_max(amax_of<kDType>(chunks), team, teams.threads / kWarpSize);
  const float scale = scale_for<Fp8E4M3>(args, amax);
  if (first == 0 && columns) store_scale<Fp8E4M3>(args, token, scale);

  uint8_t* const row = args.codes + token * (kInterleaved ? round_up(length, kInterleave) : length);
#pragma unroll
  for (int i = 0; i < kChunks; ++i) {
    const int column = first + i * stride, of_warp = column - lane_id() * kChunkValues;
    if (of_warp >= columns) return;
    float values[kChunkValues];
    load_values(chunks + i, kDType, values);
    ChunkCodes<Fp8E4M3> codes;
    encode_nearest<Fp8E4M3>(values, scale, Range::kFits, codes);
    if constexpr (kInterleaved) {
      store_interleaved(row, of_warp, columns, codes.words);
    } else if (column < columns) {
      codes.store(row + column);
    }
  }
}

template <DType kDType>
constexpr std::array kKernels = {tokens_kernel<kDType, false>, tokens_kernel<kDType, true>};

}  // namespace

void quantize_tokens(int tokens, int length, bool interleaved, const Quantization& args, Stream stream) {
  const auto kernels =
      args.dtype == DType::kBFloat16 ? kKernels<DType::kBFloat16> : kKernels<DType::kFloat16>;
  const int team_threads = round_up(ceil_div(length, kChunks * kChunkValues), kWarpSize);
  const Teams teams{ceil_div(kMinThreads, team_threads), team_threads};
  const int threads = teams.count * teams.threads, shared_bytes = interleaved * threads * sizeof(uint4);
  launch(kernels[interleaved], {ceil_div(tokens, teams.count), threads, shared_bytes}, stream, args, tokens,
         length, teams);
}

}  // namespace narrowcast
