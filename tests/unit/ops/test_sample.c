/* sample and argmax against a sampler that sorts and works in FP64. */
#include "harness.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum {
    MAX_SEQS = 256,
    POSITION = 100,
    LARGE_VOCAB = 248320,
    MASKS_AT = 63,
    N_MASKS = 3,
    MAX_WORDS = MASKS_AT + N_MASKS * LARGE_VOCAB / 32
};

static const step_sampling plain = {
    .temperature = 1, .top_p = 1, .repetition_penalty = 1, .top_logprobs = -1};

/* Sequences that share one row of logits, one table of seen tokens and the same drafts. */
typedef struct {
    int32_t vocab_size, n_seqs;
    float *logits;
    uint32_t *seen;
    step_seq seqs[MAX_SEQS];
    int32_t words[MAX_WORDS], drafts[MAX_DRAFTS];
    kaon_token outputs[MAX_SEQS];
} scene;

static device *d;

/* Bell-shaped, with a deviation of `spread`. With a `step`, many tie. */
static scene *scene_new(int32_t vocab_size, float spread, float step) {
    scene *s = calloc(1, sizeof *s);
    s->vocab_size = vocab_size;
    s->seen = calloc((size_t)vocab_size, sizeof *s->seen);
    s->logits = random_floats((uint64_t)vocab_size, 3 * (int64_t)vocab_size, 0, spread);
    for (int32_t i = 0; i < vocab_size; i++) {
        float logit = s->logits[i] + s->logits[vocab_size + i] + s->logits[2 * vocab_size + i];
        s->logits[i] = step > 0 ? step * roundf(logit / step) : logit;
    }
    return s;
}

static void scene_free(scene *s) {
    free(s->logits);
    free(s->seen);
    free(s);
}

static step_seq *add_decode(scene *s, step_sampling sampling, uint64_t seed, int32_t n_rows) {
    sampling.seed = seed;
    s->seqs[s->n_seqs] =
        (step_seq){.n_rows = n_rows, .position = POSITION, .tokens_at = -1, .sampling = sampling};
    return &s->seqs[s->n_seqs++];
}

static void run_scene(scene *s) {
    step_tables t = {.step = harness_batch(d, s->seqs, s->n_seqs, s->words, MAX_WORDS),
                     .vocab_size = s->vocab_size};
    for (const step_seq *seq = s->seqs; seq < s->seqs + t.step.n_decodes; seq++)
        if (seq->n_rows > 1)
            d->ops->copy(d, t.step.tokens + seq->first_row + 1, s->drafts,
                         (seq->n_rows - 1) * (int64_t)sizeof(int32_t));
    size_t row_bytes = sizeof(float) * (size_t)s->vocab_size;
    char *rows = malloc(row_bytes * (size_t)t.step.n_outputs);
    for (size_t i = 0; i < (size_t)t.step.n_outputs; i++)
        memcpy(rows + i * row_bytes, s->logits, row_bytes);
    t.seen = to_device(d, s->seen, s->vocab_size * (int64_t)sizeof *s->seen);
    t.outputs = (kaon_token *)poisoned_pool(d, sizeof s->outputs);
    d->ops->sample(d, &t, new_rows(d, ROWS_LOGITS, t.step.n_outputs, s->vocab_size, (float *)rows));
    from_device(d, s->outputs, t.outputs, sizeof s->outputs);
    free(rows);
}

typedef struct {
    int32_t token;
    double logit;
} ranked;

static int likeliest_first(const void *left, const void *right) {
    const ranked *a = left, *b = right;
    return a->logit != b->logit ? (a->logit < b->logit ? 1 : -1) : a->token - b->token;
}

/* The whole vocabulary in order, after the options that change logits, for a sequence's given row. */
static ranked *rank_tokens(const scene *s, const step_sampling *o, int row) {
    ranked *order = calloc((size_t)s->vocab_size, sizeof *order);
    for (int32_t token = 0; token < s->vocab_size; token++) {
        double logit = s->logits[token];
        for (int i = 0; i < o->n_bias; i++) {
            float bias;
            memcpy(&bias, &s->words[o->bias_at + 2 * i + 1], sizeof bias);
            logit += s->words[o->bias_at + 2 * i] == token ? bias : 0;
        }
        for (int i = 0; i < o->n_banned; i++)
            if (s->words[o->banned_at + i] == token && POSITION + row + 1 < o->banned_until)
                logit = -INFINITY;
        const uint32_t *masks = (const uint32_t *)s->words + o->masks_at;
        if (row < o->n_masks && !(masks[row * ((s->vocab_size + 31) / 32) + token / 32] & 1u << token % 32))
            logit = -INFINITY;
        uint32_t generated = s->seen[token] & ~SEEN_IN_PROMPT;
        for (int i = 0; i < row; i++)
            generated += s->drafts[i] == token;
        if (generated || s->seen[token])
            logit = logit > 0 ? logit / o->repetition_penalty : logit * o->repetition_penalty;
        logit -= (double)o->frequency_penalty * generated + (generated ? o->presence_penalty : 0);
        order[token] = (ranked){token, logit};
    }
    qsort(order, (size_t)s->vocab_size, sizeof *order, likeliest_first);
    return order;
}

