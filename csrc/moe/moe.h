// The kernels around an MoE layer's GEMMs: sort, permute, gated activation and combine, and their gradients.
#pragma once

#include "common/gated_activation.h"

namespace narrowcast {

// ends[g] = the row at which group g ends, never past `rows`.
void group_ends(Integers sizes, int groups, int rows, int32_t* ends, ErrorFlags errors, Stream);

// Zeroes the rows from `*end` on. Rows are 16-byte aligned.
void zero_trailing_rows(void* matrix, int rows, int64_t row_bytes, const int32_t* end, Stream);

// A slot is one of a token's choices of expert. Sorted by expert, stably, each slot becomes a row.
struct Routes {
  int32_t* group_sizes;   // [experts]
  int32_t* token_of_row;  // [slots]; the slots of other ranks' experts come last
  int32_t* row_of_slot;   // [slots]; -1 for another rank's expert
};

void sort_by_expert(Integers expert_ids, int slots, int top_k, int experts, const Routes&, ErrorFlags,
                    Stream);

// Copies each token to the rows of its slots. The rows of other ranks' slots are left as they were.
struct PermuteArgs {
  const void* values;
  const float* scales;
  void* row_values;  // 16-byte aligned
  float* row_scales;
  const int32_t* row_of_slot;
  int tokens, top_k;
  int64_t token_bytes;
  int scales_per_token;  // at most one to 16 bytes
};

void permute(const PermuteArgs&, Stream);

constexpr int kMaxPermutedColumns = 49152;  // a row must fit the shared memory of any card

// The matrices hold 16-bit values, and all three are 16-byte aligned. K is a multiple of 8.
struct PermuteColumnsArgs {
  const void* input;    // [M, K], or with a `top_k`, [M / top_k, K]
  void* output;         // [M, K]
  const int32_t* perm;  // [groups, K]
  Integers routing;     // the group sizes, or with a `top_k` each row's group; without data, one group
  int top_k, groups, m, k;
  ErrorFlags errors;
};

void permute_columns(const PermuteColumnsArgs&, Stream);

// output[t] = residual[t] + scale x the sum over the slots s of token t of weights[s] * rows[row_of_slot[s]].
struct CombineArgs {
  const void* rows;
  void* output;
  DType dtype;  // of both
  Integers row_of_slot;
  int unsorted_experts;  // if not zero, each slot is its own row, and `row_of_slot` holds the expert ids
  const void* weights;
  DType weights_dtype;
  int tokens, top_k, width;
  const void* residual;  // like the output, and 16-byte aligned; or null, and then there is no scale
  float scale;
};

void combine(const CombineArgs&, Stream);

// The width is a multiple of 8, and the matrices are 16-byte aligned. Rows of no slot are left as they were.
struct CombineGradientsArgs {
  const void *grad_output, *rows;
  const int32_t* row_of_slot;
  const void* weights;
  void *grad_rows, *grad_weights;
  DType dtype, weights_dtype;
  int tokens, top_k, width;
};

void combine_gradients(const CombineGradientsArgs&, Stream);

// N is a multiple of 16, and the matrices are 16-byte aligned.
struct ActivationArgs {
  const void* gate_up;   // [M, N]
  const void* gradient;  // of the activation's output, or null
  void* output;          // [M, N / 2]; or given a gradient, that of `gate_up`
  DType dtype;
  int m, n;
  GatedActivation activation;
};

void gated_activation(const ActivationArgs&, Stream);

}  // namespace narrowcast
