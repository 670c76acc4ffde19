/* The real server and engine over a runner that says what the prompt tells it to.
 *
 *     drive_scripted_server TOKENIZER_FOLDER OPTIONS_JSON
 *
 * The reply is the text in the prompt's last [[...]], then the end token, over and over. In the text,
 *     !sampling  is replaced by the settings that reached the runner, as JSON
 *     !nan       makes the logits after the text not finite
 *     !lose      loses the device after the text
 * With drafts, the decode at position p accepts p % (n_drafts + 1) of them.
 * No step ends while the file named by the option "gate" exists. */
#include "base/file.h"
#include "base/log.h"
#include "base/memory.h"
#include "base/numbers.h"
#include "engine/model_text.h"
#include "server/server.h"

#include <math.h>
#include <string.h>
#include <unistd.h>

enum { STEP_ROWS = 512, MAX_LISTED = 8, LOSE_DEVICE = -2 };

typedef struct {
    token_list prompt, reply;
    int32_t n_said;
} script;

typedef struct {
    runner runner;
    const tokenizer *tokenizer;
    int32_t end_token;
    const char *gate;
    int32_t step_microseconds;
    bool is_lost;
    script *scripts; /* [max_seqs] */
    kaon_token *outputs;
    int32_t *n_kept;
} scripted_runner;

static void describe_sampling(buffer *out, const step_sampling *s, const int32_t *words) {
    buffer_printf(out, "{\"seed\":%ld,\"temperature\":%g,\"top_p\":%g,\"min_p\":%g,\"top_k\":%d,",
                  (long)s->seed, s->temperature, s->top_p, s->min_p, s->top_k);
    buffer_printf(out, "\"presence_penalty\":%g,\"frequency_penalty\":%g,\"repetition_penalty\":%g,",
                  s->presence_penalty, s->frequency_penalty, s->repetition_penalty);
    buffer_puts(out, "\"logit_bias\":{");
    for (int32_t i = 0; i < s->n_bias; i++) {
        kaon_logit_bias entry;
        memcpy(&entry, &words[s->bias_at + 2 * i], sizeof entry);
        buffer_printf(out, "%s\"%d\":%g", i ? "," : "", entry.token, entry.bias);
    }
    buffer_puts(out, "}}");
}

static void find_text(buffer *out, const buffer *prompt) {
    const char *start = NULL, *end = prompt->data + prompt->len;
    for (const char *at = prompt->data; (at = memmem(at, end - at, "[[", 2)); at += 2)
        start = at + 2;
    const char *stop = start ? memmem(start, end - start, "]]", 2) : NULL;
    buffer_append(out, start, stop ? stop - start : 0);
}

static bool take_word(buffer *text, const char *word) {
    const char *at = strstr(text->data, word);
    if (at)
        buffer_truncate(text, at - text->data);
    return at;
}

static void write_script(const scripted_runner *r, script *s, const step_seq *seq, const int32_t *words) {
    buffer prompt = {0}, text = {0};
    buffer_puts(&prompt, "");
    tokenizer_decode(r->tokenizer, &prompt, s->prompt.ids, s->prompt.n, false);
    find_text(&text, &prompt);
    if (take_word(&text, "!sampling"))
        describe_sampling(&text, &seq->sampling, words);
    int32_t last = take_word(&text, "!nan")    ? NO_TOKEN
                   : take_word(&text, "!lose") ? LOSE_DEVICE
                                               : r->end_token;
    s->reply.n = s->n_said = 0;
    kaon_error err;
    if (!tokenizer_encode(r->tokenizer, &s->reply, text.data, text.len, false, &err))
        abort();
    token_list_push(&s->reply, last);
    buffer_free(&prompt);
    buffer_free(&text);
}

/* An even token is the likeliest at its place and an odd one is second. The last alternative is impossible.
 */
static kaon_token score(const scripted_runner *r, int32_t token) {
    kaon_token out = {.token = token};
    int32_t best = token & ~1;
    for (int k = 0; k < KAON_MAX_TOP_LOGPROBS; k++)
        out.top[k] = (kaon_logprob){(best + k) % r->runner.limits.vocab_size, -(float)(best + k) / 7.0f};
    out.top[KAON_MAX_TOP_LOGPROBS - 1].logprob = -INFINITY;
    out.logprob = out.top[token - best].logprob;
    return out;
}

static kaon_token say_next(scripted_runner *r, script *s) {
    int32_t token = s->reply.ids[s->n_said++ % s->reply.n];
    r->is_lost |= token == LOSE_DEVICE;
    return score(r, token);
}

static int32_t run_decode(scripted_runner *r, const step_seq *seq) {
    script *s = &r->scripts[seq->seat];
    int32_t n_kept = 1 + (s->prompt.n + s->n_said - 1) % seq->n_rows;
    for (int32_t i = 0; i < n_kept; i++)
        r->outputs[seq->first_output + i] = say_next(r, s);
    return n_kept;
}

