/* A request with a reply format: its parts, its count of reasoning tokens, and where stop strings apply. */
#include "base/numbers.h"
#include "engine/request.h"
#include "fake_folder.h"
#include "fake_model.h"

#include <setjmp.h>
#include <stdarg.h>
#include <string.h>

#include <cmocka.h>

#define END "<|im_end|>"
#define CALL(value) "<tool_call><function=f><parameter=a>" value "</parameter></function></tool_call>"

typedef struct {
    const char *reply, *stop;
    bool include_stop_string, keep_special_tokens, is_cancelled;
    int32_t min_tokens;

    const char *reasoning, *text, *arguments; /* NULL for none */
    kaon_finish finish;
    bool by_stop_string;
    int32_t n_tokens, n_reasoning_tokens, n_complete_calls;
} example;

typedef struct {
    buffer joined[PART_CALL_END + 1];
    kaon_finish finish;
    bool by_stop_string;
    int32_t n_tokens, n_reasoning_tokens, n_complete_calls;
} outcome;

/* Each byte is a token, and the markers are special ones. */
static int set_up(void **state) {
    static engine_text text;
    static const char *const MARKERS[] = {"<think>", "</think>", "<tool_call>", "</tool_call>"};
    buffer config = {0};
    buffer_puts(&config, "{\"added_tokens_decoder\": {");
    for (int i = 0; i < COUNT_OF(MARKERS); i++)
        buffer_printf(&config, "%s\"%d\": {\"content\": \"%s\", \"special\": true, \"normalized\": false}",
                      i ? "," : "", FAKE_END_OF_TEXT + 1 + i, MARKERS[i]);
    buffer_puts(&config, "}}");
    char *folder = fake_folder_new();
    fake_folder_write(folder, "tokenizer_config.json", config.data);
    kaon_error err;
    text.tokenizer = tokenizer_load(folder, &err);
    fake_folder_remove(folder);
    buffer_free(&config);
    token_list_push(&text.eos_tokens, FAKE_EOS);
    *state = &text;
    return !text.tokenizer || !reply_syntax_choose(&text.syntax, "", "qwen3", "qwen3_coder", &err);
}

static int tear_down(void **state) {
    engine_text *text = *state;
    tokenizer_free(text->tokenizer);
    token_list_free(&text->eos_tokens);
    return 0;
}

static void record(outcome *o, engine_event event) {
    size_t len = 0;
    for (int32_t i = 0; i < event.n_parts; i++) {
        reply_part part = event.parts[i];
        buffer_append(&o->joined[part.kind], event.base.text + part.at, part.len);
        o->n_complete_calls += part.kind == PART_CALL_END;
        len += part.len;
    }
    assert_int_equal(len, event.base.text_len);
    o->finish = event.base.finish;
    o->by_stop_string = event.base.stop_string != NULL;
    o->n_tokens += event.base.n_tokens;
    o->n_reasoning_tokens += event.n_reasoning_tokens;
}

static outcome feed(open_request *r, const token_list *ids, int32_t per_step, bool is_cancelled) {
    outcome o = {.finish = KAON_RUNNING};
    buffer text = {0};
    for (int32_t at = 0; at < ids->n && o.finish == KAON_RUNNING; at += per_step) {
        kaon_token tokens[64];
        sched_update update = {.tokens = tokens, .n_tokens = min_int(per_step, ids->n - at)};
        update.complete = !is_cancelled && at + per_step >= ids->n;
        for (int32_t i = 0; i < update.n_tokens; i++)
            tokens[i] = (kaon_token){.token = ids->ids[at + i]};
        record(&o, request_advance(r, &text, &update));
    }
    if (is_cancelled)
        record(&o, request_abort(r, &text, NULL));
    buffer_free(&text);
    return o;
}

static void compare(outcome *o, const example *e) {
    const char *wanted[] = {
        [PART_REASONING] = e->reasoning, [PART_TEXT] = e->text, [PART_ARGUMENTS] = e->arguments};
    for (int kind = 0; kind < COUNT_OF(wanted); kind++)
        if (kind != PART_CALL)
            assert_string_equal(o->joined[kind].len ? o->joined[kind].data : "",
                                wanted[kind] ? wanted[kind] : "");
    assert_int_equal(o->finish, e->finish);
    assert_int_equal(o->by_stop_string, e->by_stop_string);
    assert_int_equal(o->n_tokens, e->n_tokens);
    assert_int_equal(o->n_reasoning_tokens, e->n_reasoning_tokens);
    assert_int_equal(o->n_complete_calls, e->n_complete_calls);
    for (int kind = 0; kind < COUNT_OF(o->joined); kind++)
        buffer_free(&o->joined[kind]);
}

