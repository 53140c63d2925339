// Fetching a layer's routed experts from pinned host memory, through an LRU cache on the GPU.
#pragma once

#include <cstddef>

#include "common/types.h"

namespace narrowcast {

constexpr int kMaxExperts = 2048, kMaxTensors = 4;

// One expert to fetch.
struct Fetch {
  int32_t expert;  // -1 for none
  int32_t slot;    // in the cache, or -1
  int32_t is_hit;  // whether the slot holds it already
};

// A layer's cache. Every slot always holds some expert.
struct CacheState {
  int64_t* counts;     // calls, hits, misses
  int64_t* last_used;  // [experts]: the number of a call
  int64_t* slot_of;    // [experts], or -1
  int experts, slots;
};

// Fills `fetches` [min(ids, experts)] with the experts that `ids` name, and gives them the slots of the least
// recently used.
void plan_fetches(Integers ids, int64_t count, const CacheState&, Fetch* fetches, Stream);

// One tensor of a layer, such as a weight's codes.
struct ExpertTensor {
  const char* host;  // [experts, bytes], pinned
  char* cache;       // [slots, bytes]
  char* target;      // [experts, bytes]
  int64_t bytes;
};

struct ExpertTensors {
  ExpertTensor at[kMaxTensors];
  int count;
};

void run_fetches(const Fetch* fetches, int count, const ExpertTensors&, Stream);

// Pins exactly `bytes`; PyTorch's allocator would round them up to a power of two.
void* allocate_pinned(size_t bytes);
void free_pinned(void*);

}  // namespace narrowcast
