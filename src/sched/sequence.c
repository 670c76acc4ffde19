#include "sched/sequence.h"

#include "base/memory.h"
#include "base/numbers.h"
#include "sched/slack.h"

/* Dividing logits by less than this could overflow them, and would pick the likeliest token anyway. */
static const float LOWEST_TEMPERATURE = 1e-5f;

int32_t sequence_length_limit(const step_limits *limits) {
    int64_t n_pages = limits->n_pages - (int64_t)limits->slot_pages * max_int(limits->n_slots, 1);
    return (int32_t)min_i64(limits->max_model_len, n_pages * PAGE_TOKENS - slack_tokens(limits));
}

/* Clients recognise an overflow by these words. */
#define TOO_LONG "This model's maximum context length is %d tokens; the prompt has %d."

bool sequence_check_length(const step_limits *limits, int32_t n_prompt, int32_t max_tokens, kaon_error *err) {
    int32_t limit = sequence_length_limit(limits);
    if (n_prompt > limit)
        return refuse_as(err, KAON_TOO_LONG, "prompt", TOO_LONG, limit, n_prompt);
    if (n_prompt == limit && max_tokens != 0)
        return refuse_as(err, KAON_TOO_LONG, "prompt", TOO_LONG " That leaves no room for a reply.", limit,
                         n_prompt);
    if (max_tokens > limit - n_prompt)
        return refuse_as(err, KAON_TOO_LONG, "max_tokens",
                         TOO_LONG " That leaves room for %d more, and max_tokens is %d.", limit, n_prompt,
                         limit - n_prompt, max_tokens);
    return true;
}

static step_sampling sampling_of(const kaon_request *request, int32_t vocab_size) {
    return (step_sampling){
        .seed = request->seed,
        .temperature = request->temperature < LOWEST_TEMPERATURE ? 0 : request->temperature,
        .top_p = request->top_p,
        .min_p = request->min_p,
        .presence_penalty = request->presence_penalty,
        .frequency_penalty = request->frequency_penalty,
        .repetition_penalty = request->repetition_penalty,
        .top_k = request->top_k > 0 && request->top_k < vocab_size ? request->top_k : 0,
        .top_logprobs = request->top_logprobs,
        .n_bias = request->n_logit_bias,
        .banned_until = request->n_prompt + request->min_tokens,
    };
}

void sequence_init(sequence *seq, const step_limits *limits, const kaon_request *request,
                   const token_list *eos_tokens) {
    int32_t n_prompt = request->n_prompt;
    *seq = (sequence){
        .tokens = xmemdup(request->prompt, (size_t)n_prompt * sizeof *seq->tokens),
        .n_tokens = n_prompt,
        .n_prompt = n_prompt,
        .max_length =
            request->max_tokens < 0 ? sequence_length_limit(limits) : n_prompt + request->max_tokens,
        .n_to_score = request->score_prompt ? n_prompt - 1 : 0,
        .sampling = sampling_of(request, limits->vocab_size),
    };
    if (request->n_logit_bias)
        seq->bias = xmemdup(request->logit_bias, (size_t)request->n_logit_bias * sizeof *seq->bias);
    token_list_append(&seq->stop_tokens, request->stop_tokens, request->n_stop_tokens);
    if (!request->ignore_eos)
        token_list_append(&seq->stop_tokens, eos_tokens->ids, eos_tokens->n);
    if (!limits->prefix_caching)
        return;
    seq->chain = key_chain_new(request->cache_salt, limits->n_drafts > 0);
    key_chain_reserve(&seq->chain, n_prompt);
    key_chain_extend(&seq->chain, seq->tokens, n_prompt);
}

void sequence_free(sequence *seq) {
    free(seq->tokens);
    free(seq->bias);
    free(seq->pages);
    key_chain_free(&seq->chain);
    if (seq->guide)
        seq->guide->free(seq->guide);
    token_list_free(&seq->stop_tokens);
}

void sequence_find_turns(sequence *seq, int32_t user_token, int32_t assistant_token) {
    for (int32_t i = seq->n_prompt - 1; i > 0 && !seq->header_at; i--)
        seq->header_at = seq->tokens[i] == assistant_token ? i : 0;
    for (int32_t i = 1; i < seq->header_at && !seq->first_user_at; i++)
        seq->first_user_at = seq->tokens[i] == user_token ? i : 0;
}

bool sequence_is_empty(const sequence *seq) {
    return sequence_prefill_rows(seq) == 0;
}
