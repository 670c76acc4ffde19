/* Checks demands, and shares the rules among requests that make the same ones. */
#include "text/grammar/hashing.h"
#include "text/grammar/recent.h"
#include "text/grammar/reply_rules.h"

#include <pthread.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/random.h>

enum { RULE_CACHE_BYTES = 64 << 20, MAX_SCHEMA_BYTES = 1 << 20 };

typedef struct {
    reply_rules rules;
    buffer description; /* of the demands */
    atomic_int n_users;
} shared_rules;

struct grammar_compiler {
    reply_vocabulary vocabulary;
    pthread_mutex_t lock; /* for the making of the masks, and the cache */
    recent_values *known;
    uint64_t seed;
    atomic_uint_fast64_t n_built;
};

struct grammar {
    const reply_vocabulary *vocabulary;
    shared_rules *shared;
    int32_t budget;
};

static void release_rules(void *value) {
    shared_rules *shared = value;
    if (atomic_fetch_sub(&shared->n_users, 1) > 1)
        return;
    reply_rules_free(&shared->rules);
    buffer_free(&shared->description);
    free(shared);
}

grammar_compiler *grammar_compiler_new(const tokenizer *t, int32_t vocab_size, const token_list *eos_tokens) {
    grammar_compiler *c = xcalloc(1, sizeof *c);
    c->vocabulary = (reply_vocabulary){.tokenizer = t, .vocab_size = vocab_size};
    for (int32_t i = 0; i < eos_tokens->n; i++)
        if (eos_tokens->ids[i] >= 0 && eos_tokens->ids[i] < vocab_size)
            token_list_push(&c->vocabulary.eos_tokens, eos_tokens->ids[i]);
    pthread_mutex_init(&c->lock, NULL);
    c->known = recent_new(RULE_CACHE_BYTES, release_rules);
    if (getrandom(&c->seed, sizeof c->seed, GRND_NONBLOCK) != sizeof c->seed)
        c->seed = mix64((uintptr_t)c);
    return c;
}

void grammar_compiler_free(grammar_compiler *c) {
    if (!c)
        return;
    recent_free(c->known);
    mask_maker_free(c->vocabulary.masks);
    token_list_free(&c->vocabulary.eos_tokens);
    pthread_mutex_destroy(&c->lock);
    free(c);
}

static bool check_demands(const grammar_compiler *c, const reply_demands *d, kaon_error *err) {
    if (d->reasoning_budget >= 0 && !d->format.syntax.reasoning)
        return refuse_field(
            err, "budget",
            "a reasoning budget needs a model whose reasoning can be told apart; see --reasoning-parser");
    if (d->calls != CALLS_AUTO && !d->format.syntax.calls)
        return refuse_field(err, "calls",
                            "a call cannot be forced, since the model's way of writing calls is not known; "
                            "see --tool-call-parser");
    if (d->calls != CALLS_AUTO && (!d->format.tools || (d->calls == CALLS_NAMED && !d->function)))
        return refuse_field(err, "calls", "a call is demanded, but no tool is declared");
    if ((d->schema || d->calls != CALLS_AUTO) && c->vocabulary.eos_tokens.n == 0)
        return refuse_field(err, d->schema ? "schema" : "calls",
                            "the model has no end token to finish the reply with");
    return true;
}

static int append_json(const char *bytes, size_t len, void *out) {
    buffer_append(out, bytes, len);
    return 0;
}

/* Demands with the same description get the same rules. */
static void describe(buffer *out, const reply_demands *d) {
    const reply_format *f = &d->format;
    const reasoning_form *reasoning = f->syntax.reasoning;
    const call_form *calls = f->tools ? f->syntax.calls : NULL;
    bool is_forced = d->calls != CALLS_AUTO, binds_calls = is_forced || d->schema || has_strict_tool(f);
    json_t *all =
        json_pack("[bb s?s?b ib s? O? O?]", f->starts_in_reasoning, f->may_reason,
                  reasoning ? reasoning->name : NULL, f->syntax.calls ? f->syntax.calls->name : NULL,
                  calls != NULL, (int)d->calls, f->one_call, d->calls == CALLS_NAMED ? d->function : NULL,
                  is_forced ? NULL : d->schema, calls && binds_calls ? f->tools : NULL);
    if (all)
        json_dump_callback(all, append_json, out, JSON_COMPACT);
    json_decref(all);
}

static shared_rules *recall(grammar_compiler *c, uint64_t key, const buffer *description) {
    reply_vocabulary *v = &c->vocabulary;
    pthread_mutex_lock(&c->lock);
    if (!v->masks)
        v->masks = mask_maker_new(v->tokenizer, v->vocab_size, &v->eos_tokens);
    shared_rules *shared = recent_get(c->known, key);
    if (shared && strcmp(shared->description.data, description->data) != 0)
        shared = NULL;
    if (shared)
        atomic_fetch_add(&shared->n_users, 1);
    pthread_mutex_unlock(&c->lock);
    return shared;
}

/* Takes the description. */
static shared_rules *build(grammar_compiler *c, uint64_t key, buffer description, const reply_demands *d,
                           kaon_error *err) {
    shared_rules *shared = xcalloc(1, sizeof *shared);
    shared->description = description;
    atomic_init(&shared->n_users, 1);
    rule_set_init(&shared->rules.rules, c->seed, hash_with(c->seed, atomic_fetch_add(&c->n_built, 1)));
    effort e = {.err = err};
    if (!reply_rules_build(&shared->rules, &c->vocabulary, d, &e)) {
        release_rules(shared);
        return NULL;
    }
    atomic_fetch_add(&shared->n_users, 1);
    pthread_mutex_lock(&c->lock);
    recent_put(c->known, key, shared, description.capacity + e.spent / 4);
    pthread_mutex_unlock(&c->lock);
    return shared;
}

static bool needs_guide(const reply_demands *d) {
    const reply_format *f = &d->format;
    return d->schema || d->calls != CALLS_AUTO || has_strict_tool(f) ||
           (d->reasoning_budget >= 0 && (f->starts_in_reasoning || f->may_reason));
}

bool grammar_compile(grammar_compiler *c, grammar **out, const reply_demands *demands, kaon_error *err) {
    *out = NULL;
    if (!check_demands(c, demands, err))
        return false;
    if (!needs_guide(demands))
        return true;
    if (demands->schema && demands->calls == CALLS_AUTO &&
        json_dumpb(demands->schema, NULL, 0, JSON_COMPACT | JSON_ENCODE_ANY) > MAX_SCHEMA_BYTES)
        return refuse_field(err, "schema", "the schema is larger than %d bytes", MAX_SCHEMA_BYTES);
    buffer description = {0};
    describe(&description, demands);
    if (!description.len)
        return refuse_field(err, "calls", "the function's name is not valid UTF-8");
    uint64_t key = hash_with_bytes(c->seed, description.data, description.len);
    shared_rules *shared = recall(c, key, &description);
    if (shared)
        buffer_free(&description);
    else if (!(shared = build(c, key, description, demands, err)))
        return false;
    *out = xmemdup(&(grammar){&c->vocabulary, shared, demands->reasoning_budget}, sizeof(grammar));
    return true;
}

void grammar_release(grammar *g) {
    if (g)
        release_rules(g->shared);
    free(g);
}

token_guide *grammar_start(grammar *g) {
    return reply_guide_new(&g->shared->rules, g->vocabulary, g->budget);
}
