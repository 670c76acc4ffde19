/* The sampler of plan.h, in a few passes over the vocabulary and with no sort. */
#include "ops/cpu/cpu.h"
#include "ops/cpu/simd.h"
#include "ops/select_rules.h"
#include "ops/step_rules.h"

#include <math.h>
#include <string.h>

/* This far below the likeliest, the noise cannot lift a token, and a whole vocabulary of them weighs nothing.
 */
#define NEGLIGIBLE (-40.0f)

typedef struct {
    int32_t token;
    float logit, weight; /* the weight is a probability, over that of the likeliest */
} candidate;

typedef struct {
    candidate *items;
    int32_t count;
} candidate_list;

int64_t sampler_thread_bytes(int32_t vocab_size) {
    return vocab_size * (int64_t)(sizeof(float) + sizeof(candidate));
}

/* Passes over NaN, and reports it. */
static float largest_of(const float *logits, int32_t count, bool *has_nan) {
    vec most = splat(-INFINITY), unordered = splat(0);
    for (int32_t i = 0; i < count; i += LANES) {
        vec v = load_up_to(logits + i, count - i, -INFINITY);
        most = _mm256_max_ps(v, most);
        unordered = _mm256_or_ps(unordered, _mm256_cmp_ps(v, v, _CMP_UNORD_Q));
    }
    *has_nan = _mm256_movemask_ps(unordered) != 0;
    return max_lanes(most);
}

/* 0 if there is none. */
static int32_t first_equal(const float *logits, int32_t count, float value) {
    for (int32_t i = 0; i < count; i += LANES) {
        int equal = _mm256_movemask_ps(
            _mm256_cmp_ps(load_up_to(logits + i, count - i, NAN), splat(value), _CMP_EQ_OQ));
        if (equal)
            return i + __builtin_ctz((unsigned)equal);
    }
    return 0;
}

/* Of exp(logit - largest). A float sum over a whole vocabulary would drop its tail, so runs add up in double.
 */
static float log_total(const float *logits, int32_t count, float largest) {
    enum { RUN = 16 * LANES };
    double total = 0;
    for (int32_t run = 0; run < count; run += RUN) {
        vec sum = splat(0);
        for (int32_t i = run; i < min_int(run + RUN, count); i += LANES)
            sum += exp_lanes(load_up_to(logits + i, count - i, -INFINITY) - splat(largest));
        total += sum_lanes(sum);
    }
    return (float)log(total);
}

/* Leaves logits where the log-probabilities go. */
static void list_likeliest(kaon_logprob *top, int n_top, const float *logits, int32_t count) {
    for (int32_t token = 0; n_top > 0 && token < count; token++) {
        if (token >= n_top && logits[token] <= top[n_top - 1].logprob)
            continue;
        int at = min_int(token, n_top - 1);
        for (; at > 0 && top[at - 1].logprob < logits[token]; at--)
            top[at] = top[at - 1];
        top[at] = (kaon_logprob){token, logits[token]};
    }
    for (int i = count; i < n_top; i++)
        top[i] = (kaon_logprob){0, -INFINITY};
}

static float penalised(float logit, uint32_t seen, const step_sampling *s) {
    uint32_t n_generated = seen & ~SEEN_IN_PROMPT;
    if (seen)
        logit = logit > 0 ? logit / s->repetition_penalty : logit * s->repetition_penalty;
    return n_generated ? logit - s->frequency_penalty * (float)n_generated - s->presence_penalty : logit;
}

static void apply_penalties(float *logits, const step_tables *t, const step_seq *seq, int32_t row) {
    const uint32_t *seen = seen_by(t, seq);
    const int32_t *drafts = t->step.tokens + seq->first_row + 1;
    int n_drafts = is_decode(seq) ? row - seq->first_row : 0;
    float drafted[MAX_DRAFTS];
    for (int i = 0; i < n_drafts; i++) {
        uint32_t count = seen[drafts[i]];
        for (int j = 0; j < n_drafts; j++)
            count += drafts[j] == drafts[i];
        drafted[i] = penalised(logits[drafts[i]], count, &seq->sampling);
    }
    for (int32_t token = 0; token < t->vocab_size; token++)
        if (seen[token])
            logits[token] = penalised(logits[token], seen[token], &seq->sampling);
    for (int i = 0; i < n_drafts; i++)
        logits[drafts[i]] = drafted[i];
}

