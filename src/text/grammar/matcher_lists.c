/* The matcher's arrays and objects. */
#include "text/grammar/matcher_parts.h"

enum { UNOPENED, BEFORE_FIRST, BEFORE_NEXT, BEFORE_COLON, BEFORE_VALUE, AFTER_VALUE };
enum { MAX_INDENT = 40, MAX_FREE_KEYS = 4096 };

/* Between two pieces of JSON there may be one space, or one line break and an indent. */
static bool take_space(frame *f, int32_t symbol) {
    uint8_t *n = &f->list.n_spaces;
    if (*n == 0 && (symbol == ' ' || symbol == '\n')) {
        *n = symbol == ' ' ? MAX_INDENT + 1 : 1;
        return true;
    }
    if (*n == 0 || *n > MAX_INDENT || (symbol != ' ' && symbol != '\t'))
        return false;
    ++*n;
    return true;
}

static frame in_phase(frame f, int phase) {
    f.list.phase = phase;
    f.list.n_spaces = 0;
    f.list.value = 0;
    return f;
}

static void feed_value(matcher *m, frame list, int32_t value, int32_t symbol) {
    /* Most bytes that a mask tries fail here, before anything is pushed. */
    static const bool starts_value[128] = {
        ['"'] = 1, ['{'] = 1, ['['] = 1, ['-'] = 1, ['t'] = 1, ['f'] = 1, ['n'] = 1};
    if ((symbol >= '0' && symbol <= '9') || (symbol < 128 && starts_value[symbol]))
        matcher_feed(m, matcher_descend(m, in_phase(list, AFTER_VALUE), value), symbol);
}

static int32_t next_item(const frame *array, const rule *r) {
    if (array->list.next >= r->max)
        return NEVER_RULE;
    return array->list.next < r->children.n ? r->children.ids[array->list.next] : r->rest;
}

static void feed_item(matcher *m, frame array, const rule *r, int32_t symbol) {
    int32_t item = next_item(&array, r);
    /* The count stops where it no longer matters, so that later items share their masks. */
    array.list.next += r->max != NO_LIMIT || array.list.next < r->min || array.list.next < r->children.n;
    feed_value(m, array, item, symbol);
}

static bool may_write(const matcher *m, const frame *object, const rule *r, int32_t property) {
    bool is_due = r->ordered
                      ? property >= object->list.next && property <= r->next_required.ids[object->list.next]
                      : !(object->list.written >> property & 1);
    return is_due && rule_fits(m, r->children.ids[property], object->depth);
}

static bool may_write_any(matcher *m, const frame *object, const rule *r, int32_t low, int32_t high) {
    int32_t i = low;
    while (i < high && !may_write(m, object, r, r->words.at[i].target))
        i++;
    m->work += (i - low) / 4;
    return i < high;
}

static bool may_close(const frame *list, const rule *r) {
    if (r->kind == RULE_ARRAY)
        return list->list.next >= r->min;
    int32_t missing = r->next_required.ids[list->list.next];
    while (!r->ordered && missing < r->children.n && list->list.written >> missing & 1)
        missing = r->next_required.ids[missing + 1];
    return missing == r->children.n;
}

/* Not before the required keys, or a model that never thinks of those would never end. */
static bool may_write_free_key(const matcher *m, const frame *object, const rule *r) {
    return object->list.n_free_keys < MAX_FREE_KEYS && rule_fits(m, r->rest, object->depth) &&
           may_close(object, r);
}

static bool may_go_on(matcher *m, const frame *list, const rule *r) {
    if (r->kind == RULE_ARRAY)
        return rule_fits(m, next_item(list, r), list->depth);
    return may_write_free_key(m, list, r) || may_write_any(m, list, r, 0, r->words.n);
}

static void start_key(matcher *m, frame object, const rule *r, int32_t symbol) {
    frame key = matcher_descend(m, in_phase(object, BEFORE_COLON), object.rule);
    key.kind = FRAME_KEY;
    matcher_feed(m, key, symbol);
    if (!may_write_free_key(m, &object, r))
        return;
    key.kind = FRAME_FREE_KEY;
    key.text.state = r->kind == RULE_OBJECT ? STATE_START : r->text->states.at[STATE_START].next[symbol];
    key.text.key_hash = hash_key_byte(m->rules, 0, symbol);
    matcher_emit(m, key);
}

