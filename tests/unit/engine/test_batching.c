/* The real scheduler and cache under seeded traffic: whatever happens around it, a request gets what it gets
 * alone. There are no threads, so a seed that fails always fails. */
#include "base/memory.h"
#include "base/numbers.h"
#include "engine/cache_traffic.h"
#include "fake_guide.h"
#include "fake_runner.h"
#include "sched/sched.h"

#include <setjmp.h>
#include <stdarg.h>

#include <cmocka.h>

enum { N_CLIENTS = 32, MAX_TURNS = 100000, MAX_PROMPT = 1024, TURN_TOKEN = 0 };

typedef struct {
    sequence seq;
    bool open;
    bool impatient;  /* only these cancel, so that a request that is stuck shows */
    token_list said; /* its prompt and its whole answer, from which later prompts start */
    const char *salt;
    fake_answer expected;
    int32_t n_scored, n_tokens;
} client;

/* How often the hard cases came up, so that the test cannot pass by missing them. */
typedef struct {
    int64_t preempted, preempted_in_flight, preempted_while_scoring, cancelled_in_flight;
    int64_t cancelled_before_its_nan_showed;
    int64_t cut_in_run, failed, refused, filled_the_limit;
    int64_t hit_in_reply, hit_mid_page, followed, cancelled_while_loading, waited_for_masks, moved_pages;
    cache_counts cache;
    int64_t by_accepted[MAX_DRAFTS + 1];
} coverage;

typedef struct {
    uint64_t seed, random;
    runner *runner;
    bool spreads_nans;
    scheduler *sched;
    cache_traffic traffic;
    double now;
    client clients[N_CLIENTS];
    int n_arrived, n_open;
    coverage *seen;
} world;

