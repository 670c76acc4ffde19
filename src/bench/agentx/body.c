#include "bench/agentx/body.h"

#include "base/json.h"
#include "base/memory.h"
#include "base/numbers.h"

#include <ctype.h>
#include <inttypes.h>
#include <string.h>

enum { MIN_WORDS = 8, MAX_WORDS = 1 << 13, SLICE_TOKENS = 1 << 12 };

typedef enum { SYSTEM, USER, ASSISTANT } role;

typedef struct {
    role role;
    int32_t start, end; /* tokens of the prompt */
} message;

struct body_writer {
    const body_style *style;
    dispatch dispatch;
    uint64_t trace_seed;
    int32_t *path;
    message *messages;
    int32_t n_messages;
    int32_t message, token; /* how far the writing is */
    bool opened, marked;
};

static int32_t count_tokens(const tokenizer *t, const char *text, size_t len) {
    token_list ids = {0};
    kaon_error ignored;
    int32_t n = tokenizer_encode(t, &ids, text, len, false, &ignored) ? ids.n : -1;
    token_list_free(&ids);
    return n;
}

static bool is_word(const tokenizer *t, const char *text, size_t len) {
    if (len < 2 || len > FILLER_WORD_BYTES || text[0] != ' ')
        return false;
    for (size_t i = 1; i < len; i++)
        if (!isalpha((unsigned char)text[i]))
            return false;
    return count_tokens(t, text, len) == 1 && count_tokens(t, text + 1, len - 1) == 1;
}

static bool words_stay_apart(const body_style *style, const tokenizer *t) {
    buffer all = {0};
    for (int32_t i = 0; i < style->n_words; i++)
        buffer_append(&all, style->words[i].text, style->words[i].len);
    bool apart = count_tokens(t, all.data, all.len) == style->n_words;
    buffer_free(&all);
    return apart;
}

bool body_style_init(body_style *style, const tokenizer *t, const char *model, uint64_t seed, uint64_t run,
                     kaon_error *err) {
    json_t *name = json_string(model);
    *style = (body_style){.words = xcalloc(MAX_WORDS, sizeof *style->words),
                          .model = name ? json_dumps(name, JSON_ENCODE_ANY) : NULL,
                          .seed = seed,
                          .run = run};
    json_decref(name);
    if (!style->model)
        return refuse(err, "the model's name is not valid UTF-8");
    for (int32_t id = 0; id < tokenizer_base_size(t) && style->n_words < MAX_WORDS; id++) {
        size_t len;
        const char *text = tokenizer_bytes(t, id, &len);
        if (is_word(t, text, len)) {
            memcpy(style->words[style->n_words].text, text, len);
            style->words[style->n_words++].len = (uint8_t)len;
        }
    }
    if (style->n_words < MIN_WORDS)
        return refuse(err, "filler text needs %d words of one token each, and the tokenizer has %d",
                      MIN_WORDS, style->n_words);
    return words_stay_apart(style, t) ||
           refuse(err, "the tokenizer joins words across spaces, so filler text would have the wrong length");
}

void body_style_free(body_style *style) {
    free(style->words);
    free(style->model);
}

uint64_t body_marker(const body_style *style, int32_t play) {
    return mix64(mix64(style->run) + (uint64_t)play) >> 16;
}

static void cut_messages(body_writer *w, int32_t end) {
    while (w->n_messages && w->messages[w->n_messages - 1].start >= end)
        w->n_messages--;
    if (w->n_messages)
        w->messages[w->n_messages - 1].end = end;
}

/* Changes the messages of the turn before into those of this one. */
static void lay_out_turn(body_writer *w, const trace_agent *agent, int32_t index) {
    const trace_turn *turn = &agent->turns[index];
    int32_t block = w->dispatch.trace->block_size, kept = turn->n_kept * block;
    cut_messages(w, kept);
    bool has_user = w->n_messages > 1 || (w->n_messages && w->messages[0].role == USER);
    if (kept == turn->n_input && has_user && w->messages[w->n_messages - 1].role == USER)
        return;
    int32_t n_leading = !index ? agent->n_system_tokens : has_user ? turn[-1].n_output : 0;
    int32_t split = min_int(kept + round_up(n_leading, block), turn->n_blocks * block);
    if (split == turn->n_input)
        split = max_int(split - block, 0);
    if (split > kept)
        w->messages[w->n_messages++] = (message){index ? ASSISTANT : SYSTEM, kept, split};
    else
        cut_messages(w, split);
    w->messages[w->n_messages++] = (message){USER, split, turn->n_input};
}