static void finish_key(matcher *m, frame object, const rule *r, int32_t value) {
    if (r->kind == RULE_ARGUMENTS)
        object = matcher_descend(m, object, value);
    else
        object.list.value = value;
    matcher_emit(m, object);
}

void matcher_feed_key(matcher *m, frame f, const rule *r, int32_t symbol) {
    if (!word_cursor_take(&f.cursor, r, symbol))
        return;
    frame object = frame_below(m, &f);
    if (!may_write_any(m, &object, r, f.cursor.low, f.cursor.high))
        return;
    const rule_word *word = &r->words.at[f.cursor.low];
    if (word->len > f.cursor.n_read) {
        matcher_emit(m, f);
        return;
    }
    if (r->ordered)
        object.list.next = word->target + 1;
    else
        object.list.written |= 1ULL << word->target;
    finish_key(m, object, r, r->children.ids[word->target]);
}

/* Keys have one spelling, so equal keys have equal hashes. */
static bool is_taken(matcher *m, const frame *object, const rule *r, uint64_t hash) {
    m->work += (r->words.n + object->list.n_free_keys) / 8;
    for (int32_t i = 0; i < r->words.n; i++)
        if (r->words.at[i].hash == hash)
            return true;
    for (const frame *f = &m->stack.at[object->below].frame; f->kind == FRAME_USED_KEY;
         f = &m->stack.at[f->below].frame)
        if (f->text.key_hash == hash)
            return true;
    return false;
}

void matcher_feed_free_key(matcher *m, frame f, const rule *r, int32_t symbol) {
    if (symbol >= SYMBOL_END)
        return;
    const automaton_state *state = &r->text->states.at[f.text.state];
    f.text.state = state->next[symbol];
    f.text.key_hash = hash_key_byte(m->rules, f.text.key_hash, symbol);
    if (f.text.state != STATE_DEAD) {
        f.text.n_chars += state->between_chars && r->max != NO_LIMIT;
        if (r->text->states.at[f.text.state].shortest <= r->max - f.text.n_chars)
            matcher_emit(m, f);
        return;
    }
    frame object = frame_below(m, &f);
    if (!state->accepts || symbol != r->closer || is_taken(m, &object, r, f.text.key_hash))
        return;
    f.kind = FRAME_USED_KEY;
    f.below = object.below;
    object.below = matcher_descend(m, f, NEVER_RULE).below;
    /* A key of the greatest length is the last, since a repeat of it could neither end nor grow. */
    object.list.n_free_keys = f.text.n_chars == r->max ? MAX_FREE_KEYS : object.list.n_free_keys + 1;
    finish_key(m, object, r, r->rest);
}

void matcher_feed_arguments(matcher *m, frame f, const rule *r, int32_t symbol) {
    f.depth += f.list.phase == UNOPENED;
    if (symbol == r->opener)
        start_key(m, f, r, symbol);
    if (may_close(&f, r))
        matcher_feed(m, frame_below(m, &f), symbol);
}

void matcher_feed_list(matcher *m, frame f, const rule *r, int32_t symbol) {
    bool is_array = r->kind == RULE_ARRAY;
    int phase = f.list.phase;
    if (phase == UNOPENED) {
        f.depth++;
        if (symbol == (is_array ? '[' : '{'))
            matcher_emit(m, in_phase(f, BEFORE_FIRST));
    } else if (take_space(&f, symbol)) {
        matcher_emit(m, f);
    } else if (symbol == (is_array ? ']' : '}')) {
        if ((phase == BEFORE_FIRST || phase == AFTER_VALUE) && may_close(&f, r))
            matcher_emit(m, frame_below(m, &f));
    } else if (phase == AFTER_VALUE) {
        if (symbol == ',' && may_go_on(m, &f, r))
            matcher_emit(m, in_phase(f, BEFORE_NEXT));
    } else if (phase == BEFORE_COLON) {
        f.list.phase = BEFORE_VALUE;
        f.list.n_spaces = 0;
        if (symbol == ':')
            matcher_emit(m, f);
    } else if (phase == BEFORE_VALUE) {
        feed_value(m, f, f.list.value, symbol);
    } else if (is_array) {
        feed_item(m, f, r, symbol);
    } else if (symbol == '"') {
        start_key(m, f, r, symbol);
    }
}
