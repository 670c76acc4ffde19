/* Follows a reply through its reasoning and its answer. */
#include "text/grammar/reply_rules.h"
#include "text/reply/controls.h"
#include "text/unicode.h"

#include <string.h>

typedef enum {
    MAY_OPEN, /* reasoning or the answer may begin */
    OPENING,  /* part of the opening marker has come */
    REASONING,
    ANSWERING,
} reply_phase;

typedef struct {
    reply_phase phase;
    int32_t n_reasoned;
    int32_t n_marker_tokens; /* of the marker that is being written */
    int32_t marker_state, char_state;
    thread_span threads; /* of a bound answer */
} reply_position;

typedef struct {
    token_guide guide;
    const reply_rules *rules;
    const reply_vocabulary *vocabulary;
    int32_t budget;
    matcher matcher;
    reply_position at;
} reply_guide;

static bool is_bound(const reply_guide *g) {
    return g->rules->answer != NO_RULE;
}

static bool accepts(const automaton *a, int32_t state) {
    return a && a->states.at[state].accepts;
}

static bool is_end_token(const reply_guide *g, int32_t token) {
    return token_list_has(&g->vocabulary->eos_tokens, token);
}

static bool is_over_budget(const reply_guide *g) {
    return g->at.phase == REASONING && g->budget >= 0 && g->at.n_reasoned >= g->budget;
}

static bool is_mid_char(const reply_guide *g) {
    return !accepts(g->rules->characters, g->at.char_state);
}

/* Whether the closing marker's first token says that it has begun. Other markers are known by their bytes. */
static bool closes_by_token(const reply_guide *g) {
    const token_list *close = &g->rules->close_tokens;
    return close->n == 1 || !mask_is_text(g->vocabulary->masks, close->ids[0]);
}

/* The only token that may come, or -1. */
static int32_t forced_token(const reply_guide *g) {
    if (g->at.phase == OPENING)
        return g->rules->open_tokens.ids[g->at.n_marker_tokens];
    bool must_finish = g->at.phase == REASONING && is_bound(g) && g->at.n_marker_tokens;
    return must_finish || (is_over_budget(g) && !is_mid_char(g))
               ? g->rules->close_tokens.ids[g->at.n_marker_tokens]
               : -1;
}

static void begin_reasoning(reply_guide *g) {
    g->at.phase = REASONING;
    g->at.n_marker_tokens = 0;
    g->at.marker_state = g->at.char_state = STATE_START;
}

static void begin_answer(reply_guide *g, int32_t root) {
    g->at.phase = ANSWERING;
    if (is_bound(g))
        g->at.threads = matcher_start(&g->matcher, root);
}

static bool takes_symbol(reply_guide *g, int32_t symbol) {
    matcher *m = &g->matcher;
    int32_t n_threads = m->threads.n, n_frames = m->stack.n;
    bool taken = has_threads(matcher_step(m, g->at.threads, symbol));
    m->threads.n = n_threads;
    m->stack.n = n_frames;
    return taken;
}

static void allow_end(const reply_guide *g, uint32_t *mask) {
    for (int32_t i = 0; i < g->vocabulary->eos_tokens.n; i++)
        mask_allow(mask, g->vocabulary->eos_tokens.ids[i]);
}

/* In prose, an opening marker of text is seen as it passes; one that is no text needs leave to come. */
static bool may_open_by_token(const reply_guide *g) {
    if (g->at.phase != MAY_OPEN || !g->rules->has_prose)
        return g->at.phase == MAY_OPEN;
    size_t len;
    const char *bytes = tokenizer_bytes(g->vocabulary->tokenizer, g->rules->open_tokens.ids[0], &len);
    return accepts(g->rules->opening, automaton_run(g->rules->opening, g->at.marker_state, bytes, len));
}

static void allow_answer(reply_guide *g, uint32_t *mask) {
    const token_list *markers = &g->rules->rules.marker_tokens;
    mask_add_threads(g->vocabulary->masks, mask, &g->matcher, g->at.threads);
    for (int32_t i = 0; i < markers->n; i++)
        if (takes_symbol(g, FIRST_MARKER_BYTE + i))
            mask_allow(mask, markers->ids[i]);
    if (takes_symbol(g, SYMBOL_END))
        allow_end(g, mask);
    if (may_open_by_token(g))
        mask_allow(mask, g->rules->open_tokens.ids[0]);
}

static void write_mask(reply_guide *g, uint32_t *mask) {
    const reply_rules *r = g->rules;
    const reply_vocabulary *v = g->vocabulary;
    memset(mask, 0, mask_words(v->vocab_size) * sizeof *mask);
    if (forced_token(g) >= 0) {
        mask_allow(mask, forced_token(g));
    } else if (is_over_budget(g)) {
        mask_add_inside(v->masks, mask, (open_text){.automaton = r->characters, .state = g->at.char_state});
    } else if (!is_bound(g)) {
        memset(mask, 0xff, v->vocab_size / 32 * sizeof *mask);
        for (int32_t token = v->vocab_size / 32 * 32; token < v->vocab_size; token++)
            mask_allow(mask, token);
    } else if (g->at.phase == REASONING) {
        mask_add_inside(
            v->masks, mask,
            (open_text){.automaton = r->reasoning, .state = g->at.marker_state, .spare_chars = NO_LIMIT});
        if (closes_by_token(g))
            mask_allow(mask, r->close_tokens.ids[0]);
        if (r->has_prose)
            allow_end(g, mask);
    } else {
        allow_answer(g, mask);
    }
}