static int32_t run_prefill(scripted_runner *r, const step_seq *seq, const int32_t *words) {
    script *s = &r->scripts[seq->seat];
    const int32_t *tokens = words + seq->tokens_at;
    s->prompt.n = seq->position;
    token_list_append(&s->prompt, tokens, seq->n_rows);
    for (int32_t i = 0; i < seq->n_outputs; i++) {
        int32_t next = tokens[seq->n_rows - seq->n_outputs + i + 1];
        if (next == NO_TOKEN)
            write_script(r, s, seq, words);
        r->outputs[seq->first_output + i] = next == NO_TOKEN ? say_next(r, s) : score(r, next);
    }
    return seq->n_outputs;
}

static void launch(runner *base, const step_plan *plan) {
    scripted_runner *r = (scripted_runner *)base;
    for (int32_t i = 0; i < plan->n_seqs; i++)
        r->n_kept[i] =
            i < plan->n_decodes ? run_decode(r, &plan->seqs[i]) : run_prefill(r, &plan->seqs[i], plan->words);
}

static bool collect(runner *base, step_result *result, kaon_error *err) {
    const scripted_runner *r = (scripted_runner *)base;
    if (r->step_microseconds)
        usleep(r->step_microseconds);
    while (r->gate && file_exists(r->gate))
        usleep(1000);
    *result = (step_result){r->outputs, r->n_kept, NULL};
    return !r->is_lost || refuse_as(err, KAON_FAILED, "", "the script lost the device");
}

static void close_runner(runner *base) {
    scripted_runner *r = (scripted_runner *)base;
    for (int32_t i = 0; i < base->limits.max_seqs; i++) {
        token_list_free(&r->scripts[i].prompt);
        token_list_free(&r->scripts[i].reply);
    }
    free(r->scripts);
    free(r->outputs);
    free(r->n_kept);
    free(r);
}

static int32_t integer_option(const json_t *options, const char *key, int32_t fallback) {
    const json_t *value = json_member(options, key);
    return value ? (int32_t)json_integer_value(value) : fallback;
}

static int32_t list_option(const json_t *options, const char *key, const char *out[MAX_LISTED]) {
    const json_t *list = json_member(options, key);
    int32_t n = min_int((int)json_array_size(list), MAX_LISTED);
    for (int32_t i = 0; i < n; i++)
        out[i] = json_string_value(json_array_get(list, i));
    return n;
}

static runner *open_runner(const json_t *options, const engine_text *text) {
    step_limits limits = {
        .vocab_size = round_up(tokenizer_size(text->tokenizer) + 1, 64),
        .max_model_len = integer_option(options, "max_model_len", 4096),
        .max_seqs = integer_option(options, "max_num_seqs", 8),
        .n_drafts = integer_option(options, "n_drafts", 0),
        .forced_length = (float)json_number_value(json_member(options, "forced_acceptance_length")),
        .max_rows = STEP_ROWS,
        .max_outputs = STEP_ROWS,
        .max_words = 1 << 24,
    };
    /* Enough that nothing is preempted, which would restart its script. */
    limits.n_pages = limits.max_seqs * (ceil_div(limits.max_model_len, PAGE_TOKENS) + 2);
    scripted_runner r = {
        .runner = {.limits = limits, .launch = launch, .collect = collect, .close = close_runner},
        .tokenizer = text->tokenizer,
        .end_token = text->eos_tokens.ids[0],
        .gate = json_string_value(json_member(options, "gate")),
        .step_microseconds = integer_option(options, "step_microseconds", 0),
        .scripts = xcalloc(limits.max_seqs, sizeof(script)),
        .outputs = xcalloc(limits.max_outputs, sizeof(kaon_token)),
        .n_kept = xcalloc(limits.max_seqs, sizeof(int32_t)),
    };
    return xmemdup(&r, sizeof r);
}

static bool run(server *s, const char *folder, const json_t *options, kaon_error *err) {
    kaon_options engine_options = {.max_queued_requests = integer_option(options, "max_queued_requests", 0)};
    engine_text text;
    model_text_source source = {
        .options = &engine_options, .model_folder = folder, .tokenizer_folder = folder};
    if (!model_text_load(&text, &source, err))
        return false;
    kaon_engine *engine = engine_start(open_runner(options, &text), &text, &engine_options);
    bool ok = server_run(s, engine, err);
    kaon_close(engine);
    return ok;
}

static bool serve(const char *folder, const json_t *options, kaon_error *err) {
    const char *keys[MAX_LISTED], *names[MAX_LISTED];
    server_options chosen = {
        .port = integer_option(options, "port", 0),
        .model = "scripted",
        .api_keys = keys,
        .n_api_keys = list_option(options, "api_keys", keys),
        .served_model_names = names,
        .n_served_model_names = list_option(options, "names", names),
        .timeout_keep_alive = integer_option(options, "timeout_keep_alive", 0),
        .heartbeat_seconds = json_number_value(json_member(options, "heartbeat_seconds")),
    };
    server *s = server_bind(&chosen, err);
    bool ok = s && run(s, folder, options, err);
    server_close(s);
    return ok;
}

int main(int argc, char **argv) {
    kaon_error err = {.message = "usage: drive_scripted_server TOKENIZER_FOLDER OPTIONS_JSON"};
    json_t *options = argc == 3 ? json_parse(argv[2], strlen(argv[2]), "OPTIONS_JSON", &err) : NULL;
    bool ok = options && serve(argv[1], options, &err);
    json_decref(options);
    if (!ok)
        log_error("%s", err.message);
    return ok ? 0 : 1;
}
