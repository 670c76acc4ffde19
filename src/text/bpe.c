#include "text/bpe.h"

#include "base/memory.h"
#include "base/numbers.h"

#include <stdatomic.h>
#include <string.h>

enum { NONE = -1 };
/* A window's symbols stay in the second-level cache. Its end seldom changes a token before the margin. */
enum { WINDOW_BYTES = 8192, MARGIN_BYTES = 512 };

typedef struct {
    int32_t rank; /* from 1; 0 where the pair does not merge */
    int32_t token;
} merge;

typedef struct {
    int32_t left, right;
    merge merge;
} merge_entry;

struct bpe {
    const vocabulary *vocabulary;
    int32_t byte_tokens[256];
    /* The large table misses the CPU's cache, and a piece's first round needs only this one. */
    merge byte_merges[256][256];
    merge_entry *merges; /* [merge_mask + 1] open addressing by pair; NULL where ids are ranks */
    uint64_t merge_mask;
    bool ignore_merges;
    /* By id: merging the token's own bytes is known to give it. Not every token is reachable, so this is
     * learnt as pieces come. It only saves work, and threads may race to set it. */
    atomic_bool *reachable;
};

/* A node of the piece's linked list. */
typedef struct bpe_symbol {
    int32_t token, previous, next;
    merge with_next;
} symbol;

static merge_entry *merge_slot(const bpe *b, int32_t left, int32_t right) {
    uint64_t at = mix64((uint64_t)left << 32 | (uint64_t)right) & b->merge_mask;
    while (b->merges[at].merge.rank && (b->merges[at].left != left || b->merges[at].right != right))
        at = (at + 1) & b->merge_mask;
    return &b->merges[at];
}

static bool check_settings(bpe *b, const json_t *model, kaon_error *err) {
    const char *type = "BPE", *prefix = "", *suffix = "";
    double dropout = 0;
    bool byte_fallback = false;
    if (!json_get_string(model, "type", &type, err) ||
        !json_get_string(model, "continuing_subword_prefix", &prefix, err) ||
        !json_get_string(model, "end_of_word_suffix", &suffix, err) ||
        !json_get_double(model, "dropout", 0, 1, &dropout, err) ||
        !json_get_bool(model, "byte_fallback", &byte_fallback, err) ||
        !json_get_bool(model, "ignore_merges", &b->ignore_merges, err))
        return false;
    if (strcmp(type, "BPE") != 0)
        return refuse(err, "the type %s is not supported, only BPE", type);
    const char *unsupported = *prefix         ? "continuing_subword_prefix"
                              : *suffix       ? "end_of_word_suffix"
                              : dropout > 0   ? "dropout"
                              : byte_fallback ? "byte_fallback"
                                              : NULL;
    return !unsupported || refuse(err, "%s is not supported, only plain byte-level BPE", unsupported);
}

static bool add_token(vocabulary *v, buffer *bytes, void *member, kaon_error *err) {
    const char *spelling = json_object_iter_key(member);
    const json_t *value = json_object_iter_value(member);
    json_int_t id = json_is_integer(value) ? json_integer_value(value) : NONE;
    if (id < 0 || id > MAX_TOKEN_ID)
        return refuse(err, "vocab: the id of \"%s\" must be an integer from 0 to %d", spelling, MAX_TOKEN_ID);
    buffer_truncate(bytes, 0);
    bool byte_level = vocabulary_unspell(bytes, spelling, strlen(spelling));
    if (!vocabulary_set(v, (int32_t)id, bytes->data, bytes->len))
        return refuse(err, "vocab: \"%s\" has the id %d of another token", spelling, (int)id);
    if (byte_level && bytes->len)
        vocabulary_index(v, (int32_t)id);
    return true;
}

static bool load_vocabulary(vocabulary *v, json_t *vocab, kaon_error *err) {
    if (!json_object_size(vocab))
        return refuse(err, "vocab must be an object that holds tokens");
    vocabulary_reserve(v, json_object_size(vocab));
    buffer bytes = {0};
    bool ok = true;
    for (void *member = json_object_iter(vocab); ok && member; member = json_object_iter_next(vocab, member))
        ok = add_token(v, &bytes, member, err);
    buffer_free(&bytes);
    return ok;
}

static bool find_byte_tokens(bpe *b, const json_t *model, kaon_error *err) {
    for (int byte = 0; byte < 256; byte++) {
        b->byte_tokens[byte] = vocabulary_find(b->vocabulary, &(char){(char)byte}, 1);
        if (b->byte_tokens[byte] == NONE && json_member(model, "unk_token"))
            return refuse(err, "unk_token is not supported, and the byte 0x%02x has no token", byte);
    }
    return true;
}