static double weight_of(const ranked *order, int32_t i, double temperature) {
    return exp((order[i].logit - order[0].logit) / temperature);
}

static double total_weight(const ranked *order, int32_t count, double temperature) {
    double total = 0;
    for (int32_t i = 0; i < count; i++)
        total += weight_of(order, i, temperature);
    return total;
}

static int32_t with_ties(const ranked *order, int32_t kept, int32_t count) {
    while (kept < count && order[kept].logit == order[kept - 1].logit)
        kept++;
    return kept;
}

static int32_t count_kept(const ranked *order, int32_t count, const step_sampling *o) {
    if (o->temperature == 0)
        return 1;
    while (weight_of(order, count - 1, o->temperature) < o->min_p)
        count--;
    if (o->top_k > 0 && o->top_k < count)
        count = with_ties(order, o->top_k, count);
    if (o->top_p >= 1)
        return count;
    double wanted = o->top_p * total_weight(order, count, o->temperature);
    int32_t kept = 1;
    for (double sum = 1; kept < count && sum < wanted; kept++)
        sum += weight_of(order, kept, o->temperature);
    return with_ties(order, kept, count);
}

static int32_t gumbel_max(const ranked *order, int32_t kept, const step_sampling *o, int row) {
    int32_t winner = order[0].token;
    double best = -INFINITY;
    for (int32_t i = 0; o->temperature > 0 && i < kept; i++) {
        double noise = sampling_noise(o->seed, POSITION + row, order[i].token);
        double score = (order[i].logit - order[0].logit) / o->temperature - log(-log(noise));
        if (score > best) {
            best = score;
            winner = order[i].token;
        }
    }
    return winner;
}

/* All sequences have the first one's options and rows. */
static void check_draws(const scene *s) {
    for (int row = 0; row < s->seqs[0].n_rows; row++) {
        ranked *order = rank_tokens(s, &s->seqs[0].sampling, row);
        int32_t kept = count_kept(order, s->vocab_size, &s->seqs[0].sampling);
        for (const step_seq *seq = s->seqs; seq < s->seqs + s->n_seqs; seq++)
            assert_int_equal(s->outputs[seq->first_output + row].token,
                             gumbel_max(order, kept, &seq->sampling, row));
        free(order);
    }
}

/* A seed whose noise makes this token win if it may stand at all. */
static uint64_t lucky_seed(int32_t token) {
    uint64_t seed = 0;
    while (sampling_noise(seed, POSITION, token) < 1 - 1e-6f)
        seed++;
    return seed;
}

typedef struct {
    int32_t vocab_size;
    float spread, step, temperature;
    int32_t top_k;
    float top_p, min_p;
} draw_case;

static const draw_case draw_cases[] = {
    {4, 1, 0, 1, 0, 1, 0},
    {1004, 2, 0, 0, 0, 1, 0},
    {1004, 2, 1, 0, 5, 0.5f, 0},      /* greedy among ties */
    {1004, 2, 0, 1e-30f, 0, 0.9f, 0}, /* logit / temperature would overflow */
    {1004, 2, 0, 1e-42f, 0, 1, 0},
    {1004, 2, 0, 100, 0, 1, 0},
    {1004, 2, 0, 1, 1, 1, 0},
    {1004, 1, 0, 1, 1003, 1, 0},
    {1004, 2, 0, 1, 5000, 1, 0},
    {1004, 2, 0, 1, 0, 1e-9f, 0},
    {1004, 2, 0.5f, 1, 0, 1, 1},
    {1004, 2, 0.5f, 0.7f, 20, 1, 0},
    {1004, 2, 0.5f, 1.3f, 0, 0.8f, 0},
    {1004, 1, 2, 1, 500, 1, 0}, /* the cut falls among zeros of both signs */
    {49152, 3, 0, 0.8f, 0, 1, 0.05f},
    {49152, 3, 0, 1, 700, 0.9f, 0.01f},
    {49152, 3, 0, 2, 3000, 0.5f, 0},
    {LARGE_VOCAB, 3, 0, 1, 0, 1, 0},
    {LARGE_VOCAB, 3, 0, 1, 20, 0.95f, 0},
    {LARGE_VOCAB, 4, 0, 0.6f, 0, 0.7f, 0},
};

