/* Most threads take few tokens, and a walk of the trie finds them. A thread inside text takes most of them,
 * so each state of an automaton gets a table that serves at any length and under any stack. Only the tokens
 * that may leave the text are then walked. */
#include "text/grammar/masks.h"

#include "text/grammar/hashing.h"
#include "text/grammar/recent.h"
#include "text/grammar/token_trie.h"
#include "text/reply/controls.h"

#include <immintrin.h>
#include <pthread.h>
#include <string.h>

enum {
    TABLE_CACHE_BYTES = 96 << 20,
    WALK_CACHE_BYTES = 32 << 20,
    /* A table of fewer tokens lists them. */
    DENSE_TOKENS = 8192,
    NOT_INSIDE = 255,
    /* A unit is about ten nanoseconds. Past this, a mask makes do with the tokens that it has found. Cached
     * work counts too, so that a mask never depends on what ran before. */
    MAX_MASK_WORK = 1 << 20,
};

typedef struct {
    int32_t token;
    uint8_t cost;
} listed_token;

/* A token's cost is how many of the text's spare characters it uses up. */
typedef struct {
    GROWING(listed_token) listed;
    uint8_t *costs;   /* [32 * words], or NULL if they are listed */
    uint32_t *inside; /* [words] those that cost less than NOT_INSIDE */
    int32_t max_cost;
    token_trie exits; /* tokens that the matcher must judge */
    int64_t work;
} text_table;

typedef struct {
    token_list tokens;
    int64_t work;
} walk_result;

struct mask_maker {
    const tokenizer *tokenizer;
    int32_t vocab_size, words, longest_token;
    uint32_t *is_text; /* a mask */
    bool is_token[256];
    token_trie trie;
    pthread_mutex_t lock; /* for the two caches */
    recent_values *tables, *walks;
};

static void free_table(void *value) {
    text_table *table = value;
    free(table->listed.at);
    free(table->costs);
    free(table->inside);
    free(table->exits.at);
    free(table);
}

static void free_walk(void *value) {
    token_list_free(&((walk_result *)value)->tokens);
    free(value);
}

mask_maker *mask_maker_new(const tokenizer *t, int32_t vocab_size, const token_list *eos_tokens) {
    mask_maker *k = xcalloc(1, sizeof *k);
    k->tokenizer = t;
    k->vocab_size = vocab_size;
    k->words = mask_words(vocab_size);
    k->is_text = xcalloc(k->words, sizeof *k->is_text);
    token_list tokens = {0};
    for (int32_t id = 0; id < min_int(vocab_size, tokenizer_size(t)); id++) {
        size_t len;
        const char *bytes = tokenizer_bytes(t, id, &len);
        bool is_text = len > 0 && len <= MAX_TOKEN_BYTES && !tokenizer_is_special(t, id) &&
                       !is_written_as_control(bytes, len);
        for (size_t i = 0; i < len; i++)
            is_text &= (uint8_t)bytes[i] < FIRST_MARKER_BYTE;
        for (int32_t i = 0; i < eos_tokens->n; i++)
            is_text &= id != eos_tokens->ids[i];
        if (!is_text)
            continue;
        token_list_push(&tokens, id);
        mask_allow(k->is_text, id);
        k->is_token[(uint8_t)bytes[0]] |= len == 1;
        k->longest_token = max_int(k->longest_token, (int32_t)len);
    }
    sort_tokens_by_bytes(t, &tokens);
    k->trie = token_trie_build(t, &tokens);
    token_list_free(&tokens);
    pthread_mutex_init(&k->lock, NULL);
    k->tables = recent_new(TABLE_CACHE_BYTES, free_table);
    k->walks = recent_new(WALK_CACHE_BYTES, free_walk);
    return k;
}

void mask_maker_free(mask_maker *k) {
    if (!k)
        return;
    recent_free(k->tables);
    recent_free(k->walks);
    pthread_mutex_destroy(&k->lock);
    free(k->trie.at);
    free(k->is_text);
    free(k);
}

bool mask_is_text(const mask_maker *k, int32_t token) {
    return token >= 0 && token < k->vocab_size && mask_allows(k->is_text, token);
}

