// The tokens that may still be chosen, and the search for where top-k or top-p cuts them off. Up to 1024 are
// held in registers. More are read from the row in each pass, which skips the chunks whose maximum is too
// low.
#pragma once

#include "sampling/block.cuh"

namespace narrowcast {

enum class Measure { kCount, kWeight };

template <typename T>
struct Candidates {
  Row<T> row;
  float max, scale;
  Range range;
  bool are_held = false;
  Key held = kNoKey;  // this thread's, which may have left the range since

  __device__ float weight(float logit) const { return weight_of(logit, max, scale) * kUnitMass; }

  __device__ Mass mass(float logit, Measure measure) const {
    return measure == Measure::kCount ? 1 : __float2ull_rn(weight(logit));
  }

  // Drops the tokens whose weight is under this share of the greatest.
  __device__ void drop_lighter(float share) { drop_below(key_of(__fadd_ru(max, log2f(share) / scale))); }

  __device__ void drop_below(Key key) { range.low = key > range.low ? key : range.low; }

  // Calls visit(first token, logits) for this lane's part of each chunk that reaches the range.
  template <typename Visit>
  __device__ void for_each_chunk(Visit visit) const {
    for (int chunk = threadIdx.x / kWarpSize; chunk < row.chunks(); chunk += kWarps) {
      if (shared.chunk_max[chunk] < logit_of(range.low)) continue;
      const int first = chunk * kChunkTokens + lane_id() * kLaneTokens;
      float logits[kLaneTokens];
      row.load(first, logits);
      if (!visit(first, logits)) return;
    }
  }

  // Calls visit(key) for each candidate, until it returns false. It is made for a range that few are in.
  template <typename Visit>
  __device__ void for_each(Visit visit) const {
    if (are_held) {
      if (range.has(held)) visit(held);
      return;
    }
    const float low = logit_of(range.low), high = logit_of(range.high);
    for_each_chunk([&](int first, const float (&logits)[kLaneTokens]) {
      uint32_t near = 0;
#pragma unroll
      for (int i = 0; i < kLaneTokens; ++i) near |= (low <= logits[i] && logits[i] <= high) << i;
      for (; near; near &= near - 1) {
        const int token = first + __ffs(near) - 1;
        if (const Key key = key_of(row[token], token); range.has(key) && !visit(key)) break;
      }
      return !__any_sync(kWholeWarp, near);
    });
  }

  // Lists the candidates in any order, and holds them if they fit. Returns their number, or one too large.
  __device__ int gather() {
    if (threadIdx.x == 0) shared.listed = 0;
    __syncthreads();
    for_each([&](Key key) {
      const int slot = atomicAdd(&shared.listed, 1);
      if (slot < kThreads) shared.list[slot] = key;
      return slot < kThreads;
    });
    __syncthreads();
    const int count = shared.listed;
    are_held = count <= kThreads;
    held = threadIdx.x < count ? shared.list[threadIdx.x] : kNoKey;
    __syncthreads();
    return count;
  }

  // The weight of the candidates in this thread's chunk. The range must reach up to the maximum.
  __device__ Mass weigh_chunks() const {
    return histogram([&] {
      if (are_held) {
        if (range.has(held))
          add_to_bin(token_of(held) / kChunkTokens, mass(logit_of(held), Measure::kWeight));
        return;
      }
      const float low = logit_of(range.low), above = logit_of(range.low + kLastToken + 1);
      for_each_chunk([&](int first, const float (&logits)[kLaneTokens]) {
        const int first_tie = token_of(range.low) - first;
        float sum = 0;
#pragma unroll
        for (int i = 0; i < kLaneTokens; ++i) {
          if (logits[i] >= (i < first_tie ? above : low)) sum += weight_of(logits[i], max, scale);
        }
        sum = sum_over_lanes(sum);
        if (lane_id() == 0) add_to_bin(first / kChunkTokens, __float2ull_rn(sum * kUnitMass));
        return true;
      });
    });
  }
};

// Keeps the bin in which the running sum passes `target`, and returns what is left of that.
template <typename T, typename Bins, typename Fill>
__device__ Mass narrow(Candidates<T>& candidates, const Bins& bins, Mass target, Fill fill) {
  const Found found = find(scan(histogram(fill)), target);
  candidates.range = bins.range(found.thread);
  return found.rest;
}

// The range must not part equal logits.
template <typename T>
__device__ Mass narrow_by_logit(Candidates<T>& candidates, Measure measure, Mass target) {
  const LinearBins bins(candidates.range);
  const float low = logit_of(candidates.range.low);
  const auto add = [&](float logit) {
    if (logit >= low) add_to_bin(bins.of(logit), candidates.mass(logit, measure));
  };
  return narrow(candidates, bins, target, [&] {
    if (!candidates.are_held) {
      candidates.for_each_chunk([&](int, const float (&logits)[kLaneTokens]) {
#pragma unroll
        for (float logit : logits) add(logit);
        return true;
      });
    } else if (candidates.held != kNoKey) {
      add(logit_of(candidates.held));
    }
  });
}

template <typename T>
__device__ Mass narrow_by_key(Candidates<T>& candidates, Measure measure, Mass target) {
  const RadixBins bins(candidates.range);
  return narrow(candidates, bins, target, [&] {
    candidates.for_each([&](Key key) {
      add_to_bin(bins.of(key), candidates.mass(logit_of(key), measure));
      return true;
    });
  });
}

// Ends a search among the few that were just gathered. A team of lanes adds up what comes before each.
template <typename T>
__device__ Key rank(const Candidates<T>& candidates, int count, Measure measure, Mass target) {
  constexpr int kTeam = kThreads / kMaxRanked;
  if (threadIdx.x < count) shared.masses[threadIdx.x] = candidates.mass(logit_of(candidates.held), measure);
  __syncthreads();
  const int own = threadIdx.x / kTeam;
  Mass before = 0, total = 0;
  for (int other = threadIdx.x % kTeam; own < count && other < count; other += kTeam) {
    total += shared.masses[other];
    if (shared.list[other] > shared.list[own]) before += shared.masses[other];
  }
  const Prefix prefix{sum_over_lanes(before, kTeam), own < count ? shared.masses[own] : 0,
                      sum_over_lanes(total, kTeam)};
  if (threadIdx.x % kTeam == 0 && prefix.passes(target)) shared.selected = shared.list[own];
  __syncthreads();
  return shared.selected;
}

// The candidate at which the running sum, from the likeliest down, passes `target`; or else the last one.
// Not inlined: a decode step evicts the code from every cache, so its length is most of the time.
template <typename T>
__device__ __noinline__ Key select(Candidates<T> candidates, Measure measure, Mass target) {
  for (bool is_first = true;; is_first = false) {
    if (candidates.are_held || !is_first) {  // or the caller has tried already
      const int count = candidates.gather();
      if (count <= kMaxRanked) return rank(candidates, count, measure, target);
    }
    target =
        is_first ? narrow_by_logit(candidates, measure, target) : narrow_by_key(candidates, measure, target);
  }
}

}  // namespace narrowcast