static void draws_match_and_cuts_fall_in_place(void **state) {
    (void)state;
    for (const draw_case *c = draw_cases; c < draw_cases + COUNT_OF(draw_cases); c++) {
        scene *s = scene_new(c->vocab_size, c->spread, c->step);
        step_sampling o = plain;
        o.temperature = c->temperature, o.top_k = c->top_k, o.top_p = c->top_p, o.min_p = c->min_p;
        ranked *order = rank_tokens(s, &o, 0);
        int32_t kept = count_kept(order, c->vocab_size, &o);
        /* Two draws favour the last token kept and the first one cut. */
        for (int32_t i = kept - 1; kept < c->vocab_size && c->temperature > 0.1f && i <= kept; i++) {
            const step_seq *seq = add_decode(s, o, lucky_seed(order[i].token), 1);
            assert_int_equal(gumbel_max(order, kept + 1, &seq->sampling, 0), order[i].token);
        }
        for (uint64_t seed = 0; seed < (c->vocab_size > 2000 ? 6 : 100); seed++)
            add_decode(s, o, seed, 1);
        run_scene(s);
        check_draws(s);
        free(order);
        scene_free(s);
    }
}

static void bias_bans_and_penalties_count_drafts(void **state) {
    (void)state;
    static const struct {
        float presence, frequency, repetition, shift;
    } penalties[] = {{0, 0, 1, 0},      {0.7f, 0, 1, 0}, {0, 0.4f, 1, 0},       {0, 0, 1.2f, 0},
                     {0, 0, 1.2f, -12}, {0, 0, 0.8f, 0}, {-0.5f, 0.3f, 1.1f, 0}};
    for (int i = 0; i < 2 * COUNT_OF(penalties); i++) {
        scene *s = scene_new(i == 2 ? 49152 : 1004, 3, 0);
        ranked *top = rank_tokens(s, &plain, 0);
        for (int32_t token = 0; token < s->vocab_size; token++)
            s->logits[token] += penalties[i / 2].shift;
        step_sampling o = plain;
        o.temperature = i % 2 ? 0.5f : 0, o.top_k = 12;
        o.presence_penalty = penalties[i / 2].presence, o.frequency_penalty = penalties[i / 2].frequency;
        o.repetition_penalty = penalties[i / 2].repetition;
        o.bias_at = 3, o.n_bias = 2, o.banned_at = 7, o.n_banned = 2, o.banned_until = POSITION + 3;
        const float biases[] = {-100, (float)(top[1].logit - top[500].logit)};
        s->words[3] = top[2].token, s->words[5] = top[500].token;
        memcpy(&s->words[4], &biases[0], sizeof(float));
        memcpy(&s->words[6], &biases[1], sizeof(float));
        s->words[7] = top[0].token, s->words[8] = top[5].token;
        s->seen[top[1].token] = SEEN_IN_PROMPT;
        s->seen[top[3].token] = 3;
        s->seen[top[500].token] = SEEN_IN_PROMPT | 1;
        static const int drafted[MAX_DRAFTS] = {1, 4, 0, 0, 1, 0, 6};
        for (int j = 0; j < MAX_DRAFTS; j++)
            s->drafts[j] = top[drafted[j]].token;
        for (uint64_t seed = 0; seed < (i % 2 ? MAX_SEQS / MAX_DECODE_ROWS : 1); seed++)
            add_decode(s, o, seed, MAX_DECODE_ROWS);
        run_scene(s);
        check_draws(s);
        free(top);
        scene_free(s);
    }
}

static void assert_logprob(float got, double want) {
    /* A few roundings of values under 64, and the error of a fast exponential. */
    if (!(fabs(got - want) <= 1e-5))
        fail_msg("a log-probability is %.7f, not %.7f", got, want);
}

