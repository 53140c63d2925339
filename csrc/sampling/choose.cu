// The second launch: a block to a row. It finds the least token that top-k, top-p and min-p keep, and draws
// by inverting the cumulative distribution in the vocabulary's order: first a chunk, then a token in it.
// Bound by latency, unless thousands of tokens are kept.
#include "common/launch_early.cuh"
#include "sampling/candidates.cuh"

namespace narrowcast {
namespace {

// Number `index` of the SplitMix64 stream that starts at `seed`.
__device__ uint64_t random_bits(uint64_t seed, uint64_t index) {
  uint64_t bits = seed + (index + 1) * 0x9e3779b97f4a7c15;
  bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
  return bits ^ bits >> 31;
}

// Applies the warpers. `chunks` is the scan of the chunks' weights, before and after.
template <typename T>
__device__ Prefix truncate(Candidates<T>& kept, const Warpers& warpers, float chunk_max, Prefix chunks) {
  // k chunks hold at least k tokens, so the k-th of their maxima rules out nearly all of the row.
  if (warpers.top_k && warpers.top_k <= __syncthreads_count(chunk_max > -INFINITY)) {
    Candidates<T> maxima = kept;
    maxima.are_held = true, maxima.held = key_of(chunk_max, threadIdx.x);
    kept.drop_below(key_of(logit_of(select(maxima, Measure::kCount, warpers.top_k - 1))));
  }
  // A whole vocabulary of tokens this light would not make up what top-p leaves out.
  const auto drop_tail = [&] {
    kept.drop_lighter(float(1 - warpers.top_p) * (chunks.total / kUnitMass) / (2 * kept.row.size));
  };
  bool cuts_top_p = warpers.top_p < 1;
  if (cuts_top_p && !warpers.top_k) drop_tail();
  if (cuts_top_p || warpers.top_k) kept.gather();
  if (warpers.top_k) kept.drop_below(key_of(logit_of(select(kept, Measure::kCount, warpers.top_k - 1))));

  // The rest is weighed once if top-p needs top-k's total, and once at the end.
#pragma unroll 1
  for (bool has_total = !warpers.top_k;; has_total = true) {
    if (cuts_top_p && has_total) {
      const Mass needed = ceil(warpers.top_p * chunks.total);
      kept.drop_below(select(kept, Measure::kWeight, needed ? needed - 1 : 0));
      cuts_top_p = false;
    }
    if (!cuts_top_p && warpers.min_p > 0) kept.drop_lighter(warpers.min_p);
    chunks = scan(kept.weigh_chunks());
    if (!cuts_top_p) return chunks;
  }
}

template <typename T>
__global__ void __launch_bounds__(kThreads) choose_kernel(SamplingProblem problem) {
  wait_for_previous_grid();
  const auto& [logits, params, is_eos, states, summaries, out, mailbox] = problem;
  const auto& [warpers, pad_token, pads] = *params;
  const int index = blockIdx.x, thread = threadIdx.x;
  const Row<T> row(problem, index);
  const Summary chunk =
      thread < row.chunks() ? summaries[int64_t(index) * row.chunks() + thread] : Summary{-INFINITY, 0};
  const bool was_finished = states[index].is_finished, is_odd_turn = mailbox.slots && *mailbox.turn % 2;
  const uint64_t random = random_bits(states[index].seed, states[index].count);
  const auto record = [&](int64_t token, float logprob, bool is_finished) {
    const RowState& old = states[index];
    const RowState state{old.seed, old.count + 1, old.min_count, is_finished, token, logprob};
    states[index] = state, out[index] = token;
    if (mailbox.slots) mailbox.slots[is_odd_turn * mailbox.capacity + index] = state;
  };
  shared.chunk_max[thread] = chunk.max;
  const float max = block_max(chunk.max);
  if (was_finished && pads) {
    if (thread == 0) record(pad_token, 0, true);
    return;
  }

  Candidates<T> kept{row, max, warpers.scale, {key_of(-FLT_MAX), key_of(max, kLastToken)}};
  const bool is_valid = isfinite(max), draws = is_valid && !warpers.is_greedy;
  Prefix chunks = scan(is_valid ? __float2ull_rn(chunk.sum * kept.weight(chunk.max)) : 0);
  if (draws && (warpers.top_k || warpers.top_p < 1 || warpers.min_p > 0)) {
    chunks = truncate(kept, warpers, chunk.max, chunks);
  }

  // Without a draw, the token is the first NaN or else the first maximum, as in torch.argmax.
  const auto is_max = [&](float logit) { return logit == max || isnan(logit); };
  const Found found =
      find(draws ? chunks : scan(is_max(chunk.max)), draws ? __umul64hi(random, chunks.total) : 0);
  const int token = found.thread * kChunkTokens + thread % kChunkTokens;
  const float logit = row[token];
  const bool ends = token < row.size && is_eos[token];
  // Rounded up, so that a chunk with any weight has a token with some.
  const Mass weight = kept.range.has(key_of(logit, token)) ? __float2ull_ru(kept.weight(logit)) : 0;
  if (scan(thread >= kChunkTokens ? 0 : draws ? weight : is_max(logit)).passes(found.rest)) {
    const float log2_probability = (logit - max) * warpers.scale - log2f(chunks.total / kUnitMass);
    record(token, is_valid ? log2_probability * float(M_LN2) : NAN, was_finished || ends);
  }
}

}  // namespace

void choose_tokens(const SamplingProblem& problem, Stream stream) {
  with_dtype(problem.logits.dtype, [&]<typename T>(T) {
    launch_early(choose_kernel<T>, {problem.logits.rows, kThreads}, stream, problem);
  });
}

}  // namespace narrowcast