static void adjust_logits(float *logits, const step_tables *t, const step_seq *seq, int32_t row) {
    const step_sampling *s = &seq->sampling;
    const int32_t *words = t->step.words;
    for (int i = 0; i < s->n_bias; i++) {
        float bias;
        memcpy(&bias, &words[s->bias_at + 2 * i + 1], sizeof bias);
        logits[words[s->bias_at + 2 * i]] += bias;
    }
    for (int i = 0; i < s->n_banned && t->step.positions[row] + 1 < s->banned_until; i++)
        logits[words[s->banned_at + i]] = -INFINITY;
    const uint32_t *mask = token_mask(t, seq, row);
    for (int32_t token = 0; mask && token < t->vocab_size; token++)
        logits[token] = mask_allows(mask, token) ? logits[token] : -INFINITY;
    if (has_penalties(s))
        apply_penalties(logits, t, seq, row);
}

/* The tokens that pass min-p, in the order of their ids. */
static void list_candidates(candidate_list *list, const float *logits, int32_t count, float largest,
                            const step_sampling *s) {
    vec lowest = splat(s->min_p > 0 ? fmaxf(logf(s->min_p), NEGLIGIBLE) : NEGLIGIBLE);
    for (int32_t i = 0; i < count; i += LANES) {
        vec scaled = (load_up_to(logits + i, count - i, -INFINITY) - splat(largest)) / splat(s->temperature);
        unsigned passed = (unsigned)_mm256_movemask_ps(_mm256_cmp_ps(scaled, lowest, _CMP_GE_OQ));
        if (!passed)
            continue;
        float weights[LANES];
        store(weights, exp_lanes(scaled));
        for (; passed; passed &= passed - 1) {
            int lane = __builtin_ctz(passed);
            list->items[list->count++] = (candidate){i + lane, logits[i + lane], weights[lane]};
        }
    }
}

/* Grows with the logit. Adding 0 makes -0 tie with 0. */
static uint32_t rank_key(float logit) {
    return score_order(logit + 0.0f);
}

/* Keeps the likeliest candidates until their count, or their weight, reaches `wanted`, and all that tie with
 * the last. That one's key is found a digit at a time, from the top. */
static void keep_likeliest(candidate_list *list, double wanted, bool by_weight) {
    enum { DIGIT_BITS = 11, DIGITS = 1 << DIGIT_BITS };
    uint64_t prefix = 0;
    for (int shift = 2 * DIGIT_BITS; shift >= 0; shift -= DIGIT_BITS) {
        double amounts[DIGITS] = {0};
        int32_t n_left = 0;
        for (int32_t i = 0; i < list->count; i++) {
            uint64_t key = rank_key(list->items[i].logit) >> shift;
            if (key >> DIGIT_BITS == prefix)
                amounts[key % DIGITS] += by_weight ? list->items[i].weight : 1;
        }
        int digit = DIGITS - 1;
        for (; digit > 0 && (amounts[digit] == 0 || amounts[digit] < wanted); digit--)
            wanted -= amounts[digit];
        prefix = prefix << DIGIT_BITS | (uint64_t)digit;
        for (int32_t i = 0; i < list->count; i++) {
            list->items[n_left] = list->items[i];
            n_left += rank_key(list->items[i].logit) >> shift >= prefix;
        }
        list->count = n_left;
    }
}