/* A merge is spelled "left right" or ["left", "right"]. Leaves the bytes of both sides in `joined`. */
static bool read_merge(buffer *joined, size_t *left_len, const json_t *entry) {
    const char *left = json_string_value(entry), *right = NULL;
    size_t spelled_len = 0;
    if (left && strchr(left, ' ')) {
        spelled_len = strcspn(left, " ");
        right = left + spelled_len + 1;
    } else if (json_array_size(entry) == 2) {
        left = json_string_value(json_array_get(entry, 0));
        spelled_len = json_string_length(json_array_get(entry, 0));
        right = json_string_value(json_array_get(entry, 1));
    }
    buffer_truncate(joined, 0);
    if (!left || !right || !vocabulary_unspell(joined, left, spelled_len))
        return false;
    *left_len = joined->len;
    return vocabulary_unspell(joined, right, strlen(right));
}

static bool add_merge(bpe *b, buffer *joined, const json_t *entry, int32_t index, kaon_error *err) {
    size_t left_len;
    if (!read_merge(joined, &left_len, entry))
        return refuse(err, "merges[%d] must be two byte-level tokens, as \"a b\" or [\"a\", \"b\"]", index);
    merge_entry m = {
        .left = vocabulary_find(b->vocabulary, joined->data, left_len),
        .right = vocabulary_find(b->vocabulary, joined->data + left_len, joined->len - left_len),
        .merge = {.rank = index + 1, .token = vocabulary_find(b->vocabulary, joined->data, joined->len)},
    };
    if (m.left == NONE || m.right == NONE || m.merge.token == NONE)
        return refuse(err, "merges[%d] uses or makes a token that is not in vocab", index);
    *merge_slot(b, m.left, m.right) = m;
    if (joined->len == 2)
        b->byte_merges[(unsigned char)joined->data[0]][(unsigned char)joined->data[1]] = m.merge;
    return true;
}

static bool load_merges(bpe *b, const json_t *merges, kaon_error *err) {
    if (!json_is_array(merges))
        return refuse(err, "merges must be an array, not %s", json_kind(merges));
    size_t n = json_array_size(merges);
    while (b->merge_mask < 2 * n)
        b->merge_mask = b->merge_mask * 2 + 1;
    b->merges = xcalloc(b->merge_mask + 1, sizeof *b->merges);
    buffer joined = {0};
    bool ok = true;
    for (size_t i = 0; ok && i < n; i++)
        ok = add_merge(b, &joined, json_array_get(merges, i), (int32_t)i, err);
    buffer_free(&joined);
    return ok;
}

bpe *bpe_load(const json_t *model, vocabulary *v, kaon_error *err) {
    bpe *b = xcalloc(1, sizeof *b);
    b->vocabulary = v;
    if (!check_settings(b, model, err) || !load_vocabulary(v, json_member(model, "vocab"), err) ||
        !find_byte_tokens(b, model, err) || !load_merges(b, json_member(model, "merges"), err)) {
        bpe_free(b);
        return NULL;
    }
    b->reachable = xcalloc(v->size, sizeof *b->reachable);
    return b;
}

static merge merge_into(const bpe *b, const char *joined, size_t len) {
    int32_t token = vocabulary_find(b->vocabulary, joined, len);
    return (merge){.rank = token + 1, .token = token};
}

bpe *bpe_by_rank(const vocabulary *v) {
    bpe *b = xcalloc(1, sizeof *b);
    b->vocabulary = v;
    b->ignore_merges = true;
    b->reachable = xcalloc(v->size, sizeof *b->reachable);
    for (int left = 0; left < 256; left++) {
        b->byte_tokens[left] = vocabulary_find(v, &(char){(char)left}, 1);
        for (int right = 0; right < 256; right++)
            b->byte_merges[left][right] = merge_into(b, (char[]){(char)left, (char)right}, 2);
    }
    return b;
}

void bpe_free(bpe *b) {
    if (!b)
        return;
    free(b->merges);
    free(b->reachable);
    free(b);
}

/* An older merge of this symbol goes stale, since its rank changes. */
static void queue_merge(bpe_scratch *s, int32_t at, merge with_next) {
    s->symbols[at].with_next = with_next;
    if (with_next.rank)
        merge_queue_push(&s->queue, (queued_merge){with_next.rank, at});
}

