/* One request as the scheduler sees it: its tokens, and how far it has been planned. */
#pragma once
#include "base/buffer.h"
#include "cache/cache.h"
#include "text/token_guide.h"

#include <sys/queue.h>

typedef enum {
    SEQ_DETACHED, /* in no queue: new, or with nothing left to plan */
    SEQ_WAITING,
    SEQ_RUNNING, /* it holds a seat, a slot and pages */
    SEQ_ENDING,  /* its last step is in flight, and it has given up its seat */
} sequence_state;

enum { MAX_WISHES = 12 };

typedef struct {
    int32_t position;
    float likelihood; /* as in new_checkpoint */
} checkpoint_wish;

/* The running prefill whose rows a waiting sequence will reuse. */
typedef struct {
    uint64_t admission;
    int32_t seat, rows;
} leader_mark;

/* The load that a waiting sequence needs, and the pages that it will take after that. */
typedef struct {
    uint64_t epoch;
    int32_t n_pages;
} load_mark;

typedef struct sequence {
    void *owner;
    int32_t *tokens; /* the prompt, then the committed output */
    int32_t n_tokens, n_prompt;
    int32_t max_length; /* n_prompt + max_tokens */
    int32_t n_to_score; /* the rows before this one score the token that follows them */
    step_sampling sampling;
    kaon_logit_bias *bias;  /* [sampling.n_bias] */
    token_list stop_tokens; /* banned until min_tokens is reached */
    token_guide *guide;     /* or NULL; freed with the sequence */
    key_chain chain;
    int32_t first_user_at, header_at; /* where the system prompt ends and the reply's header starts, or 0 */
    int32_t n_cached;                 /* prompt tokens that it did not have to run */

    /* The rest belongs to the scheduler, and counts steps in flight as done. */
    sequence_state state;
    TAILQ_ENTRY(sequence) link;
    uint64_t admission; /* the number of its latest, or 0 */
    int32_t seat, slot;
    int32_t *pages, n_pages;
    int32_t n_prefilled; /* since it was last admitted, with its hit */
    int32_t n_scored;    /* survives preemption, so that no score is reported twice */
    bool decoding;
    int32_t n_verified;               /* of its drafts, by the decode being planned */
    int32_t min_pending, max_pending; /* bounds on the tokens that steps in flight will add */

    /* As of the last result. */
    bool has_ended, has_output;
    bool is_tainted; /* it has met a value that is not finite */
    int32_t n_records, drafts[MAX_DRAFTS];
    float confidences[MAX_DRAFTS];

    cache_origin origin;     /* of what it files: its admission, and the step of its newest chunk */
    int32_t n_filed;         /* its first pages belong to the prefix cache */
    cache_entry *last_filed; /* held */
    checkpoint_wish wishes[MAX_WISHES];
    int32_t n_wishes, last_checkpoint;
    leader_mark leader;
    load_mark load;
    int32_t loaded_from, loaded_to; /* the tokens that it asked of the host tier */
} sequence;

/* The most tokens, prompt and output together, that the context and the pool allow one sequence. */
int32_t sequence_length_limit(const step_limits *limits);
/* Refuses, as KAON_TOO_LONG, what could never finish. max_tokens may be -1. */
bool sequence_check_length(const step_limits *limits, int32_t n_prompt, int32_t max_tokens, kaon_error *err);

/* Copies what it needs of a valid request. The seed counts whether or not has_seed is set. */
void sequence_init(sequence *seq, const step_limits *limits, const kaon_request *request,
                   const token_list *eos_tokens);
void sequence_free(sequence *seq);
/* Given the tokens that open a user's and the assistant's turn, or -1. */
void sequence_find_turns(sequence *seq, int32_t user_token, int32_t assistant_token);

/* Whether it asks for neither scores nor tokens. The scheduler takes no such sequence. */
bool sequence_is_empty(const sequence *seq);

static inline bool sequence_generates(const sequence *seq) {
    return seq->max_length > seq->n_prompt;
}

/* The rows of its whole prefill. With nothing to generate, the last token need not run. */
static inline int32_t sequence_prefill_rows(const sequence *seq) {
    return sequence_generates(seq) ? seq->n_tokens : seq->n_to_score;
}

static inline int32_t sequence_rows_left(const sequence *seq) {
    return sequence_prefill_rows(seq) - seq->n_prefilled;
}

static inline bool sequence_is_scoring(const sequence *seq) {
    return seq->n_scored < seq->n_to_score;
}

/* The page that a prefix ends inside, or -1 if it fills its last one. */
static inline int32_t sequence_tail_page(const sequence *seq, int32_t length) {
    return length % PAGE_TOKENS ? seq->pages[length / PAGE_TOKENS] : -1;
}

static inline prefix sequence_prefix(const sequence *seq, int32_t length) {
    return (prefix){&seq->chain, seq->tokens, length};
}
