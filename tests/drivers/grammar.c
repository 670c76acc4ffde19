/* drive_grammar FOLDER VOCAB_SIZE END_TOKEN: answers each JSON line of standard input with one line.
 * A request holds demands: "schema", "tools", "calls", "function", "one_call", "budget", "syntax" (a form of
 * calls), "reasoning" (a form of it) and "thinking" ("open", "may" or absent). With them,
 *   "text" or "ids" -> {"taken", "ends", "free", "mask_us"}: how far the text's tokens are allowed;
 *                      if it may end there, also "reply", as the reply parser reads it
 *   "walks", "seed" -> {"replies"}: random replies under the masks, as the reply parser reads them
 * "closer" is the markup after a raw value, which walks write now and then.
 * "drafts" asks for so many further masks at each token. With "audit", each mask must equal what advancing
 * allows, for every token, and each draft's mask the one that advancing leads to. */
#include "text/grammar.h"
#include "base/memory.h"
#include "text/reply/stream.h"

#include <assert.h>
#include <stdio.h>
#include <string.h>
#include <time.h>

enum { MAX_DRAFTS = 7, MAX_WALK = 4000 };

typedef struct {
    tokenizer *tokenizer;
    int32_t vocab_size, words, end_token;
    uint32_t *masks, *scratch;
    const json_t *request;
    reply_demands demands;
    grammar *grammar;
    uint64_t random;
} session;

static const char *text_of(const session *s, const char *key) {
    const char *text = json_string_value(json_member(s->request, key));
    return text ? text : "";
}

static int32_t number_of(const session *s, const char *key, int32_t otherwise) {
    const json_t *value = json_member(s->request, key);
    return value ? (int32_t)json_integer_value(value) : otherwise;
}

static bool allows(const uint32_t *mask, int32_t token) {
    return mask[token / 32] >> (token % 32) & 1;
}

static double thread_us(void) {
    struct timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return (double)now.tv_sec * 1e6 + (double)now.tv_nsec / 1e3;
}

static token_guide *replay(const session *s, const int32_t *tokens, int32_t n) {
    token_guide *g = grammar_start(s->grammar);
    for (int32_t i = 0; i < n; i++) {
        bool allowed = g->advance(g, tokens[i]);
        assert(allowed);
    }
    return g;
}

/* Advancing uses no trie, table or cache. A refusal leaves the guide where it was. */
static void audit_mask(const session *s, const uint32_t *mask, const int32_t *tokens, int32_t n) {
    token_guide *g = replay(s, tokens, n);
    int32_t n_allowed = 0;
    bool is_free = g->count_free(g) > 0;
    for (int32_t token = 0; token < s->vocab_size; token++) {
        bool allowed = g->advance(g, token);
        if (allowed != allows(mask, token) || (is_free && !allowed)) {
            fprintf(stderr, "after %d tokens, the mask is wrong for token %d\n", n, token);
            abort();
        }
        if (allowed) {
            n_allowed++;
            g->free(g);
            g = replay(s, tokens, n);
        }
    }
    assert(n_allowed > 0);
    g->free(g);
}

static void audit_drafts(const session *s, const int32_t *tokens, int32_t at, int32_t n_drafts,
                         int32_t n_masks) {
    for (int32_t i = 0; i < n_masks; i++) {
        const uint32_t *mask = s->masks + (size_t)i * s->words;
        token_guide *g = replay(s, tokens, at + i);
        g->write_masks(g, s->scratch, NULL, 0);
        assert(memcmp(mask, s->scratch, s->words * sizeof *mask) == 0);
        assert((i < n_drafts && allows(mask, tokens[at + i])) == (i + 1 < n_masks));
        g->free(g);
    }
}

static json_t *follow(session *s, const token_list *tokens) {
    token_guide *g = grammar_start(s->grammar);
    json_t *frees = json_array(), *times = json_array();
    int32_t at = 0;
    for (;; at++) {
        int32_t n_drafts = min_int(min_int(number_of(s, "drafts", 0), MAX_DRAFTS), tokens->n - at);
        json_array_append_new(frees, json_integer(g->count_free(g)));
        double start = thread_us();
        int32_t n_masks = g->write_masks(g, s->masks, n_drafts ? tokens->ids + at : NULL, n_drafts);
        json_array_append_new(times, json_real((thread_us() - start) / n_masks));
        if (json_member(s->request, "audit")) {
            audit_mask(s, s->masks, tokens->ids, at);
            audit_drafts(s, tokens->ids, at, n_drafts, n_masks);
        }
        if (at == tokens->n || !allows(s->masks, tokens->ids[at]))
            break;
        bool allowed = g->advance(g, tokens->ids[at]);
        assert(allowed);
    }
    g->free(g);
    return json_pack("{si si sb so so}", "tokens", tokens->n, "taken", at, "ends",
                     at == tokens->n && allows(s->masks, s->end_token), "free", frees, "mask_us", times);
}