/* Returns the number of symbols. A byte without a token is dropped, as in the reference. */
static int32_t link_bytes(const bpe *b, bpe_scratch *s, const char *piece, size_t len) {
    if (len > s->capacity) {
        s->capacity = len + 64;
        s->symbols = xrealloc(s->symbols, s->capacity * sizeof *s->symbols);
        /* Each merge leaves the queue and adds at most two. */
        merge_queue_reserve(&s->queue, 2 * s->capacity);
    }
    int32_t n = 0;
    unsigned char last = 0;
    for (size_t i = 0; i < len; i++) {
        unsigned char byte = (unsigned char)piece[i];
        if (b->byte_tokens[byte] == NONE)
            continue;
        s->symbols[n] = (symbol){.token = b->byte_tokens[byte], .previous = n - 1, .next = NONE};
        if (n) {
            s->symbols[n - 1].next = n;
            queue_merge(s, n - 1, b->byte_merges[last][byte]);
        }
        last = byte;
        n++;
    }
    return n;
}

static merge find_merge(const bpe *b, const bpe_scratch *s, const char *piece, int32_t at) {
    const symbol *left = &s->symbols[at], *right = &s->symbols[left->next];
    if (b->merges)
        return merge_slot(b, left->token, right->token)->merge;
    /* No byte was dropped, so a symbol's index is its offset. */
    return merge_into(b, piece + at, (size_t)(left->next - at) + b->vocabulary->entries[right->token].len);
}

static void merge_with_next(const bpe *b, bpe_scratch *s, const char *piece, int32_t at) {
    symbol *left = &s->symbols[at], *right = &s->symbols[left->next];
    left->token = left->with_next.token;
    left->next = right->next;
    left->with_next = right->with_next = (merge){0};
    if (left->next != NONE) {
        s->symbols[left->next].previous = at;
        queue_merge(s, at, find_merge(b, s, piece, at));
    }
    if (left->previous != NONE)
        queue_merge(s, left->previous, find_merge(b, s, piece, left->previous));
}

/* Leaves the tokens in the list of symbols, and returns what link_bytes does. */
static int32_t merge_bytes(const bpe *b, bpe_scratch *s, const char *bytes, size_t len) {
    int32_t n = link_bytes(b, s, bytes, len);
    for (queued_merge next; merge_queue_pop(&s->queue, &next);)
        if (s->symbols[next.at].with_next.rank == next.rank)
            merge_with_next(b, s, bytes, next.at);
    return n;
}

static void push_tokens(token_list *out, const bpe_scratch *s, int32_t end) {
    for (int32_t at = 0; at != end; at = s->symbols[at].next)
        token_list_push(out, s->symbols[at].token);
}

/* The start of the token that reaches into a whole window's margin. */
static int32_t find_seam(const bpe_scratch *s) {
    int32_t at = 0;
    while (s->symbols[at].next != NONE && s->symbols[at].next <= WINDOW_BYTES - MARGIN_BYTES)
        at = s->symbols[at].next;
    return at;
}

/* Merges of a rank lie all over a piece, so in a long one each misses the cache. But a list of tokens is the
 * right one exactly if no merge would cross between any two neighbours, and that depends on those two alone.
 * So windows may be merged apart if each starts with a token that the one before has there too. False, with
 * some tokens pushed, if one does not. */
static bool merge_in_windows(const bpe *b, bpe_scratch *s, token_list *out, const char *piece, size_t len) {
    for (int32_t shared_token = NONE;;) {
        size_t window = len < WINDOW_BYTES ? len : WINDOW_BYTES;
        bool drops_bytes = (size_t)merge_bytes(b, s, piece, window) < window;
        if (drops_bytes || (shared_token != NONE && s->symbols[0].token != shared_token))
            return false;
        int32_t seam = window == len ? NONE : find_seam(s);
        push_tokens(out, s, seam);
        if (seam <= 0)
            return seam == NONE;
        shared_token = s->symbols[seam].token;
        piece += seam;
        len -= (size_t)seam;
    }
}

static void merge_piece(const bpe *b, bpe_scratch *s, token_list *out, const char *piece, size_t len) {
    int32_t before = out->n;
    if (len > WINDOW_BYTES && merge_in_windows(b, s, out, piece, len))
        return;
    out->n = before;
    if (merge_bytes(b, s, piece, len))
        push_tokens(out, s, NONE);
}

void bpe_encode(const bpe *b, bpe_scratch *scratch, token_list *out, const char *piece, size_t len) {
    int32_t whole = vocabulary_find(b->vocabulary, piece, len);
    if (whole != NONE &&
        (b->ignore_merges || atomic_load_explicit(&b->reachable[whole], memory_order_relaxed))) {
        token_list_push(out, whole);
        return;
    }
    int32_t before = out->n;
    merge_piece(b, scratch, out, piece, len);
    if (out->n == before + 1 && out->ids[before] == whole)
        atomic_store_explicit(&b->reachable[whole], true, memory_order_relaxed);
}

void bpe_scratch_free(bpe_scratch *scratch) {
    free(scratch->symbols);
    merge_queue_free(&scratch->queue);
}