/* A byte that breaks a character may begin the next. */
static int32_t follow_chars(const automaton *utf8, int32_t state, const char *bytes, size_t len) {
    for (size_t i = 0; i < len; i++) {
        state = automaton_run(utf8, state, &bytes[i], 1);
        state = state != STATE_DEAD ? state : automaton_run(utf8, STATE_START, &bytes[i], 1);
        state = state != STATE_DEAD ? state : STATE_START;
    }
    return state;
}

static bool only_continues_char(const reply_guide *g, const char *bytes, size_t len) {
    for (size_t i = 0; i < len; i++)
        if (!utf8_is_continuation(bytes[i]))
            return false;
    return automaton_run(g->rules->characters, g->at.char_state, bytes, len) != STATE_DEAD;
}

static bool pass_reasoning(reply_guide *g, int32_t token, const char *bytes, size_t len) {
    const reply_rules *r = g->rules;
    int32_t state = automaton_run(r->reasoning, g->at.marker_state, bytes, len), forced = forced_token(g);
    bool is_text = mask_is_text(g->vocabulary->masks, token);
    bool begins_marker = closes_by_token(g) && token == r->close_tokens.ids[0];
    bool allowed = forced >= 0         ? token == forced
                   : is_over_budget(g) ? is_text && only_continues_char(g, bytes, len)
                                       : !is_bound(g) || begins_marker || (is_text && state != STATE_DEAD);
    if (!allowed)
        return false;
    g->at.marker_state = state;
    g->at.char_state = follow_chars(r->characters, g->at.char_state, bytes, len);
    g->at.n_reasoned += g->at.n_reasoned < g->budget;
    int32_t n_written = g->at.n_marker_tokens;
    bool goes_on = forced >= 0 || (n_written && token == r->close_tokens.ids[n_written]);
    g->at.n_marker_tokens = goes_on ? n_written + 1 : begins_marker;
    if (accepts(r->reasoning, state) || g->at.n_marker_tokens == r->close_tokens.n)
        begin_answer(g, r->answer_after_reasoning);
    return true;
}

static bool pass_answer(reply_guide *g, int32_t token, const char *bytes, size_t len) {
    int32_t symbol = is_end_token(g, token) ? SYMBOL_END : -1;
    int32_t marker = rules_marker_byte(&g->rules->rules, token);
    if (marker >= 0 && takes_symbol(g, marker))
        symbol = marker;
    if (symbol < 0 && !mask_is_text(g->vocabulary->masks, token))
        return false;
    thread_span threads = matcher_read(&g->matcher, g->at.threads, symbol, bytes, len);
    if (!has_threads(threads))
        return false;
    g->at.threads = threads;
    g->at.phase = ANSWERING;
    return true;
}

static bool pass_opening(reply_guide *g, int32_t token) {
    if (token != g->rules->open_tokens.ids[g->at.n_marker_tokens])
        return false;
    g->at.phase = OPENING;
    if (++g->at.n_marker_tokens == g->rules->open_tokens.n)
        begin_reasoning(g);
    return true;
}

static void pass_free_start(reply_guide *g, const char *bytes, size_t len) {
    for (size_t i = 0; i < len && g->at.phase == MAY_OPEN; i++) {
        g->at.marker_state = automaton_run(g->rules->opening, g->at.marker_state, &bytes[i], 1);
        if (g->at.marker_state == STATE_DEAD) {
            begin_answer(g, NO_RULE);
        } else if (accepts(g->rules->opening, g->at.marker_state)) {
            begin_reasoning(g);
            g->at.char_state = follow_chars(g->rules->characters, STATE_START, bytes + i + 1, len - i - 1);
        }
    }
}

/* Where the token that opens the reasoning goes on to leave it, the answer's threads have followed it all. */
static void watch_for_reasoning(reply_guide *g, const char *bytes, size_t len) {
    const reply_rules *r = g->rules;
    size_t at = 0;
    while (at < len && !accepts(r->opening, g->at.marker_state))
        g->at.marker_state = automaton_run(r->opening, g->at.marker_state, &bytes[at++], 1);
    int32_t state = automaton_run(r->reasoning, STATE_START, bytes + at, len - at);
    if (!accepts(r->opening, g->at.marker_state)) {
        g->at.phase = g->at.marker_state == STATE_DEAD ? ANSWERING : MAY_OPEN;
    } else if (state != STATE_DEAD && !accepts(r->reasoning, state)) {
        begin_reasoning(g);
        g->at.marker_state = state;
        g->at.char_state = follow_chars(r->characters, STATE_START, bytes + at, len - at);
    }
}

