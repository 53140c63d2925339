// The kernels of a fused decoder layer. ops/decode has their references, and says what each computes.
// Values are bf16 or fp16, as `dtype` says, and strides count values.
#pragma once

#include <string>

#include "common/gated_activation.h"
#include "common/scale_layout.h"

namespace narrowcast {

constexpr int kMaxExperts = 1024;  // of top_k and dispatch

// x / rms(x) x (weight + offset)
struct Norm {
  const void* weight;  // null for no norm
  float epsilon, offset;
};

// LoRA's second factor, [experts, N, rank].
struct LoraB {
  const void* values;  // null for no adapter
  int64_t expert_stride, row_stride, rank_stride;
  int rank, first_rank;  // where its inputs start in a row of Gemv::lora_inputs
  float scaling;
};

// A weight [experts, N, K], packed or in 16 bits.
struct Matrix {
  const uint8_t* codes;
  const float* scales;
  const void* bias;  // [experts, N], or null
  int n;
  LoraB lora;
};

// Slot s multiplies input row s / per_input by expert ids[s], and adds to output row s / per_output.
struct Routing {
  const int32_t* ids;    // null for dense weights. An id past the last expert gives zeros.
  const float* weights;  // of each slot's result, or null
  int experts, per_input, per_output;
  bool is_ready;  // before this kernel starts, since an earlier one has waited for the ids
};

// output = residual + scale x sigmoid(gate) x result
struct Residual {
  const void* values;  // null for none
  const float* gate;   // [M], or null
  float scale;
};

struct GemvTiling {
  int slices;  // warps that share a slot's K
  int stages;  // of each warp's pipeline
  int tiles;   // of a block
  int tokens;  // of a block
  int min_shared_bytes;
  bool holds_next;  // whether the next kernel starts only once the previous one has ended
};

constexpr int kMaxMatrices = 4;

struct Gemv {
  const void* tokens;  // [rows, K]
  void* output;        // [M, the matrices' outputs side by side]
  DType dtype, output_dtype;
  int m, k, output_n;
  Norm norm;
  Matrix matrices[kMaxMatrices];
  int count;
  bool has_addends;  // whether any has a bias or an adapter
  ScaleLayout scale_layout;
  GatedActivation activation;  // of one matrix's rows, or of a gate's matrix and an up's
  const float* lora_inputs;    // [slots or M, lora_ranks]
  int lora_ranks;
  Routing routing;
  Residual residual;
  GemvTiling tiling;
};

// Rows of heads, of which each has `size` adjacent values.
struct Heads {
  const void* values;
  int64_t token_stride, head_stride;
  int count;
  Norm norm;
};

struct Rotary {
  const void *cos, *sin;  // [tokens, table_width]
  DType dtype;
  int size, table_width;  // zeros for none
  bool interleaved;
};

struct Rope {
  Heads query, key;
  Rotary rotary;
  void* output;  // [tokens, query heads + key heads, size]
  DType dtype;
  int tokens, size;
};

struct RmsNorm {
  const void* input;
  int64_t stride;
  void* output;
  DType dtype;
  int rows, width;
  Norm norm;
};

struct AddResidual {
  Residual residual;
  const void* result;
  void* output;
  DType dtype;
  int rows, width;
};

struct TopK {
  const float* logits;     // [tokens, experts]
  const void* correction;  // [experts], or null
  DType correction_dtype;
  int32_t* ids;
  float* weights;
  int tokens, experts, k, groups, top_groups;
  bool sigmoid, normalizes;
  float scale;
  int first_expert;  // an id counts from this one, and one before it becomes `experts`
};

struct Dispatch {
  RmsNorm tokens;        // whose output has a row for each slot
  const int32_t* ids;    // [tokens, top_k]. One past the last expert is another rank's.
  int32_t* row_of_slot;  // -1 for those
  int32_t* group_sizes;
  int top_k, experts;
};

struct ConvUpdate {
  const void* input;
  int64_t stride;
  const void* weight;  // [channels, width]
  void* state;         // [tokens, channels, width]
  void* output;
  DType dtype;
  int tokens, channels, width;
};

// A column of a matrix, or several adjacent ones.
struct Columns {
  const void* values;
  int64_t stride;
};

struct DeltaRule {
  const void* qkv;  // [tokens, queries, keys and values side by side]
  Columns z, b, a;
  const void *log_decay, *dt_bias;  // [value heads]
  DType log_decay_dtype, dt_bias_dtype;
  Norm norm;
  float* state;  // [tokens, value heads, key size, value size]
  void* output;
  DType dtype;
  int tokens, key_heads, value_heads, key_size, value_size;
};

// The tokens of one prompt in a prefill. Its state is in `row`, and starts as zeros if `position` is 0.
struct alignas(16) Chunk {
  int first, end, row, position;
};

struct Chunks {
  const Chunk* table;
  int count;
};

// In these two, `layer` has the packed tokens, and the states of all rows.
struct ConvPrefill {
  ConvUpdate layer;
  Chunks chunks;
};

struct DeltaRulePrefill {
  DeltaRule layer;
  Chunks chunks;
  float* unnormed;  // scratch of the output's shape
};

// `format` is a weight format's name, or empty for weights in the tokens' type.
void gemv(const std::string& format, const Gemv&, Stream);
void rms_norm(const RmsNorm&, Stream);
void add_residual(const AddResidual&, Stream);
void rope(const Rope&, Stream);
void top_k(const TopK&, Stream);
void dispatch(const Dispatch&, Stream);
void conv_update(const ConvUpdate&, Stream);
void delta_rule(const DeltaRule&, Stream);
void conv_prefill(const ConvPrefill&, Stream);
void delta_rule_prefill(const DeltaRulePrefill&, Stream);

}  // namespace narrowcast