static void expect(const engine_text *text, example e) {
    json_t *tools = json_pack("[{s{ss}}]", "function", "name", "f");
    reply_format format = reply_format_for(text->syntax, "", 0, tools);
    kaon_request request = {.prompt = (int32_t[]){'?'},
                            .n_prompt = 1,
                            .max_tokens = 200,
                            .min_tokens = e.min_tokens,
                            .stop_strings = &e.stop,
                            .n_stop_strings = e.stop != NULL,
                            .include_stop_string = e.include_stop_string,
                            .skip_special_tokens = !e.keep_special_tokens};
    token_list ids = {0};
    kaon_error err;
    assert_true(tokenizer_encode(text->tokenizer, &ids, e.reply, strlen(e.reply), false, &err));
    step_limits limits = {.max_model_len = 512, .vocab_size = tokenizer_size(text->tokenizer)};
    for (int32_t per_step = 1; per_step <= 64; per_step *= 4) {
        open_request *r = request_new(&limits, text, &request, &format);
        outcome o = feed(r, &ids, per_step, e.is_cancelled);
        compare(&o, &e);
        request_free(r);
    }
    token_list_free(&ids);
    json_decref(tools);
}

static void special_markers_are_read_and_other_special_tokens_skipped(void **state) {
    example e = {.reply = "<think>ab</think>c<poison>" CALL("x") END,
                 .reasoning = "ab",
                 .text = "c",
                 .arguments = "{\"a\": \"x\"}",
                 .finish = KAON_FINISH_STOP,
                 .n_tokens = 58,
                 .n_reasoning_tokens = 4,
                 .n_complete_calls = 1};
    expect(*state, e);
    e.keep_special_tokens = true;
    e.text = "c<poison>";
    expect(*state, e);
}

static void stop_strings_apply_to_the_answer_alone(void **state) {
    example e = {.reply = "<think>Total</think>" CALL("Total") "To a Total of 3" END,
                 .stop = "Total",
                 .reasoning = "Total",
                 .text = "To a ",
                 .arguments = "{\"a\": \"Total\"}",
                 .finish = KAON_FINISH_STOP,
                 .by_stop_string = true,
                 .n_tokens = 72,
                 .n_reasoning_tokens = 7,
                 .n_complete_calls = 1};
    expect(*state, e);
    e.include_stop_string = true;
    e.text = "To a Total";
    expect(*state, e);
}

static void a_partial_match_ends_at_a_call(void **state) {
    expect(*state, (example){.reply = "a" CALL("x") "ba",
                             .stop = "ab",
                             .text = "aba",
                             .arguments = "{\"a\": \"x\"}",
                             .finish = KAON_FINISH_LENGTH,
                             .n_tokens = 54,
                             .n_complete_calls = 1});
}

static void nothing_stops_before_min_tokens(void **state) {
    expect(*state, (example){.reply = "a." END "b.c",
                             .stop = ".",
                             .min_tokens = 3,
                             .text = "a.b",
                             .finish = KAON_FINISH_STOP,
                             .by_stop_string = true,
                             .n_tokens = 5});
}

static void framing_is_no_stop_string_but_held_text_is(void **state) {
    expect(*state, (example){.reply = "<think>a\n</think>\n\nb\n",
                             .stop = "\n",
                             .reasoning = "a",
                             .text = "b",
                             .finish = KAON_FINISH_STOP,
                             .by_stop_string = true,
                             .n_tokens = 8,
                             .n_reasoning_tokens = 4});
}

static void only_the_model_can_end_an_open_call(void **state) {
    example e = {.reply = "<tool_call><function=f><parameter=a>x",
                 .arguments = "{\"a\": \"x",
                 .finish = KAON_FINISH_LENGTH,
                 .n_tokens = 27};
    expect(*state, e);
    e.is_cancelled = true;
    e.finish = KAON_FINISH_CANCELLED;
    expect(*state, e);
    expect(*state, (example){.reply = "<tool_call><function=f><parameter=a>x</parameter>" END,
                             .arguments = "{\"a\": \"x\"}",
                             .finish = KAON_FINISH_STOP,
                             .n_tokens = 40,
                             .n_complete_calls = 1});
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(special_markers_are_read_and_other_special_tokens_skipped),
        cmocka_unit_test(stop_strings_apply_to_the_answer_alone),
        cmocka_unit_test(a_partial_match_ends_at_a_call),
        cmocka_unit_test(nothing_stops_before_min_tokens),
        cmocka_unit_test(framing_is_no_stop_string_but_held_text_is),
        cmocka_unit_test(only_the_model_can_end_an_open_call),
    };
    return cmocka_run_group_tests(tests, set_up, tear_down);
}