static void logprobs_are_raw_and_scored_rows_keep_their_token(void **state) {
    (void)state;
    static const int32_t sizes[] = {24, 1004, LARGE_VOCAB}, n_tops[] = {0, 1, 5, KAON_MAX_TOP_LOGPROBS};
    for (int i = 0; i < COUNT_OF(sizes); i++) {
        scene *s = scene_new(sizes[i], 4, 0.25f);
        ranked *order = rank_tokens(s, &plain, 0);
        step_sampling o = plain;
        o.temperature = 0, o.repetition_penalty = 3, o.n_banned = 1, o.banned_until = 1000;
        s->words[0] = order[0].token;
        s->seen[order[1].token] = 1;
        for (int j = 0; j < COUNT_OF(n_tops); j++)
            add_decode(s, o, 0, 1)->sampling.top_logprobs = n_tops[j];
        /* Of a prefill's four rows, two score tokens and the last one samples. */
        const int32_t prompt[] = {1, 2, order[0].token, sizes[i] - 1, NO_TOKEN};
        memcpy(s->words + 10, prompt, sizeof prompt);
        step_seq *prefill = add_decode(s, o, 0, 4);
        prefill->tokens_at = 10, prefill->n_outputs = 3, prefill->sampling.top_logprobs = 2;
        run_scene(s);

        double log_total = order[0].logit + log(total_weight(order, sizes[i], 1));
        for (int j = 0; j < COUNT_OF(n_tops) + 3; j++) {
            const kaon_token *out = &s->outputs[j];
            int row = j - prefill->first_output;
            assert_int_equal(out->token, row == 0 || row == 1 ? prompt[2 + row] : order[2].token);
            assert_logprob(out->logprob, s->logits[out->token] - log_total);
            for (int k = 0; k < (row < 0 ? n_tops[j] : 2); k++) {
                assert_int_equal(out->top[k].token, order[k].token);
                assert_logprob(out->top[k].logprob, order[k].logit - log_total);
            }
        }
        free(order);
        scene_free(s);
    }
}

/* The masks allow about half of the tokens, one in 32, and only the last. A fourth row has none. */
static scene *masked_scene(int32_t vocab_size) {
    scene *s = scene_new(vocab_size, 3, 0);
    uint32_t *masks = (uint32_t *)s->words + MASKS_AT;
    int32_t n_words = mask_words(vocab_size);
    for (int32_t i = 0; i < n_words; i++) {
        masks[i] = (uint32_t)mix64((uint64_t)i);
        masks[n_words + i] = 1u << mix64((uint64_t)i) % 32;
    }
    masks[N_MASKS * n_words - 1] = 1u << (vocab_size - 1) % 32;
    return s;
}

static void each_picking_row_obeys_its_mask(void **state) {
    (void)state;
    static const int32_t sizes[] = {1004, 1004, 1004, 49152, LARGE_VOCAB};
    for (int i = 0; i < COUNT_OF(sizes); i++) {
        scene *s = masked_scene(sizes[i]);
        step_sampling o = plain;
        o.temperature = i ? 1 : 0, o.top_k = i > 1 ? 20 : 0, o.top_p = i > 1 ? 0.9f : 1;
        o.repetition_penalty = i == 3 ? 1.3f : 1, o.masks_at = MASKS_AT, o.n_masks = N_MASKS;
        for (uint64_t seed = 0; seed < 8; seed++)
            add_decode(s, o, seed, N_MASKS + 1);
        run_scene(s);
        check_draws(s);
        assert_int_equal(s->outputs[N_MASKS - 1].token, sizes[i] - 1);
        scene_free(s);
    }
}

static void a_mask_spares_scored_rows_and_logprobs(void **state) {
    (void)state;
    enum { VOCAB = 1004, SCORED = 5 };
    scene *s = masked_scene(VOCAB);
    ranked *order = rank_tokens(s, &plain, 0);
    memcpy(s->words, (const int32_t[]){1, 2, SCORED, NO_TOKEN}, 4 * sizeof(int32_t));
    step_seq *prefill = add_decode(s, plain, 0, 3);
    prefill->tokens_at = 0, prefill->n_outputs = 2, prefill->sampling.top_logprobs = 1;
    prefill->sampling.masks_at = MASKS_AT + (N_MASKS - 1) * mask_words(VOCAB), prefill->sampling.n_masks = 1;
    run_scene(s);
    double log_total = order[0].logit + log(total_weight(order, VOCAB, 1));
    assert_int_equal(s->outputs[0].token, SCORED);
    assert_int_equal(s->outputs[1].token, VOCAB - 1);
    assert_int_equal(s->outputs[1].top[0].token, order[0].token);
    assert_logprob(s->outputs[1].logprob, s->logits[VOCAB - 1] - log_total);
    free(order);
    scene_free(s);
}

