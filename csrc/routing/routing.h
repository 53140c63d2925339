#pragma once

#include "common/types.h"

namespace narrowcast {

// ends[g] = the row at which group g ends, never past `rows`.
void group_ends(Integers sizes, int groups, int rows, int32_t* ends, FaultFlags faults, Stream);

// A slot is one of a token's choices of expert. Sorted by expert, stably, each slot becomes a row.
struct Routes {
  int32_t* group_sizes;   // [experts]
  int32_t* token_of_row;  // [slots]; the slots of other ranks' experts come last
  int32_t* row_of_slot;   // [slots]; -1 for another rank's expert
};

void sort_by_expert(Integers expert_ids, int slots, int top_k, int experts, const Routes&, FaultFlags,
                    Stream);

// output[t] = the sum over the slots s of token t of weights[s] * rows[row_of_slot[s]].
struct Combination {
  const void* rows;
  void* output;
  DType dtype;  // of both
  const int32_t* row_of_slot;
  const void* weights;
  DType weights_dtype;
  int tokens, top_k, width;
};

void combine(const Combination&, Stream);

}  // namespace narrowcast