static bool pass_prose(reply_guide *g, int32_t token, const char *bytes, size_t len) {
    bool may_open = g->at.phase == MAY_OPEN;
    if (!pass_answer(g, token, bytes, len))
        return may_open_by_token(g) && pass_opening(g, token);
    if (may_open)
        watch_for_reasoning(g, bytes, len);
    return true;
}

static bool may_end_prose(reply_guide *g) {
    if (g->at.phase == REASONING)
        return forced_token(g) < 0 && !is_over_budget(g);
    return g->at.phase != OPENING && takes_symbol(g, SYMBOL_END);
}

static bool pass_text(reply_guide *g, int32_t token, const char *bytes, size_t len) {
    /* Under ignore_eos the reply goes on from where it was. */
    if (g->rules->has_prose && is_end_token(g, token) && may_end_prose(g))
        return true;
    if (g->at.phase == REASONING)
        return pass_reasoning(g, token, bytes, len);
    if (g->rules->has_prose && g->at.phase != OPENING)
        return pass_prose(g, token, bytes, len);
    if (!is_bound(g)) {
        pass_free_start(g, bytes, len);
        return true;
    }
    return (g->at.phase != OPENING && pass_answer(g, token, bytes, len)) ||
           (g->at.phase != ANSWERING && pass_opening(g, token));
}

/* A vocabulary has tokens for the bytes that stand for markers. They become another that UTF-8 never uses. */
static char *without_marker_bytes(const char *bytes, size_t len) {
    char *copy = xmalloc(len + 1);
    for (size_t i = 0; i < len; i++)
        copy[i] = (char)((uint8_t)bytes[i] < FIRST_MARKER_BYTE ? bytes[i] : '\xc0');
    return copy;
}

/* It only adds to the matcher, and on failure leaves the position alone. */
static bool pass(reply_guide *g, int32_t token) {
    if (token < 0 || token >= g->vocabulary->vocab_size)
        return false;
    size_t len;
    const char *bytes = tokenizer_bytes(g->vocabulary->tokenizer, token, &len);
    /* A control token is read as its byte, so that text which spells one is not taken for it. */
    int32_t marker = is_written_as_control(bytes, len) ? rules_marker_byte(&g->rules->rules, token) : -1;
    if (marker >= 0)
        return pass_text(g, token, &(char){(char)marker}, 1);
    if (mask_is_text(g->vocabulary->masks, token))
        return pass_text(g, token, bytes, len);
    char *unmarked = without_marker_bytes(bytes, len);
    bool allowed = pass_text(g, token, unmarked, len);
    free(unmarked);
    return allowed;
}

/* Prose is never free, since any token of it may open a call, whose next token needs a mask. */
static int32_t count_free(const token_guide *guide) {
    const reply_guide *g = (const reply_guide *)guide;
    if (is_bound(g) || is_over_budget(g))
        return 0;
    if (g->at.phase == ANSWERING || g->budget < 0)
        return INT32_MAX;
    return (int32_t)min_i64((int64_t)g->budget - g->at.n_reasoned + (g->at.phase == MAY_OPEN), INT32_MAX);
}

static int32_t write_masks(token_guide *guide, uint32_t *masks, const int32_t *drafts, int32_t n_drafts) {
    reply_guide *g = (reply_guide *)guide;
    const reply_position before = g->at;
    int32_t n_threads = g->matcher.threads.n, n_frames = g->matcher.stack.n, n = 0;
    for (bool goes_on = true; goes_on; n++) {
        uint32_t *mask = masks + (size_t)n * mask_words(g->vocabulary->vocab_size);
        write_mask(g, mask);
        goes_on = n < n_drafts && drafts[n] >= 0 && drafts[n] < g->vocabulary->vocab_size &&
                  mask_allows(mask, drafts[n]) && pass(g, drafts[n]);
    }
    g->at = before;
    g->matcher.threads.n = n_threads;
    g->matcher.stack.n = n_frames;
    return n;
}

static bool advance(token_guide *guide, int32_t token) {
    reply_guide *g = (reply_guide *)guide;
    bool allowed = pass(g, token);
    g->at.threads = matcher_keep_only(&g->matcher, g->at.threads);
    return allowed;
}

static void free_guide(token_guide *guide) {
    matcher_free(&((reply_guide *)guide)->matcher);
    free(guide);
}

token_guide *reply_guide_new(const reply_rules *rules, const reply_vocabulary *v, int32_t budget) {
    reply_guide *g = xmalloc(sizeof *g);
    *g = (reply_guide){.guide = {count_free, write_masks, advance, free_guide},
                       .rules = rules,
                       .vocabulary = v,
                       .budget = budget,
                       .at = {.marker_state = STATE_START}};
    matcher_init(&g->matcher, &rules->rules);
    begin_answer(g, rules->answer);
    if (rules->starts_in_reasoning)
        begin_reasoning(g);
    else if (rules->reasoning)
        g->at.phase = MAY_OPEN;
    return &g->guide;
}