static uint32_t draw(session *s, uint32_t bound) {
    return (uint32_t)(mix64(s->random++) % bound);
}

/* Most tokens are plain words, so an even draw would seldom close anything. */
static bool is_favoured(const session *s, int32_t token, uint32_t taste) {
    size_t len;
    const char *bytes = tokenizer_bytes(s->tokenizer, token, &len);
    if (taste == 0 || (taste == 1 && len == 1))
        return true;
    const char *wanted = taste == 1 ? "" : taste == 2 ? "\\<\n{[,." : "\"]}>";
    for (size_t i = 0; i < len; i++)
        if (bytes[i] && strchr(wanted, bytes[i]))
            return true;
    return false;
}

/* Writes the tag that ends a raw value, which chance would never spell. */
static void close_raw_value(session *s, token_guide *g, token_list *tokens) {
    const char *tag = *text_of(s, "closer") ? text_of(s, "closer") : "\n</parameter>\n";
    token_list ids = {0};
    kaon_error err;
    tokenizer_encode(s->tokenizer, &ids, tag, strlen(tag), false, &err);
    uint32_t *masks = xcalloc((size_t)(ids.n + 1) * s->words, sizeof *masks);
    if (g->write_masks(g, masks, ids.ids, ids.n) > ids.n)
        for (int32_t i = 0; i < ids.n && g->advance(g, ids.ids[i]); i++)
            token_list_push(tokens, ids.ids[i]);
    free(masks);
    token_list_free(&ids);
}

static int32_t pick(session *s) {
    uint32_t taste = draw(s, 5), n_favoured = 0, n_allowed = 0;
    int32_t favoured = -1, any = -1;
    if (allows(s->masks, s->end_token) && draw(s, 3) == 0)
        return s->end_token;
    for (int32_t token = 0; token < s->vocab_size; token++) {
        if (!allows(s->masks, token))
            continue;
        any = draw(s, ++n_allowed) ? any : token;
        if (is_favoured(s, token, taste) && draw(s, ++n_favoured) == 0)
            favoured = token;
    }
    assert(any >= 0);
    return favoured >= 0 ? favoured : any;
}

static json_t *read_back(const session *s, const token_list *tokens, bool ended) {
    static const char *const kinds[] = {"reasoning", "text", "call", "arguments", "end"};
    reply_stream *stream = reply_stream_new(s->tokenizer, &(text_stream_options){.skip_special_tokens = true},
                                            &s->demands.format);
    for (int32_t i = 0; i < tokens->n - ended; i++)
        reply_stream_push(stream, tokens->ids[i], true);
    reply_stream_finish(stream, ended ? REPLY_ENDED : REPLY_CUT_OFF, true);
    const reply_parts parts = *reply_stream_take(stream).parts;
    json_t *list = json_array(), *ids = json_array();
    for (const reply_part *p = parts.items; p && p < parts.items + parts.n; p++)
        json_array_append_new(
            list, json_pack("[ss%]", kinds[p->kind], p->len ? parts.bytes.data + p->at : "", p->len));
    for (int32_t i = 0; i < tokens->n; i++)
        json_array_append_new(ids, json_integer(tokens->ids[i]));
    reply_stream_free(stream);
    return json_pack("{sb so so}", "ended", ended, "parts", list, "ids", ids);
}

static json_t *walk(session *s) {
    token_guide *g = grammar_start(s->grammar);
    token_list tokens = {0};
    bool ended = false;
    while (!ended && tokens.n < number_of(s, "max_tokens", MAX_WALK)) {
        if (s->demands.format.tools && draw(s, 6) == 0)
            close_raw_value(s, g, &tokens);
        g->write_masks(g, s->masks, NULL, 0);
        int32_t token = pick(s);
        bool allowed = g->advance(g, token);
        assert(allowed);
        token_list_push(&tokens, token);
        ended = token == s->end_token;
    }
    g->free(g);
    if (json_member(s->request, "audit"))
        json_decref(follow(s, &tokens));
    json_t *reply = read_back(s, &tokens, ended);
    token_list_free(&tokens);
    return reply;
}