static void broken_logits_give_no_token_and_padding_gives_0(void **state) {
    (void)state;
    static const float faults[] = {NAN, -NAN, INFINITY, -INFINITY};
    for (int i = 0; i < 2 * COUNT_OF(faults); i++) {
        scene *s = scene_new(1004, 2, 0);
        s->logits[i % 2 ? 1003 : 0] = faults[i / 2];
        add_decode(s, plain, 1, 1);
        add_decode(s, plain, 1, 1)->sampling.temperature = 0;
        add_decode(s, plain, 1, 1)->seat = -1;
        step_seq *scored = add_decode(s, plain, 1, 1);
        scored->tokens_at = 0, scored->n_outputs = 1, scored->sampling.top_logprobs = 0;
        run_scene(s);
        bool harmless = faults[i / 2] == -INFINITY;
        assert_int_equal(s->outputs[0].token == NO_TOKEN, !harmless);
        assert_int_equal(s->outputs[1].token == NO_TOKEN, !harmless);
        assert_int_equal(s->outputs[2].token, 0);
        assert_int_equal(s->outputs[3].token, harmless ? 0 : NO_TOKEN);
        scene_free(s);
    }
}

static void draws_follow_the_distribution(void **state) {
    (void)state;
    enum { VOCAB = 16, ROUNDS = 40 };
    const double temperature = 1.5, limit = 37.7; /* chi-square with 15 degrees of freedom, p = 0.001 */
    scene *s = scene_new(VOCAB, 1.5f, 0);
    int counts[VOCAB] = {0};
    for (int round = 0; round < ROUNDS; round++) {
        s->n_seqs = 0;
        for (int i = 0; i < MAX_SEQS; i++) {
            step_seq *seq = add_decode(s, plain, (uint64_t)round, 1);
            seq->position = i, seq->sampling.temperature = (float)temperature;
        }
        run_scene(s);
        for (int i = 0; i < MAX_SEQS; i++) {
            assert_in_range(s->outputs[i].token, 0, VOCAB - 1);
            counts[s->outputs[i].token]++;
        }
    }
    ranked *order = rank_tokens(s, &plain, 0);
    double chi_square = 0;
    for (int i = 0; i < VOCAB; i++) {
        double expected =
            ROUNDS * MAX_SEQS * weight_of(order, i, temperature) / total_weight(order, VOCAB, temperature);
        chi_square += pow(counts[order[i].token] - expected, 2) / expected;
    }
    assert_true(chi_square < limit);
    free(order);
    scene_free(s);
}

static void argmax_takes_the_lowest_id_and_is_always_valid(void **state) {
    (void)state;
    enum { LAST, FIRST, TIED, ALL_EQUAL, SOME_NAN, ALL_NAN, ALL_BANNED, N_ROWS };
    static const int32_t sizes[] = {12, 1004, LARGE_VOCAB};
    for (int i = 0; i < COUNT_OF(sizes); i++) {
        int64_t n = sizes[i];
        float *logits = random_floats(4, N_ROWS * n, -20, 10);
        logits[LAST * n + n - 1] = logits[FIRST * n] = -1;
        logits[TIED * n + n / 3] = logits[TIED * n + n / 3 + 1] = logits[TIED * n + n - 2] = 7;
        logits[SOME_NAN * n + n / 2] = NAN;
        for (int64_t j = 0; j < n; j++)
            logits[ALL_EQUAL * n + j] = 2, logits[ALL_NAN * n + j] = NAN,
                                   logits[ALL_BANNED * n + j] = -INFINITY;
        int32_t got[N_ROWS], *tokens = (int32_t *)poisoned_pool(d, sizeof got);
        d->ops->argmax(d, tokens, new_rows(d, ROWS_LOGITS, N_ROWS, sizes[i], logits), N_ROWS);
        from_device(d, got, tokens, sizeof got);
        const int32_t want[] = {[LAST] = sizes[i] - 1, [FIRST] = 0, [TIED] = sizes[i] / 3, [ALL_EQUAL] = 0};
        assert_memory_equal(got, want, sizeof want);
        for (int row = SOME_NAN; row < N_ROWS; row++)
            assert_in_range(got[row], 0, n - 1);
        free(logits);
    }
}

int main(int argc, char **argv) {
    harness_init(argc, argv);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(draws_match_and_cuts_fall_in_place),
        cmocka_unit_test(bias_bans_and_penalties_count_drafts),
        cmocka_unit_test(logprobs_are_raw_and_scored_rows_keep_their_token),
        cmocka_unit_test(each_picking_row_obeys_its_mask),
        cmocka_unit_test(a_mask_spares_scored_rows_and_logprobs),
        cmocka_unit_test(broken_logits_give_no_token_and_padding_gives_0),
        cmocka_unit_test(draws_follow_the_distribution),
        cmocka_unit_test(argmax_takes_the_lowest_id_and_is_always_valid),
    };
    d = harness_open(MAX_SEQS, MAX_SEQS);
    int failed = cmocka_run_group_tests(tests, NULL, NULL);
    d->ops->close(d);
    return failed;
}
