#include "fake_model.h"

#include "base/memory.h"
#include "ops/step_rules.h"

enum { EOS_ONE_IN = 80, N_LETTERS = 16, FORCING_BIAS = 100 };

uint64_t fake_cell(int32_t token, int32_t position) {
    return mix64((uint64_t)position) << 17 | (uint64_t)token;
}

void fake_read_cell(fake_context *c, uint64_t cell) {
    c->paged = c->paged * 0x100000001b3ULL + cell;
    c->poisoned |= (cell & 0xffff) == FAKE_POISON || cell & FAKE_TAINTED_CELL;
    c->length++;
}

void fake_advance(fake_context *c, int32_t token) {
    fake_read_cell(c, fake_cell(token, c->length));
    c->state = mix64(c->state + (uint64_t)token);
}

kaon_token fake_score(const fake_context *c, int32_t next) {
    float logprob = -unit_float(mix64(c->paged ^ mix64(c->state + (uint64_t)next)));
    return (kaon_token){.token = c->poisoned ? NO_TOKEN : next, .logprob = logprob};
}

static bool is_among(const int32_t *tokens, int32_t n, int32_t token) {
    for (int32_t i = 0; i < n; i++)
        if (tokens[i] == token)
            return true;
    return false;
}

static bool is_banned(const fake_context *c, const fake_sampler *sampler, int32_t token) {
    if (sampler->mask && !(sampler->mask[token / 32] >> (token % 32) & 1))
        return true;
    return c->length < sampler->sampling.banned_until &&
           is_among(sampler->banned, sampler->sampling.n_banned, token);
}

kaon_token fake_pick(const fake_context *c, const fake_sampler *sampler) {
    const step_sampling *s = &sampler->sampling;
    uint64_t hash = c->paged ^ c->state ^ (s->temperature > 0 ? mix64(s->seed) : 0);
    for (int32_t token = 0; has_penalties(s) && token < FAKE_VOCAB; token++)
        hash += (uint64_t)c->seen[token] * (uint64_t)(2 * token + 1);
    for (int32_t i = 0; i < s->n_bias; i++) {
        const kaon_logit_bias *bias = &sampler->bias[i];
        if (bias->bias == FORCING_BIAS && !is_banned(c, sampler, bias->token))
            return fake_score(c, bias->token);
        hash = mix64(hash + (uint64_t)bias->token + (uint64_t)(int64_t)bias->bias);
    }
    for (;;) {
        hash = mix64(hash);
        int32_t token = hash % EOS_ONE_IN == 0 ? FAKE_EOS : 'a' + (int32_t)((hash >> 32) % N_LETTERS);
        if (!is_banned(c, sampler, token))
            return fake_score(c, token);
    }
}

static void read_prompt(fake_context *c, fake_answer *answer, const kaon_request *r) {
    for (int32_t i = 0; i < r->n_prompt; i++) {
        if (i > 0 && r->score_prompt && c->poisoned)
            answer->finish = KAON_FINISH_ERROR;
        else if (i > 0 && r->score_prompt)
            answer->scored[answer->n_scored++] = fake_score(c, r->prompt[i]);
        fake_advance(c, r->prompt[i]);
        c->seen[r->prompt[i]] |= SEEN_IN_PROMPT;
    }
}

static void generate(fake_context *c, fake_answer *answer, const kaon_request *r, int32_t max_tokens,
                     token_guide *guide) {
    token_list stops = {0};
    token_list_append(&stops, r->stop_tokens, r->n_stop_tokens);
    if (!r->ignore_eos)
        token_list_push(&stops, FAKE_EOS);
    fake_sampler sampler = {.sampling = {.seed = r->seed,
                                         .temperature = r->temperature,
                                         .presence_penalty = r->presence_penalty,
                                         .frequency_penalty = r->frequency_penalty,
                                         .repetition_penalty = r->repetition_penalty,
                                         .n_bias = r->n_logit_bias,
                                         .n_banned = stops.n,
                                         .banned_until = r->n_prompt + r->min_tokens},
                            .bias = r->logit_bias,
                            .banned = stops.ids};
    while (answer->finish == KAON_FINISH_LENGTH && answer->n_tokens < max_tokens) {
        uint32_t mask[FAKE_VOCAB];
        sampler.mask = guide && guide->write_masks(guide, mask, NULL, 0) ? mask : NULL;
        kaon_token next = fake_pick(c, &sampler);
        if (next.token == NO_TOKEN) {
            answer->finish = KAON_FINISH_ERROR;
            break;
        }
        answer->tokens[answer->n_tokens++] = next;
        if (is_among(stops.ids, stops.n, next.token))
            answer->finish = KAON_FINISH_STOP;
        fake_advance(c, next.token);
        c->seen[next.token]++;
        if (guide)
            guide->advance(guide, next.token);
    }
    token_list_free(&stops);
}

fake_answer fake_guided_run(const kaon_request *request, int32_t length_limit, token_guide *guide) {
    int32_t max_tokens = request->max_tokens < 0 ? length_limit - request->n_prompt : request->max_tokens;
    fake_answer answer = {.scored = xcalloc((size_t)request->n_prompt, sizeof(kaon_token)),
                          .tokens = xcalloc((size_t)max_tokens + 1, sizeof(kaon_token)),
                          .finish = KAON_FINISH_LENGTH};
    fake_context context = {0};
    read_prompt(&context, &answer, request);
    generate(&context, &answer, request, max_tokens, guide);
    if (guide)
        guide->free(guide);
    return answer;
}

fake_answer fake_solo_run(const kaon_request *request, int32_t length_limit) {
    return fake_guided_run(request, length_limit, NULL);
}

void fake_answer_free(fake_answer *answer) {
    free(answer->scored);
    free(answer->tokens);
}
