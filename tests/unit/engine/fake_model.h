/* A model made of hashes. Its next token depends on every earlier one, through both a paged cache and a
 * recurrent state, so a wrong page, slot, seat or position changes its output. */
#pragma once
#include "base/buffer.h"
#include "ops/plan.h"
#include "text/token_guide.h"

/* Tokens below 256 are bytes. Unless biased, the model picks the letters a to p, and now and then FAKE_EOS.
 */
enum { FAKE_EOS = 256, FAKE_POISON = 257 /* the logits after it are not finite */, FAKE_VOCAB = 260 };

typedef struct {
    int32_t length;
    uint64_t paged, state;
    bool poisoned;
    uint32_t seen[FAKE_VOCAB]; /* as in step_tables */
} fake_context;

typedef struct {
    step_sampling sampling;
    const kaon_logit_bias *bias;
    const int32_t *banned;
    const uint32_t *mask; /* or NULL */
} fake_sampler;

/* Set in a cell that a later row's NaN has reached. */
enum { FAKE_TAINTED_CELL = 1 << 16 };

/* What a token leaves in the paged cache, and how the cells before a row are read. */
uint64_t fake_cell(int32_t token, int32_t position);
void fake_read_cell(fake_context *c, uint64_t cell);
/* Runs one row. */
void fake_advance(fake_context *c, int32_t token);
kaon_token fake_score(const fake_context *c, int32_t next);
kaon_token fake_pick(const fake_context *c, const fake_sampler *sampler);

typedef struct {
    kaon_token *scored, *tokens;
    int32_t n_scored, n_tokens;
    kaon_finish finish;
} fake_answer;

/* The request run alone, token by token, with no scheduler, cache or drafts. Stop strings are not applied. */
fake_answer fake_solo_run(const kaon_request *request, int32_t length_limit);
/* Likewise. It frees the guide, which may be NULL. */
fake_answer fake_guided_run(const kaon_request *request, int32_t length_limit, token_guide *guide);
void fake_answer_free(fake_answer *answer);
