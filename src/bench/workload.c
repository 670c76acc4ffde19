#include "bench/workload.h"

#include "base/memory.h"
#include "base/numbers.h"
#include "bench/mt19937.h"

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <string.h>

enum { MAX_REPAIRS = 10, MAX_THREADS = 32, BYTES_PER_TOKEN = 16 };

static int32_t draw_length(mt19937 *g, int32_t longest, double ratio) {
    /* A request of no tokens cannot be sent. */
    return max_int(mt19937_between(g, (int32_t)(longest * ratio), longest), 1);
}

workload_prompt *workload_draw(const workload_options *options, int32_t template_len,
                               int32_t vocabulary_size) {
    workload_prompt *prompts = xcalloc(options->n_prompts, sizeof *prompts);
    mt19937 g;
    mt19937_seed(&g, (uint32_t)options->seed);
    for (int32_t i = 0; i < options->n_prompts; i++)
        prompts[i].input_len = draw_length(&g, options->input_len - template_len, options->range_ratio);
    for (int32_t i = 0; i < options->n_prompts; i++)
        prompts[i].output_len = draw_length(&g, options->output_len, options->range_ratio);
    for (int32_t i = 0; i < options->n_prompts; i++)
        prompts[i].offset = mt19937_between(&g, 0, vocabulary_size - 1);
    return prompts;
}

bool workload_count_tokens(const tokenizer *t, const buffer *text, int32_t *count, kaon_error *err) {
    token_list ids = {0};
    bool ok = tokenizer_encode(t, &ids, text->data, text->len, false, err);
    *count = ids.n;
    token_list_free(&ids);
    return ok;
}

/* `ids` may be NULL. */
static bool apply_template(const chat_renderer *chat, buffer *text, token_list *ids, kaon_error *err) {
    json_t *messages = json_pack("[{ss ss%}]", "role", "user", "content", text->data, text->len);
    buffer_truncate(text, 0);
    chat_input input = {.messages = messages, .add_generation_prompt = true};
    bool ok =
        ids ? chat_render_prompt(chat, ids, text, &input, err) : chat_render_text(chat, text, &input, err);
    json_decref(messages);
    return ok;
}

/* Prompts are sent as text, which must give the chat's ids. A format that is tokenized in pieces need not. */
static bool count_shortest_chat(const workload_options *options, int32_t *count, kaon_error *err) {
    buffer text = {0};
    token_list of_chat = {0}, of_text = {0};
    buffer_puts(&text, "a");
    bool ok = apply_template(options->chat, &text, &of_chat, err) &&
              tokenizer_encode(options->tokenizer, &of_text, text.data, text.len, false, err);
    if (ok && (of_chat.n != of_text.n ||
               (of_chat.n && memcmp(of_chat.ids, of_text.ids, of_chat.n * sizeof *of_chat.ids) != 0)))
        ok = refuse(err, "prompts are sent as text, and the text of a chat in this format has other tokens "
                         "than the chat; give a --chat-template");
    *count = of_text.n;
    buffer_free(&text);
    token_list_free(&of_chat);
    token_list_free(&of_text);
    return ok;
}

static bool measure_template(const workload_options *options, int32_t *template_len, kaon_error *err) {
    int32_t count = 1;
    bool ok = !options->chat || count_shortest_chat(options, &count, err);
    *template_len = count - 1;
    return ok && (*template_len < options->input_len ||
                  refuse(err, "the chat template alone takes %d tokens, and the input length is %d",
                         *template_len, options->input_len));
}

/* Text made from arbitrary ids encodes to other ids, so it is cut or padded until the count is right. Leaves
 * the count that was reached in input_len. */
static bool build_text(const workload_options *options, workload_prompt *p, int32_t index, kaon_error *err) {
    const tokenizer *t = options->tokenizer;
    int32_t wanted = p->input_len, vocabulary_size = tokenizer_base_size(t);
    /* A generator for each prompt, so that prompts can be built in any order. */
    mt19937 padding;
    mt19937_seed(&padding, (uint32_t)(options->seed + 1 + index));
    token_list ids = {0};
    for (int32_t j = 0; j < wanted; j++)
        token_list_push(&ids, (p->offset + index + j) % vocabulary_size);
    bool ok;
    for (int repairs = 0;; repairs++) {
        buffer_truncate(&p->text, 0);
        tokenizer_decode(t, &p->text, ids.ids, wanted, false);
        ids.n = 0;
        ok = tokenizer_encode(t, &ids, p->text.data, p->text.len, false, err);
        if (!ok || ids.n == wanted || repairs == MAX_REPAIRS)
            break;
        while (ids.n < wanted)
            token_list_push(&ids, mt19937_between(&padding, 0, vocabulary_size - 1));
    }
    p->input_len = ids.n;
    token_list_free(&ids);
    return ok && (!options->chat || (apply_template(options->chat, &p->text, NULL, err) &&
                                     workload_count_tokens(t, &p->text, &p->input_len, err)));
}

typedef struct {
    const workload_options *options;
    workload_prompt *prompts;
    atomic_int next;
    atomic_bool failed;
    kaon_error *err; /* written by the first thread that fails */
} builder;

static void *build_some(void *user) {
    builder *b = user;
    for (int i = b->next++; i < b->options->n_prompts && !b->failed; i = b->next++) {
        kaon_error err;
        if (!build_text(b->options, &b->prompts[i], i, &err) && !atomic_exchange(&b->failed, true))
            *b->err = err;
    }
    return NULL;
}

static void build_on_all_cores(builder *b) {
    cpu_set_t cores;
    int wanted =
        sched_getaffinity(0, sizeof cores, &cores) == 0 ? min_int(CPU_COUNT(&cores), MAX_THREADS) : 1;
    pthread_t threads[MAX_THREADS];
    int started = 0;
    while (started < wanted - 1 && pthread_create(&threads[started], NULL, build_some, b) == 0)
        started++;
    build_some(b);
    while (started)
        pthread_join(threads[--started], NULL);
}

static bool check_memory(const workload_options *options, kaon_error *err) {
    /* Each text is held twice, and the time of each output token is kept. */
    int64_t needed =
        (2 * (int64_t)options->input_len + options->output_len) * options->n_prompts * BYTES_PER_TOKEN;
    int64_t available = memory_available_bytes();
    return needed <= available ||
           refuse(err, "%d prompts of this length need about %.1f GiB, and %.1f are free", options->n_prompts,
                  to_gib(needed), to_gib(available));
}

workload_prompt *workload_build(const workload_options *options, kaon_error *err) {
    int32_t template_len;
    if (!check_memory(options, err) || !measure_template(options, &template_len, err))
        return NULL;
    builder b = {.options = options,
                 .prompts = workload_draw(options, template_len, tokenizer_base_size(options->tokenizer)),
                 .err = err};
    build_on_all_cores(&b);
    if (!b.failed)
        return b.prompts;
    workload_free(b.prompts, options->n_prompts);
    return NULL;
}

void workload_free(workload_prompt *prompts, int32_t n_prompts) {
    for (int32_t i = 0; i < n_prompts; i++)
        buffer_free(&prompts[i].text);
    free(prompts);
}
