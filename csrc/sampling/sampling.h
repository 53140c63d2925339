// Choosing each row's next token from its logits, in two launches and without a sort.
#pragma once

#include "common/types.h"

namespace narrowcast {

// As in ops/sampling/api.py.
constexpr int kChunkTokens = 512, kMaxChunks = 1024;

struct Logits {
  const void* data;
  DType dtype;
  int64_t stride;
  int rows, vocabulary;
};

struct Warpers {
  bool is_greedy;
  float scale;  // log2(e) / temperature
  int top_k;    // 0 for all
  double top_p;
  float min_p;
};

// An array over the rows for each field of SamplingState in ops/sampling/state.py.
struct SamplingState {
  int64_t *seeds, *counts, *min_counts, *is_finished, *tokens;
  double* logprobs;
};

// A chunk's greatest logit, and the sum of its tokens' weights relative to that.
struct alignas(8) Summary {
  float max, sum;
};

struct SamplingProblem {
  Logits logits;
  Warpers warpers;
  SamplingState state;
  const bool* is_eos;  // [vocabulary], aligned to 16 bytes, or null
  bool pads;           // whether a finished row gets the pad token, or goes on
  int64_t pad_token;
  Summary* summaries;  // [rows, chunks]
  int64_t* out;        // [rows]
};

void summarize_chunks(const SamplingProblem&, Stream);
void choose_tokens(const SamplingProblem&, Stream);

}  // namespace narrowcast
