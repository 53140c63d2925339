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

// As packed by SamplingParams in ops/sampling/state.py.
struct SamplingParams {
  Warpers warpers;
  int64_t pad_token;
  bool pads;  // whether a finished row gets the pad token, or goes on
};

// A row of SamplingState in ops/sampling/state.py.
struct alignas(16) RowState {
  int64_t seed, count, min_count, is_finished, token;
  double logprob;
};

// Where a call leaves a copy of the rows' new states: in the slot `turn % 2` of pinned host memory.
struct Mailbox {
  RowState* slots;  // [2, capacity], or null
  int capacity;
  const int64_t* turn;
};

// A chunk's greatest logit, and the sum of its tokens' weights relative to that.
struct alignas(8) Summary {
  float max, sum;
};

struct SamplingProblem {
  Logits logits;
  const SamplingParams* params;
  const bool* is_eos;  // [vocabulary], aligned to 16 bytes
  RowState* states;    // [rows]
  Summary* summaries;  // [rows, chunks]
  int64_t* out;        // [rows]
  Mailbox mailbox;
};

void summarize_chunks(const SamplingProblem&, Stream);
void choose_tokens(const SamplingProblem&, Stream);

}  // namespace narrowcast