#define require(w, condition)                                                                                \
    do {                                                                                                     \
        if (!(condition))                                                                                    \
            fail_msg("seed %d: %s", (int)(w)->seed, #condition);                                             \
    } while (0)

static int draw(world *w, int min, int max) {
    w->random = mix64(w->random);
    return min + (int)(w->random % (uint64_t)(max - min + 1));
}

static bool one_in(world *w, int n) {
    return draw(w, 1, n) == 1;
}

static fake_options draw_options(world *w) {
    step_limits l = {.n_drafts = one_in(w, 3) ? 0 : draw(w, 1, MAX_DRAFTS)};
    l.max_seqs = draw(w, 1, 8);
    l.prefix_caching = !one_in(w, 4);
    l.slot_pages = one_in(w, 4) ? 0 : draw(w, 1, 3) + l.prefix_caching;
    l.n_slots = l.slot_pages && one_in(w, 2) ? draw(w, 1, l.max_seqs * (l.prefix_caching ? 3 : 1)) : 0;
    l.checkpoint_interval = one_in(w, 2) ? -1 : draw(w, 1, 300);
    l.n_host_pages = l.prefix_caching && !one_in(w, 3) ? draw(w, l.slot_pages + 1, 120) : 0;
    int n_token_pages = draw(w, 2, l.prefix_caching && one_in(w, 2) ? 40 : 14);
    l.n_pages = n_token_pages + l.slot_pages * max_int(l.n_slots, 1);
    l.max_model_len = one_in(w, 2) ? 1000 : draw(w, PAGE_TOKENS, min_int(n_token_pages, 14) * PAGE_TOKENS);
    l.max_rows = one_in(w, 2) ? draw(w, 63, 65) : draw(w, 1 + l.n_drafts, 300);
    l.max_outputs = draw(w, 1 + l.n_drafts, 70);
    /* So few that two histories in a step often do not fit. */
    if (one_in(w, 2))
        l.max_words = l.max_rows + sequence_length_limit(&l) +
                      l.max_seqs * (n_token_pages + 8 + (1 + l.n_drafts) * mask_words(FAKE_VOCAB));
    l.schedules_drafts = l.n_drafts && one_in(w, 4);
    l.checks_prefills = w->seed % 5 < 3;
    fake_options options = {.limits = l, .runs_ahead = !one_in(w, 3)};
    options.spreads_nans = w->spreads_nans = l.checks_prefills && w->seed % 5 > 0;
    options.spoiled_percent = (int[]){0, 15, 50, 100}[draw(w, 0, 3)];
    options.bus = (fake_bus){draw(w, 0, 30), one_in(w, 3) ? 15 : 0};
    return options;
}

static void draw_lengths(world *w, kaon_request *r, int limit) {
    int total = one_in(w, 4) ? draw(w, limit * 95 / 100, limit * 101 / 100 + 1) : draw(w, 1, limit);
    r->n_prompt = one_in(w, 2) ? draw(w, 1, total) : draw(w, 1, min_int(total, 70));
    r->max_tokens = one_in(w, 10) ? -1 : one_in(w, 8) ? draw(w, 0, 2) : total - r->n_prompt;
    r->min_tokens = r->max_tokens > 0 && one_in(w, 3) ? draw(w, 0, r->max_tokens) : 0;
}

/* Most prompts start like an earlier conversation: all of it, or a part. */
static void draw_prompt(world *w, kaon_request *r, int32_t *prompt, int limit) {
    const client *earlier =
        one_in(w, 4) ? NULL : &w->clients[draw(w, max_int(w->n_arrived - 8, 0), w->n_arrived)];
    int n_said = earlier ? earlier->said.n : 0, n_same = one_in(w, 2) ? n_said : draw(w, 0, n_said);
    if (n_same > 0 && n_same < limit - 1 && !one_in(w, 4)) {
        r->n_prompt = draw(w, n_same, min_int(n_same + 100, limit - 1));
        r->max_tokens = draw(w, 1, min_int(150, limit - r->n_prompt));
        r->min_tokens = min_int(r->min_tokens, r->max_tokens);
    }
    for (int i = 0; i < r->n_prompt; i++)
        prompt[i] = i < n_same ? earlier->said.ids[i] : draw(w, 0, 255);
    for (int i = 0; i < r->n_prompt; i++)
        if (prompt[i] == FAKE_POISON && !one_in(w, 4))
            prompt[i] = 'x';
    if (one_in(w, w->spreads_nans ? 4 : 20))
        prompt[draw(w, 0, r->n_prompt - 1)] = FAKE_POISON;
    r->cache_salt = one_in(w, 10) ? "other" : earlier ? earlier->salt : NULL;
}

static void arrive(world *w) {
    const step_limits *limits = &w->runner->limits;
    int limit = sequence_length_limit(limits);
    int32_t prompt[MAX_PROMPT], stop = 'a';
    kaon_logit_bias bias[] = {{'b', (float)draw(w, -5, 5)}, {'c', 1}};
    kaon_request r = {.prompt = prompt, .stop_tokens = &stop, .logit_bias = bias, .top_logprobs = -1};
    draw_lengths(w, &r, limit);
    draw_prompt(w, &r, prompt, limit);
    r.ignore_eos = !one_in(w, 3);
    r.n_stop_tokens = one_in(w, 10);
    r.n_logit_bias = draw(w, 0, 2);
    r.temperature = (float)draw(w, 0, 1);
    r.seed = w->random;
    r.repetition_penalty = (float)draw(w, 1, 2);
    r.score_prompt = one_in(w, limits->prefix_caching ? 8 : 3);

    client *c = &w->clients[w->n_arrived++];
    kaon_error err;
    bool fits = r.n_prompt + (r.max_tokens < 0 ? 1 : r.max_tokens) <= limit;
    require(w, sequence_check_length(limits, r.n_prompt, r.max_tokens, &err) == fits);
    w->seen->refused += !fits;
    if (!fits || (r.max_tokens == 0 && (!r.score_prompt || r.n_prompt == 1)))
        return;
    int32_t n_free = one_in(w, 6) ? draw(w, 0, 40) : -1;
    c->expected = fake_guided_run(&r, limit, n_free < 0 ? NULL : fake_guide_new(n_free));
    c->salt = r.cache_salt;
    token_list_append(&c->said, prompt, r.n_prompt);
    for (int i = 0; i < c->expected.n_tokens; i++)
        token_list_push(&c->said, c->expected.tokens[i].token);
    sequence_init(&c->seq, limits, &r, &(token_list){.ids = (int32_t[]){FAKE_EOS}, .n = 1});
    sequence_find_turns(&c->seq, TURN_TOKEN, TURN_TOKEN);
    c->seq.guide = n_free < 0 ? NULL : fake_guide_new(n_free);
    c->seq.owner = c;
    c->open = true;
    c->impatient = one_in(w, 4);
    w->n_open++;
    sched_add(w->sched, &c->seq);
}

static void leave(world *w, client *c) {
    sched_remove(w->sched, &c->seq);
    sequence_free(&c->seq);
    fake_answer_free(&c->expected);
    c->open = false;
    w->n_open--;
}

static bool same(const kaon_token *a, const kaon_token *b) {
    return a->token == b->token && a->logprob == b->logprob;
}

static int32_t count_same(const token_list *a, const token_list *b) {
    int32_t n = 0;
    while (n < a->n && n < b->n && a->ids[n] == b->ids[n])
        n++;
    return n;
}

/* No more is reported as cached than some other request with the same salt has had. */
static void check_hit(world *w, const client *c) {
    int32_t n_cached = c->seq.n_cached, most_same = 0, most_in_prompt = 0;
    for (const client *other = w->clients; other < w->clients + w->n_arrived; other++)
        if (other != c && other->salt == c->salt) {
            int32_t n_same = count_same(&other->said, &c->said);
            most_same = max_int(most_same, n_same);
            most_in_prompt = max_int(most_in_prompt, min_int(n_same, other->seq.n_prompt));
        }
    require(w, n_cached <= most_same && n_cached < c->seq.n_prompt && !(n_cached && c->seq.n_to_score));
    w->seen->hit_in_reply += n_cached > most_in_prompt && w->runner->limits.slot_pages;
    w->seen->hit_mid_page += n_cached % PAGE_TOKENS != 0;
    w->seen->followed += n_cached > 0 && n_cached == c->seq.leader.rows;
}

static void apply_update(world *w, const sched_update *u) {
    client *c = u->seq->owner;
    const fake_answer *expected = &c->expected;
    require(w, c->open && c->n_scored + u->n_scored <= expected->n_scored);
    for (int i = 0; i < u->n_scored; i++)
        require(w, same(&u->scored[i], &expected->scored[c->n_scored++]));
    bool stopped = false;
    for (int i = 0; i < u->n_tokens && !stopped; i++) {
        require(w, c->n_tokens < expected->n_tokens && same(&u->tokens[i], &expected->tokens[c->n_tokens++]));
        stopped = expected->finish == KAON_FINISH_STOP && c->n_tokens == expected->n_tokens;
    }
    if (u->n_accepted >= 0)
        w->seen->by_accepted[u->n_accepted]++;
    if (!stopped && !u->failed && !u->complete)
        return;
    /* A NaN that spreads takes the scores of its chunk with it. */
    require(w, c->n_scored == expected->n_scored || (w->spreads_nans && u->failed));
    require(w, c->n_tokens == expected->n_tokens);
    require(w, stopped || expected->finish == (u->failed ? KAON_FINISH_ERROR : KAON_FINISH_LENGTH));
    require(w, !u->broke_guide && stopped == (expected->finish == KAON_FINISH_STOP));
    check_hit(w, c);
    w->seen->failed += u->failed;
    w->seen->cut_in_run += u->complete && u->n_tokens <= u->n_accepted;
    w->seen->filled_the_limit += c->seq.n_tokens == sequence_length_limit(&w->runner->limits);
    leave(w, c);
}

static bool launch(world *w) {
    bool had_begun[N_CLIENTS];
    int32_t first_pages[N_CLIENTS];
    for (int i = 0; i < N_CLIENTS; i++) {
        const sequence *seq = &w->clients[i].seq;
        had_begun[i] = w->clients[i].open && seq->n_prefilled > 0;
        first_pages[i] = had_begun[i] && seq->n_filed > 0 ? seq->pages[0] : -1;
    }
    const step_plan *plan = sched_plan(w->sched);
    for (int i = 0; i < N_CLIENTS; i++) {
        const sequence *seq = &w->clients[i].seq;
        bool preempted = had_begun[i] && seq->state == SEQ_WAITING;
        w->seen->preempted += preempted;
        w->seen->preempted_in_flight += preempted && seq->max_pending > 0;
        w->seen->preempted_while_scoring += preempted && seq->n_scored < seq->n_to_score;
        w->seen->moved_pages += first_pages[i] >= 0 && seq->n_pages > 0 && seq->pages[0] != first_pages[i];
    }
    for (int i = 0; plan && i < plan->n_decodes; i++) {
        const sequence *seq = sched_planned(w->sched, i);
        require(w, seq->n_tokens + seq->min_pending <= seq->max_length);
    }
    traffic_launch(&w->traffic, plan);
    return plan != NULL;
}

static void collect(world *w) {
    step_result result;
    kaon_error err;
    require(w, w->runner->collect(w->runner, &result, &err));
    int32_t n_updates;
    const sched_update *updates = sched_commit(w->sched, &result, &n_updates);
    for (int i = 0; i < n_updates; i++)
        apply_update(w, &updates[i]);
}

static void audit(const world *w) {
    kaon_error err;
    if (!sched_audit(w->sched, &err))
        fail_msg("seed %d: %s", (int)w->seed, err.message);
}

static bool has_planned_poison(const sequence *seq) {
    for (int32_t i = 0; i < seq->n_prefilled; i++)
        if (seq->tokens[i] == FAKE_POISON)
            return true;
    return false;
}

static void cancel_some(world *w) {
    for (client *c = w->clients; c < w->clients + w->n_arrived; c++) {
        if (!c->open || !c->impatient)
            continue;
        bool is_loading = c->seq.load.n_pages && c->seq.load.epoch == cache_load_epoch(w->traffic.cache);
        bool hides_nan = w->spreads_nans && has_planned_poison(&c->seq);
        if (!one_in(w, hides_nan ? 2 : is_loading ? 10 : 200))
            continue;
        w->seen->cancelled_before_its_nan_showed += hides_nan;
        w->seen->cancelled_in_flight += c->seq.max_pending > 0;
        w->seen->cancelled_while_loading += is_loading;
        leave(w, c);
    }
}

static void take_turn(world *w) {
    while (w->n_arrived < N_CLIENTS && one_in(w, !w->n_open ? 2 : w->seed % 3 ? 40 : 6))
        arrive(w);
    cancel_some(w);
    if (one_in(w, 1500))
        cache_reset(w->traffic.cache, one_in(w, 2));
    w->now += one_in(w, 300) ? 1000 : 0.01; /* a leap makes transfers look stalled */
    traffic_poll(&w->traffic, w->now);
    bool can_plan = sched_can_plan(w->sched), launched = can_plan && launch(w);
    w->seen->waited_for_masks += !can_plan;
    audit(w);
    int n_in_flight = sched_get_load(w->sched).n_in_flight;
    if (n_in_flight > (launched && w->runner->runs_ahead))
        collect(w);
    audit(w);
}

static bool is_busy(const world *w) {
    sched_load load = sched_get_load(w->sched);
    return w->n_arrived < N_CLIENTS || w->n_open || load.n_in_flight || load.cache.n_transfers;
}

static void add_counts(cache_counts *sum, const cache_counts *counts) {
    for (int t = 0; t < N_TIERS; t++)
        sum->hit_tokens[t] += counts->hit_tokens[t];
    sum->lost_to_checkpoint += counts->lost_to_checkpoint;
    sum->checkpoints_dropped += counts->checkpoints_dropped;
    sum->checkpoints_evicted += counts->checkpoints_evicted;
    sum->transfers_failed += counts->transfers_failed;
    sum->transfers_abandoned += counts->transfers_abandoned;
}

static void run_world(uint64_t seed, coverage *seen) {
    world w = {.seed = seed, .random = seed, .now = 1, .seen = seen};
    fake_options options = draw_options(&w);
    w.runner = fake_runner_new(&options);
    w.sched = sched_new(&w.runner->limits, (int[]){0, 0, 1, draw(&w, 2, 100)}[seed % 4]);
    w.traffic = (cache_traffic){.cache = sched_cache(w.sched), .runner = w.runner};
    for (int turn = 0; is_busy(&w); turn++) {
        require(&w, turn < MAX_TURNS);
        take_turn(&w);
    }
    require(&w, sched_get_load(w.sched).n_running == 0 && sched_get_load(w.sched).cache_usage == 0);
    const cache_counts *counts = cache_get_counts(w.traffic.cache);
    add_counts(&seen->cache, counts);
    cache_reset(w.traffic.cache, false);
    require(&w, counts->n_pages[TIER_DEVICE] == 0 && counts->n_pages[TIER_HOST] == 0);
    audit(&w);
    for (int i = 0; i < N_CLIENTS; i++)
        token_list_free(&w.clients[i].said);
    sched_free(w.sched);
    w.runner->close(w.runner);
}

static void every_request_equals_its_solo_run(void **n_seeds) {
    coverage seen = {0};
    for (uint64_t seed = 0; seed < *(uint64_t *)*n_seeds; seed++)
        run_world(seed, &seen);
    assert_true(seen.preempted > seen.preempted_in_flight && seen.preempted_in_flight > 0);
    assert_true(seen.preempted_while_scoring > 0 && seen.cancelled_in_flight > 0 && seen.cut_in_run > 0);
    assert_true(seen.failed > 0 && seen.refused > 0 && seen.filled_the_limit > 0);
    assert_true(seen.hit_in_reply > 0 && seen.hit_mid_page > 0 && seen.followed > 0 && seen.moved_pages > 0);
    assert_true(seen.cancelled_while_loading > 0 && seen.waited_for_masks > 0);
    assert_true(seen.cancelled_before_its_nan_showed > 0);
    const cache_counts *counts = &seen.cache;
    assert_true(counts->hit_tokens[TIER_DEVICE] > 0 && counts->hit_tokens[TIER_HOST] > 0);
    assert_true(counts->lost_to_checkpoint > 0 && counts->checkpoints_dropped > 0 &&
                counts->checkpoints_evicted > 0);
    assert_true(counts->transfers_failed > 0 && counts->transfers_abandoned > 0);
    for (int i = 0; i <= MAX_DRAFTS; i++)
        assert_true(seen.by_accepted[i] > 0);
}

/* An argument sets the number of seeds, for a longer search. */
int main(int argc, char **argv) {
    uint64_t n_seeds = argc > 1 ? strtoull(argv[1], NULL, 10) : 300;
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_prestate(every_request_equals_its_solo_run, &n_seeds)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
