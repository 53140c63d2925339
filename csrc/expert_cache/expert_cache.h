#pragma once

#include <cstddef>

#include "common/types.h"

namespace narrowcast {

constexpr int kMostExperts = 2048, kMostParts = 4;

// One expert to fetch.
struct Errand {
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

// Fills `errands` [min(ids, experts)] with the experts that `ids` name, which replace the least recently
// used.
void plan_errands(Integers ids, int64_t count, const CacheState&, Errand* errands, Stream);

// One tensor of a layer, such as a weight's codes.
struct Part {
  const char* host;  // [experts, bytes], pinned
  char* cache;       // [slots, bytes]
  char* target;      // [experts, bytes]
  int64_t bytes;
};

struct Parts {
  Part at[kMostParts];
  int count;
};

void run_errands(const Errand* errands, int count, const Parts&, Stream);

// PyTorch's allocator would round the size up to a power of two.
void* allocate_pinned(size_t bytes);
void free_pinned(void*);

}  // namespace narrowcast