bool mask_can_spell(const mask_maker *k, uint8_t byte) {
    return k->is_token[byte];
}

static void make_dense(const mask_maker *k, text_table *table) {
    table->costs = memset(xmalloc((size_t)32 * k->words), NOT_INSIDE, (size_t)32 * k->words);
    table->inside = xcalloc(k->words, sizeof *table->inside);
    for (int32_t i = 0; i < table->listed.n; i++) {
        table->costs[table->listed.at[i].token] = table->listed.at[i].cost;
        mask_allow(table->inside, table->listed.at[i].token);
    }
    table->listed.n = 0;
}

static void add_to_table(const mask_maker *k, text_table *table, int32_t token, int32_t cost) {
    table->max_cost = max_int(table->max_cost, cost);
    if (table->costs) {
        table->costs[token] = cost;
        mask_allow(table->inside, token);
    } else if (APPEND(table->listed, (listed_token){token, cost}) == DENSE_TOKENS) {
        make_dense(k, table);
    }
}

typedef struct {
    int32_t state, n_chars;
    enum { NOT_CLOSED, JUST_CLOSED, CLOSED } exit;
} text_position;

static text_position move_in_text(const open_text *text, text_position at, uint8_t byte) {
    const automaton_state *state = &text->automaton->states.at[at.state];
    text_position next = {state->next[byte], at.n_chars + state->between_chars, NOT_CLOSED};
    if (at.exit == CLOSED || (at.exit == JUST_CLOSED && strchr(text->follows, byte)))
        next.exit = CLOSED;
    else if (byte == (uint8_t)text->closer && text->follows && state->accepts)
        next.exit = JUST_CLOSED;
    return next;
}

static text_table *build_table(const mask_maker *k, const open_text *text) {
    const automaton_state *states = text->automaton->states.at;
    text_table *table = xcalloc(1, sizeof *table);
    text_position path[MAX_TOKEN_BYTES + 1] = {{.state = text->state}};
    token_list exits = {0};
    for (int32_t i = 0; i < k->trie.n; table->work++) {
        const trie_node *node = &k->trie.at[i];
        text_position at = path[node->depth + 1] = move_in_text(text, path[node->depth], node->byte);
        i = at.state != STATE_DEAD || at.exit ? i + 1 : node->skip;
        if (node->token < 0)
            continue;
        int32_t cost = at.n_chars + states[at.state].shortest - states[text->state].shortest;
        if (at.state != STATE_DEAD && cost < NOT_INSIDE)
            add_to_table(k, table, node->token, cost);
        if (at.exit || (at.state != STATE_DEAD && cost >= NOT_INSIDE))
            token_list_push(&exits, node->token);
    }
    table->work /= 4;
    table->exits = token_trie_build(k->tokenizer, &exits);
    token_list_free(&exits);
    return table;
}

static uint64_t table_key(const open_text *text) {
    return hash_with(text->automaton->hash, (uint64_t)text->state << 8 | (uint8_t)text->closer);
}

static void keep_table(mask_maker *k, const open_text *text, text_table *table) {
    size_t bytes = table->listed.capacity * sizeof(listed_token) + table->exits.capacity * sizeof(trie_node);
    recent_put(k->tables, table_key(text), table, bytes + (table->costs ? 36 * k->words : 0));
}

static const text_table *find_table(mask_maker *k, const open_text *text) {
    text_table *table = recent_get(k->tables, table_key(text));
    if (!table)
        keep_table(k, text, table = build_table(k, text));
    return table;
}

void mask_prepare(mask_maker *k, open_text text) {
    pthread_mutex_lock(&k->lock);
    bool known = recent_get(k->tables, table_key(&text));
    pthread_mutex_unlock(&k->lock);
    if (known)
        return;
    text_table *table = build_table(k, &text);
    pthread_mutex_lock(&k->lock);
    keep_table(k, &text, table);
    pthread_mutex_unlock(&k->lock);
}