static int32_t draw(const candidate_list *list, float largest, const step_sampling *s, int32_t position) {
    int32_t winner = NO_TOKEN;
    float best = -INFINITY, reach = INFINITY;
    for (const candidate *c = list->items; c < list->items + list->count; c++) {
        float noise = sampling_noise(s->seed, position, c->token);
        /* To win, -log(noise) must be under weight / exp(best), and 1 - noise is less still. */
        if (1 - noise > c->weight * reach)
            continue;
        float score = (c->logit - largest) / s->temperature - logf(-logf(noise));
        if (score > best) {
            winner = c->token;
            best = score;
            reach = 1.001f * expf(-best);
        }
    }
    return winner;
}

static int32_t pick_token(const float *raw, const step_tables *t, const step_seq *seq, int32_t row,
                          float *scratch) {
    const step_sampling *s = &seq->sampling;
    const float *logits = raw;
    if (s->n_bias || s->n_banned || s->n_masks || has_penalties(s)) {
        logits = memcpy(scratch, raw, (size_t)t->vocab_size * sizeof *raw);
        adjust_logits(scratch, t, seq, row);
    }
    bool has_nan;
    float largest = largest_of(logits, t->vocab_size, &has_nan);
    if (!isfinite(largest))
        return NO_TOKEN;
    if (s->temperature == 0)
        return first_equal(logits, t->vocab_size, largest);

    candidate_list list = {(candidate *)(scratch + t->vocab_size), 0};
    list_candidates(&list, logits, t->vocab_size, largest, s);
    if (s->top_k > 0 && s->top_k < list.count)
        keep_likeliest(&list, s->top_k, false);
    if (s->top_p < 1) {
        double total = 0;
        for (int32_t i = 0; i < list.count; i++)
            total += list.items[i].weight;
        keep_likeliest(&list, s->top_p * total, true);
    }
    return draw(&list, largest, s, t->step.positions[row]);
}

typedef struct {
    const cpu_device *cpu;
    const step_tables *tables;
    activation *logits;
    int32_t *tokens;
} sample_job;

static void sample_output(const void *context, int output, int thread) {
    const sample_job *job = context;
    const step_tables *t = job->tables;
    int32_t row = t->step.output_rows[output];
    const step_seq *seq = seq_of_row(&t->step, row);
    const float *logits = row_of(job->logits, output);
    kaon_token *out = &t->outputs[output];
    *out = (kaon_token){0};
    if (seq->seat < 0)
        return;
    bool has_nan;
    float largest = largest_of(logits, t->vocab_size, &has_nan);
    if (has_nan || !isfinite(largest)) {
        out->token = NO_TOKEN;
        return;
    }
    out->token = known_next_token(&t->step, seq, row);
    if (out->token == NO_TOKEN)
        out->token = pick_token(logits, t, seq, row, scratch_of_thread(job->cpu, thread));
    int n_top = seq->sampling.top_logprobs;
    if (n_top < 0 || out->token == NO_TOKEN)
        return;
    float total = log_total(logits, t->vocab_size, largest);
    out->logprob = logits[out->token] - largest - total;
    list_likeliest(out->top, n_top, logits, t->vocab_size);
    for (int i = 0; i < n_top; i++)
        out->top[i].logprob = out->top[i].logprob - largest - total;
}

void cpu_sample(device *d, const step_tables *t, activation *logits) {
    parallel_for(d, t->step.n_outputs, sample_output,
                 &(sample_job){.cpu = as_cpu(d), .tables = t, .logits = logits});
    cpu_op_done(d, "sample");
}

static void argmax_row(const void *context, int row, int thread) {
    (void)thread;
    const sample_job *job = context;
    const float *logits = row_of(job->logits, row);
    bool has_nan;
    job->tokens[row] =
        first_equal(logits, job->logits->width, largest_of(logits, job->logits->width, &has_nan));
}

void cpu_argmax(device *d, int32_t *tokens, activation *logits, int32_t n_rows) {
    parallel_for(d, n_rows, argmax_row, &(sample_job){.logits = logits, .tokens = tokens});
    cpu_op_done(d, "argmax");
}