body_writer *body_writer_new(const body_style *style, const dispatch *d) {
    body_writer *w = xmalloc(sizeof *w);
    *w = (body_writer){.style = style,
                       .dispatch = *d,
                       .trace_seed = mix64(mix64(style->seed) ^ hash_text(d->trace->id)),
                       .path = block_tree_path(&d->trace->blocks, dispatch_turn(d)->tip),
                       .messages = xcalloc(2 * ((size_t)d->turn + 1), sizeof *w->messages)};
    for (int32_t i = 0; i <= d->turn; i++)
        lay_out_turn(w, &d->trace->agents[d->agent], i);
    return w;
}

void body_writer_free(body_writer *w) {
    free(w->path);
    free(w->messages);
    free(w);
}

/* A block's words depend on its id alone, and those of the tail on the turn. */
static uint64_t block_seed(const body_writer *w, int32_t block) {
    const trace_turn *turn = dispatch_turn(&w->dispatch);
    if (block < turn->n_blocks)
        return mix64(w->trace_seed + (uint64_t)w->dispatch.trace->blocks.nodes[w->path[block + 1]].id);
    return mix64(mix64(~w->trace_seed + (uint64_t)turn->place) + (uint64_t)block);
}

/* At most a slice of them. A message starts without the space. */
static void write_words(body_writer *w, int32_t end, buffer *out) {
    char text[SLICE_TOKENS * sizeof(filler_word)], *at = text;
    const body_style *style = w->style;
    int32_t size = w->dispatch.trace->block_size;
    size_t skip = w->token == w->messages[w->message].start && w->token < end;
    while (w->token < end) {
        uint64_t state = block_seed(w, w->token / size) + (uint64_t)(w->token % size);
        int32_t n = min_int(end - w->token, size - w->token % size);
        for (int32_t i = 0; i < n; i++) {
            const filler_word *word = &style->words[(mix64(state++) >> 32) * (uint64_t)style->n_words >> 32];
            memcpy(at, word, sizeof *word);
            at += word->len;
        }
        w->token += n;
    }
    buffer_append(out, text + skip, (size_t)(at - text) - skip);
}

static void open_message(body_writer *w, buffer *out) {
    static const char *const names[] = {[SYSTEM] = "system", [USER] = "user", [ASSISTANT] = "assistant"};
    role speaker = w->messages[w->message].role;
    if (!w->message)
        buffer_printf(out,
                      "{\"model\":%s,\"max_tokens\":%d,\"ignore_eos\":true,\"stream\":true,"
                      "\"stream_options\":{\"include_usage\":true},\"messages\":[",
                      w->style->model,
                      w->dispatch.warmup ? 1 : max_int(dispatch_turn(&w->dispatch)->n_output, 1));
    buffer_printf(out, "{\"role\":\"%s\",\"content\":\"", names[speaker]);
    if (speaker == USER && !w->marked)
        buffer_printf(out, "[rid:%012" PRIx64 "]\\n\\n", body_marker(w->style, w->dispatch.play));
    w->marked |= speaker == USER;
    w->opened = true;
}

bool body_writer_step(body_writer *w, buffer *out) {
    for (int32_t limit = w->token + SLICE_TOKENS; w->message < w->n_messages; w->opened = false) {
        const message *m = &w->messages[w->message];
        if (!w->opened)
            open_message(w, out);
        write_words(w, min_int(m->end, limit), out);
        if (w->token < m->end)
            return false;
        buffer_puts(out, ++w->message < w->n_messages ? "\"}," : "\"}]}");
    }
    return true;
}