static void add_table(const mask_maker *k, uint32_t *mask, const text_table *table, int32_t spare_chars) {
    const int32_t words = k->words;
    for (int32_t i = 0; i < table->listed.n; i++)
        if (table->listed.at[i].cost <= spare_chars)
            mask_allow(mask, table->listed.at[i].token);
    if (table->costs && spare_chars >= table->max_cost) {
        for (int32_t i = 0; i < words; i++)
            mask[i] |= table->inside[i];
    } else if (table->costs) {
        __m256i spare = _mm256_set1_epi8((char)spare_chars);
        for (int32_t i = 0; i < words; i++) {
            __m256i costs = _mm256_loadu_si256((const __m256i *)table->costs + i);
            mask[i] |=
                (uint32_t)_mm256_movemask_epi8(_mm256_cmpeq_epi8(_mm256_min_epu8(costs, spare), costs));
        }
    }
}

void mask_add_inside(mask_maker *k, uint32_t *mask, open_text text) {
    pthread_mutex_lock(&k->lock);
    add_table(k, mask, find_table(k, &text), text.spare_chars);
    pthread_mutex_unlock(&k->lock);
}

static walk_result *walk_trie(const token_trie *trie, matcher *m, frame thread) {
    walk_result *result = xcalloc(1, sizeof *result);
    struct {
        thread_span threads;
        int32_t n_frames;
    } path[MAX_TOKEN_BYTES + 1];
    int32_t first = APPEND(m->threads, thread);
    path[0].threads = (thread_span){first, first + 1};
    path[0].n_frames = m->stack.n;
    m->work = 0;
    for (int32_t i = 0; i < trie->n && (m->work < MAX_MASK_WORK || result->tokens.n == 0);) {
        const trie_node *node = &trie->at[i];
        m->threads.n = path[node->depth].threads.end;
        m->stack.n = path[node->depth].n_frames;
        thread_span threads = matcher_step(m, path[node->depth].threads, node->byte);
        if (!has_threads(threads)) {
            i = node->skip;
            continue;
        }
        path[node->depth + 1].threads = threads;
        path[node->depth + 1].n_frames = m->stack.n;
        if (node->token >= 0)
            token_list_push(&result->tokens, node->token);
        i++;
    }
    m->threads.n = first;
    m->stack.n = path[0].n_frames;
    result->work = m->work;
    return result;
}

/* Returns the work that it takes with nothing cached. */
static int64_t add_thread(mask_maker *k, uint32_t *mask, matcher *m, frame thread) {
    open_text text = matcher_open_text(m, &thread);
    const text_table *table = text.automaton ? find_table(k, &text) : NULL;
    if (table)
        add_table(k, mask, table, text.spare_chars);
    thread = matcher_blur_length(m, thread, k->longest_token);
    uint64_t key = matcher_hash(m, &thread);
    walk_result *walk = recent_get(k->walks, key);
    if (!walk) {
        walk = walk_trie(table ? &table->exits : &k->trie, m, thread);
        recent_put(k->walks, key, walk, walk->tokens.capacity * sizeof(int32_t));
    }
    for (int32_t i = 0; i < walk->tokens.n; i++)
        mask_allow(mask, walk->tokens.ids[i]);
    return walk->work;
}

/* Threads that share a table pay for it once. */
static int64_t work_of_new_table(mask_maker *k, const open_text *text, uint64_t *keys, int32_t *n_keys) {
    if (!text->automaton)
        return 0;
    for (int32_t i = 0; i < *n_keys; i++)
        if (keys[i] == table_key(text))
            return 0;
    keys[(*n_keys)++] = table_key(text);
    return find_table(k, text)->work;
}

void mask_add_threads(mask_maker *k, uint32_t *mask, matcher *m, thread_span threads) {
    uint64_t table_keys[MAX_ALTERNATIVES];
    int32_t n_tables = 0;
    int64_t work = 0;
    pthread_mutex_lock(&k->lock);
    for (int32_t i = threads.first; i < threads.end && work < MAX_MASK_WORK; i++) {
        open_text text = matcher_open_text(m, &m->threads.at[i]);
        work += work_of_new_table(k, &text, table_keys, &n_tables) + add_thread(k, mask, m, m->threads.at[i]);
    }
    pthread_mutex_unlock(&k->lock);
}