static json_t *run(session *s) {
    const json_t *text = json_member(s->request, "text"), *ids = json_member(s->request, "ids");
    if (text || ids) {
        token_list tokens = {0};
        kaon_error err;
        if (text)
            tokenizer_encode(s->tokenizer, &tokens, json_string_value(text), json_string_length(text), false,
                             &err);
        for (size_t i = 0; i < json_array_size(ids); i++)
            token_list_push(&tokens, (int32_t)json_integer_value(json_array_get(ids, i)));
        json_t *result = follow(s, &tokens);
        if (json_is_true(json_member(result, "ends"))) {
            token_list_push(&tokens, s->end_token);
            json_object_set_new(result, "reply", read_back(s, &tokens, true));
        }
        token_list_free(&tokens);
        return result;
    }
    json_t *replies = json_array();
    s->random = mix64(number_of(s, "seed", 0));
    for (int32_t i = 0; i < number_of(s, "walks", 0); i++)
        json_array_append_new(replies, walk(s));
    return json_pack("{so}", "replies", replies);
}

static json_t *answer(session *s, grammar_compiler *compiler) {
    const char *calls = text_of(s, "calls"), *thinking = text_of(s, "thinking"),
               *syntax = text_of(s, "syntax");
    s->demands = (reply_demands){
        .format = {.starts_in_reasoning = !strcmp(thinking, "open"),
                   .may_reason = *thinking,
                   .tools = json_member(s->request, "tools"),
                   .one_call = json_is_true(json_member(s->request, "one_call"))},
        .reasoning_budget = number_of(s, "budget", -1),
        .schema = json_member(s->request, "schema"),
        .calls = *text_of(s, "function") ? CALLS_NAMED
                 : *calls                ? CALLS_REQUIRED
                                         : CALLS_AUTO,
        .function = text_of(s, "function"),
    };
    kaon_error err;
    const char *usual = strcmp(syntax, "none") ? "qwen3" : "none", *reasoning = text_of(s, "reasoning");
    double start = thread_us();
    if (!reply_syntax_choose(&s->demands.format.syntax, "", *reasoning ? reasoning : usual,
                             *syntax ? syntax : "qwen3_coder", &err) ||
        !grammar_compile(compiler, &s->grammar, &s->demands, &err))
        return json_pack("{ss ss}", "error", err.message, "field", err.field);
    double compile_us = thread_us() - start;
    json_t *result = s->grammar ? run(s) : json_pack("{sb}", "unguided", true);
    json_object_set_new(result, "compile_us", json_real(compile_us));
    grammar_release(s->grammar);
    return result;
}

int main(int argc, char **argv) {
    kaon_error err = {.message = "usage: drive_grammar FOLDER VOCAB_SIZE END_TOKEN"};
    session s = {.tokenizer = argc == 4 ? tokenizer_load(argv[1], &err) : NULL};
    if (!s.tokenizer) {
        fprintf(stderr, "%s\n", err.message);
        return 1;
    }
    s.vocab_size = (int32_t)strtol(argv[2], NULL, 10);
    s.end_token = (int32_t)strtol(argv[3], NULL, 10);
    s.words = mask_words(s.vocab_size);
    s.masks = xcalloc((size_t)(MAX_DRAFTS + 2) * s.words, sizeof *s.masks);
    s.scratch = s.masks + (size_t)(MAX_DRAFTS + 1) * s.words;
    grammar_compiler *compiler =
        grammar_compiler_new(s.tokenizer, s.vocab_size, &(token_list){.ids = &s.end_token, .n = 1});
    char *line = NULL;
    size_t capacity = 0;
    for (ssize_t len; (len = getline(&line, &capacity, stdin)) > 0;) {
        json_t *request = json_parse(line, (size_t)len, "the request", &err);
        s.request = request;
        json_t *result = request ? answer(&s, compiler) : json_pack("{ss}", "error", err.message);
        json_dumpf(result, stdout, JSON_COMPACT);
        puts("");
        fflush(stdout);
        json_decref(request);
        json_decref(result);
    }
    free(line);
    free(s.masks);
    grammar_compiler_free(compiler);
    tokenizer_free(s.tokenizer);
    return 0;
}
