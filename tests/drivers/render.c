/* Renders templates for the Python tests: each line of input is a JSON request, and gets a line back.
 *
 *   {"template", "variables"}                         the interpreter alone
 *   {"folder", "messages", "override"?, "defaults"?, "tools"?, "kwargs"?, "add_generation_prompt"?,
 *    "continue_final_message"?, "effort"?, "context"?, "add_special"?, "parse_quoted"?, "tokenize"?}
 *                                                     the chat renderer
 *
 * The answer is {"text", "ids"?, "turns"?, "places"?} or {"error", "field", "invalid", "at_load"}. With
 * "threads": N, that many threads render at once and must agree. */
#include "base/memory.h"
#include "base/numbers.h"
#include "text/chat.h"
#include "text/jinja/jinja.h"

#include <assert.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>

/* Every job runs on a stack this small, so the tests of depth also bound the interpreter's use of it. */
#ifdef __SANITIZE_ADDRESS__
enum { STACK_BYTES = 4 << 20 };
#else
enum { STACK_BYTES = 256 << 10 };
#endif
enum { MAX_THREADS = 8 };

typedef struct {
    const json_t *request;
    tokenizer *tokenizer;
    jinja_template *template;
    chat_renderer *chat;
    json_t *answer;
} job;

static const char *string_of(const job *j, const char *key) {
    return json_string_value(json_object_get(j->request, key));
}

static bool flag_of(const job *j, const char *key) {
    return json_is_true(json_object_get(j->request, key));
}

static json_t *failure(const kaon_error *err, bool at_load) {
    return json_pack("{ss ss sb sb}", "error", err->message, "field", err->field, "invalid",
                     err->status == KAON_INVALID, "at_load", at_load);
}

/* Requests in a row mostly share one, and a real one is slow to load. */
static struct {
    char *folder;
    tokenizer *tokenizer;
} latest;

static void forget_tokenizer(void) {
    if (latest.tokenizer)
        tokenizer_free(latest.tokenizer);
    free(latest.folder);
}

static tokenizer *tokenizer_of(const char *folder, kaon_error *err) {
    if (!latest.tokenizer || strcmp(latest.folder, folder) != 0) {
        forget_tokenizer();
        latest.folder = xstrdup(folder);
        latest.tokenizer = tokenizer_load(folder, err);
    }
    return latest.tokenizer;
}

static void *load(void *context) {
    job *j = context;
    kaon_error err;
    const json_t *source = json_object_get(j->request, "template");
    if (source)
        j->template = jinja_compile(json_string_value(source), json_string_length(source), &err);
    else if (!flag_of(j, "tokenize") || (j->tokenizer = tokenizer_of(string_of(j, "folder"), &err)))
        j->chat = chat_load(string_of(j, "folder"), j->tokenizer, string_of(j, "override"),
                            string_of(j, "defaults"), &err);
    if (j->chat && flag_of(j, "parse_quoted"))
        chat_parse_quoted_control_tokens(j->chat);
    if (!j->template && !j->chat)
        j->answer = failure(&err, true);
    return NULL;
}

static void *render(void *context) {
    job *j = context;
    chat_input input = {
        .messages = json_object_get(j->request, "messages"),
        .tools = json_object_get(j->request, "tools"),
        .kwargs = json_object_get(j->request, "kwargs"),
        .add_generation_prompt = flag_of(j, "add_generation_prompt"),
        .continue_final_message = flag_of(j, "continue_final_message"),
        .effort = string_of(j, "effort"),
        .add_special = flag_of(j, "add_special"),
        .context = (int32_t)json_integer_value(json_object_get(j->request, "context")),
    };
    kaon_error err;
    buffer text = {0};
    token_list tokens = {0};
    bool ok = j->template ? jinja_render(j->template, &text, json_object_get(j->request, "variables"), &err)
              : j->tokenizer ? chat_render_prompt(j->chat, &tokens, &text, &input, &err)
                             : chat_render_text(j->chat, &text, &input, &err);
    assert(ok || text.len == 0);
    j->answer = ok ? json_pack("{ss% s[]}", "text", text.data, text.len, "ids") : failure(&err, false);
    assert(j->answer); /* Jansson refuses text that is not UTF-8 */
    for (int32_t i = 0; ok && i < tokens.n; i++)
        json_array_append_new(json_object_get(j->answer, "ids"), json_integer(tokens.ids[i]));
    if (ok && j->tokenizer) {
        turn_tokens turns = chat_turn_tokens(j->chat);
        json_object_set_new(j->answer, "turns", json_pack("[ii]", turns.user, turns.assistant));
        turn_places places;
        if (chat_find_turns(j->chat, &places, tokens.ids, tokens.n))
            json_object_set_new(j->answer, "places", json_pack("[ii]", places.first_user, places.header));
    }
    buffer_free(&text);
    token_list_free(&tokens);
    return NULL;
}

static void run_threads(void *(*work)(void *), job *jobs, int n) {
    pthread_t threads[MAX_THREADS];
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    for (int i = 0; i < n; i++)
        if (pthread_create(&threads[i], &attributes, work, &jobs[i]) != 0)
            abort();
    for (int i = 0; i < n; i++)
        pthread_join(threads[i], NULL);
    pthread_attr_destroy(&attributes);
}

static json_t *render_together(const job *loaded) {
    job jobs[MAX_THREADS];
    int n = min_int(max_int((int)json_integer_value(json_object_get(loaded->request, "threads")), 1),
                    MAX_THREADS);
    for (int i = 0; i < MAX_THREADS; i++)
        jobs[i] = *loaded;
    run_threads(render, jobs, n);
    for (int i = 1; i < n; i++) {
        assert(json_equal(jobs[i].answer, jobs[0].answer));
        json_decref(jobs[i].answer);
    }
    return jobs[0].answer;
}

static json_t *answer_request(const json_t *request) {
    job j = {.request = request};
    run_threads(load, &j, 1);
    json_t *answer = j.answer ? j.answer : render_together(&j);
    jinja_free(j.template);
    chat_free(j.chat);
    return answer;
}

int main(void) {
    char *line = NULL;
    size_t capacity = 0;
    for (ssize_t len; (len = getline(&line, &capacity, stdin)) > 0;) {
        kaon_error err;
        json_t *request = json_parse(line, (size_t)len, "the request", &err);
        json_t *answer = request ? answer_request(request) : failure(&err, true);
        json_dumpf(answer, stdout, JSON_COMPACT);
        putchar('\n');
        fflush(stdout);
        json_decref(answer);
        json_decref(request);
    }
    free(line);
    forget_tokenizer();
    return 0;
}
