/* The forms of GLM and Kimi. Every case is run whole, byte by byte, and cut in two at every point. */
#include "base/numbers.h"
#include "reply_transcript.h"

#include <setjmp.h>
#include <stdarg.h>
#include <string.h>

#include <cmocka.h>

#define GLM_THINKING "<|assistant|><think>"
#define GLM_ANSWERING GLM_THINKING "</think>"
#define PAIR(key, value) "<arg_key>" key "</arg_key><arg_value>" value "</arg_value>"
#define GLM_CALL(body) "<tool_call>" body "</tool_call>"

#define START(tag) "<|open|>" tag "<|sep|>"
#define END(name) "<|close|>" name "<|sep|>"
#define K3_TURN START("message role=\"assistant\"")
#define K3_THINKING K3_TURN START("think")
#define K3_ANSWERING K3_TURN START("response")
#define TOOLS_START END("response") START("tools")
#define TOOLS_END END("tools") END("message")
#define CALL_START(name) START("call tool=\"" name "\" index=\"1\"")
#define K3_CALL(name, body) CALL_START(name) body END("call")
#define ARG_START(key, type) START("argument key=\"" key "\" type=\"" type "\"")
#define ARG(key, type, value) ARG_START(key, type) value END("argument")
#define K3_WRITE(body) TOOLS_START K3_CALL("write", body) TOOLS_END
#define JSON_ELEMENT(text) START("json type=\"object\"") text END("json")

#define SECTION(calls) "<|tool_calls_section_begin|>" calls "<|tool_calls_section_end|>"
#define K2_CALL(id, json) "<|tool_call_begin|>" id "<|tool_call_argument_begin|>" json "<|tool_call_end|>"

#define WROTE(escaped) "C[write]A[{\"text\": \"" escaped "\"}]."
#define PINGED "C[ping]A[{}]."

#define EXPECT_GLM(...) EXPECT(GLM_ANSWERING, "glm47", REPLY_ENDED, __VA_ARGS__)
#define EXPECT_K3(...) EXPECT(K3_ANSWERING, "kimi_k3", REPLY_ENDED, __VA_ARGS__)
#define EXPECT_K2(...) EXPECT("", "kimi_k2", REPLY_ENDED, __VA_ARGS__)

static void glm_reasoning_keeps_its_white_space(void **state) {
    (void)state;
    EXPECT(GLM_THINKING, "glm47", REPLY_ENDED, {"\na \n</think>\nb", "R[\na \n]T[b]"}, {"</think>b", "T[b]"},
           {"a" GLM_CALL("ping"), "R[a]" PINGED},
           {"a" GLM_CALL("other") "</think>", "R[a" GLM_CALL("other") "]"});
    EXPECT_GLM({"<think>a</think>", "T[<think>a</think>]"});
    EXPECT(GLM_ANSWERING "a<|user|>b" GLM_THINKING "So", "glm47", REPLY_ENDED, {" far</think>", "R[ far]"});
}

static void glm_values_are_typed_by_the_schema(void **state) {
    (void)state;
    EXPECT_GLM({"So:" GLM_CALL("write" PAIR("text", "12") PAIR("n", "12")) GLM_CALL("ping"),
                "T[So:]C[write]A[{\"text\": \"12\", \"n\": 12}]." PINGED},
               {GLM_CALL("write" PAIR("text", "\n a\n")), WROTE("\\n a\\n")},
               {GLM_CALL("write" PAIR("text", "")), WROTE("")},
               {GLM_CALL("write" PAIR("n", "x") PAIR("n", "1")), "C[write]A[{\"n\": \"x\"}]."},
               {GLM_CALL("other" PAIR("a", "[1]")), "C[other]A[{\"a\": [1]}]."},
               {"\n<tool_call>write\n<arg_key>text</arg_key>\n<arg_value>a</arg_value>\n</tool_call>\n",
                WROTE("a")});
}

static void glm_values_may_quote_markup(void **state) {
    (void)state;
    EXPECT_GLM(
        {GLM_CALL("write" PAIR("text", "a</arg_value>b</tool_call>")), WROTE("a</arg_value>b</tool_call>")},
        {GLM_CALL("write" PAIR("text", GLM_CALL("f" PAIR("path", "1") PAIR("b", "2")) "!")),
         WROTE(GLM_CALL("f" PAIR("path", "1") PAIR("b", "2")) "!")},
        {GLM_CALL("write" PAIR("text", "<arg_value>") PAIR("n", "1")),
         "C[write]A[{\"text\": \"<arg_value>\", \"n\": 1}]."});
}

static void imperfect_glm_calls(void **state) {
    (void)state;
    EXPECT_GLM({"<tool_call>write" PAIR("text", "a"), WROTE("a")}, {"<tool_call>ping", PINGED},
               {"<tool_call>ping<tool_call>ping", PINGED PINGED},
               {"<tool_call>write<arg_key>text</arg_key><arg_value>a", "C[write]A[{\"text\": \"a]"},
               {GLM_CALL("write<arg_key>text</arg_key><arg_value>a"), WROTE("a")},
               {GLM_CALL("write<arg_key>text</arg_key><arg_value>a" PAIR("n", "1")),
                "C[write]A[{\"text\": \"a\", \"n\": 1}]."},
               {"Use <tool_call> tags", "T[Use <tool_call> tags]"}, {GLM_CALL(""), "T[" GLM_CALL("") "]"},
               {GLM_CALL("two words"), "T[" GLM_CALL("two words") "]"});
}

static void the_frame_of_k3_is_no_text(void **state) {
    (void)state;
    EXPECT(
        K3_THINKING, "kimi_k3", REPLY_ENDED,
        {"\na\n" END("think") START("response") "\nb \n" END("response") END("message"), "R[\na\n]T[\nb \n]"},
        {"a" START("response") "b", "R[a]T[b]"}, {"a" END("think") "b", "R[a]T[b]"},
        {"a" END("message"), "R[a]"}, {"a<|close|>thi", "R[a]"},
        {"a" START("tools") K3_CALL("ping", "") TOOLS_END, "R[a]" PINGED});
    EXPECT("<|end_of_msg|>", "kimi_k3", REPLY_ENDED, {K3_THINKING "a" END("think") "b", "R[a]T[b]"});
    EXPECT_K3({"a" START("b c=\"d\"") "e<|sep|>f" END("think") "g", "T[aefg]"},
              {"a<|open|>b" END("response"), "T[ab]"}, {"1 <| 2 <", "T[1 <| 2 <]"});
}

static void k3_values_are_typed_by_their_elements(void **state) {
    (void)state;
    EXPECT_K3(
        {"So: " K3_WRITE(ARG("n", "string", "1") ARG("text", "number", "-2.50") ARG("a", "array", "[null]")),
         "T[So: ]C[write]A[{\"n\": \"1\", \"text\": -2.50, \"a\": [null]}]."},
        {K3_WRITE(ARG("text", "string", "\n&amp;\"</argument>\n")), WROTE("\\n&amp;\\\"</argument>\\n")},
        {K3_WRITE(ARG("text", "object", "{oops")), WROTE("{oops")},
        {K3_WRITE(START("argument key=\"n\"") "1" END("argument")), "C[write]A[{\"n\": 1}]."},
        {K3_WRITE(ARG("", "null", "null")), "C[write]A[{\"\": null}]."},
        {TOOLS_START K3_CALL("a&amp;b", ARG("&quot;&amp;quot; type=", "boolean", "true")) K3_CALL("ping", "")
             TOOLS_END,
         "C[a&b]A[{\"\\\"&quot; type=\": true}]." PINGED});
}

static void a_json_element_holds_all_the_arguments(void **state) {
    (void)state;
    EXPECT_K3({K3_WRITE(JSON_ELEMENT("{\"text\":\"a\\n<\"}")), WROTE("a\\n<")},
              {TOOLS_START K3_CALL("ping", JSON_ELEMENT("")) TOOLS_END, PINGED},
              {TOOLS_START K3_CALL("write", JSON_ELEMENT("{\"text\": \"ls")) K3_CALL("ping", "") TOOLS_END,
               "C[write]A[{\"text\": \"ls]" PINGED},
              {K3_WRITE(JSON_ELEMENT("[1]")), "C[write]A[{]"});
}

static void imperfect_k3_calls(void **state) {
    (void)state;
    EXPECT_K3({TOOLS_START CALL_START("write") ARG("text", "string", "a"), WROTE("a")},
              {K3_WRITE(ARG_START("text", "string") "a"), WROTE("a")},
              {TOOLS_START CALL_START("write") ARG_START("text", "string") "a" END("message"),
               "C[write]A[{\"text\": \"a]"},
              {K3_WRITE("junk" ARG("text", "string", "a")), "C[write]A[{]"},
              {TOOLS_START START("call index=\"1\"") ARG("a", "string", "b") END("call") TOOLS_END, ""},
              {"a" K3_CALL("ping", "") END("response"), "T[a]" PINGED});
}

#define SPELLED_END QUOTED "|close|>argument" QUOTED "|sep|>"

static void text_that_spells_a_control_token_stays_text(void **state) {
    (void)state;
    EXPECT(K3_THINKING, "kimi_k3", REPLY_ENDED,
           {QUOTED "|close|>think" QUOTED "|sep|>" END("think") QUOTED "|open|>tools" QUOTED "|sep|>",
            "R[" END("think") "]T[" START("tools") "]"});
    EXPECT_K3({K3_WRITE(ARG("text", "string", SPELLED_END)), WROTE(END("argument"))},
              {K3_WRITE(JSON_ELEMENT("{\"text\": \"" SPELLED_END "\"}")), WROTE(END("argument"))},
              {K3_WRITE(ARG(QUOTED "|sep|>", "number", "1")), "C[write]A[{\"<|sep|>\": 1}]."});
    EXPECT(K3_ANSWERING, "kimi_k3", REPLY_CUT_OFF, {"a" QUOTED "|close|>resp", "T[a<|close|>resp]"});
    EXPECT_K2({SECTION(K2_CALL("functions.write:0", "{\"text\": \"" QUOTED "|tool_call_end|>\"}")),
               WROTE("<|tool_call_end|>")});
}

static void k2_calls_are_named_by_their_ids(void **state) {
    (void)state;
    EXPECT_K2(
        {"So:\n" SECTION(K2_CALL("functions.write:7", "{\"text\": \"a\"}") K2_CALL("functions.ping:8", "{}")),
         "T[So:\n]" WROTE("a") PINGED},
        {SECTION("\n" K2_CALL(" functions.a.b:c:10 \n", " {} ") "\n") "\n", "C[a.b:c]A[{}]."},
        {SECTION(K2_CALL("ping:0", "") K2_CALL("functions.ping", "{}")), PINGED PINGED},
        {SECTION("<|tool_call_begin|>functions.ping:0<|tool_call_end|>"), PINGED},
        {K2_CALL("functions.ping:0", "{}") "a<|tool_call_end|>", PINGED "T[a]"},
        {SECTION(K2_CALL("functions.write:0", "{\"text\": \"a") K2_CALL("functions.ping:1", "{}")),
         "C[write]A[{\"text\": \"a]" PINGED},
        {SECTION(K2_CALL("functions.write:0", "oops")) "a", "C[write]A[{]T[a]"});
}

static const struct {
    const char *prompt, *calls_name, *reply, *markers;
} WHOLE[] = {
    {K3_THINKING, "kimi_k3",
     "#" END("think") START("response") "#" K3_WRITE(ARG("text", "string", "#") ARG("n", "number", "1")),
     "<|"},
    {K3_ANSWERING, "kimi_k3", "#" K3_WRITE(JSON_ELEMENT("{\"text\": \"#\"}")), "<|"},
    {"", "kimi_k2", "#" SECTION(K2_CALL("functions.write:0", "{\"text\": \"#\"}")), "<|"},
    {GLM_ANSWERING, "glm47", "#" GLM_CALL("write" PAIR("text", "#") PAIR("n", "1")), "<"},
};

static bool is_inside_marker(const char *reply, size_t len, const char *start) {
    for (size_t at = len; at > 0 && reply[at - 1] != '>'; at--)
        if (!strncmp(reply + at - 1, start, strlen(start)))
            return true;
    return false;
}

/* A cut falls between tokens, so not inside a marker, but anywhere in a tag. */
static void a_cut_leaks_no_markup(void **state) {
    (void)state;
    json_t *tools = example_tools();
    buffer text = {0}, parts = {0}, whole = {0};
    for (int i = 0; i < COUNT_OF(WHOLE); i++) {
        reply_format format = format_after(WHOLE[i].prompt, WHOLE[i].calls_name, tools);
        for (size_t len = strlen(WHOLE[i].reply); len > 0; len--) {
            if (is_inside_marker(WHOLE[i].reply, len, WHOLE[i].markers))
                continue;
            buffer_truncate(&text, 0);
            buffer_append(&text, WHOLE[i].reply, len);
            transcribe(whole.len ? &parts : &whole, &format, &text, 1, 1, REPLY_CUT_OFF);
            if (parts.len && strncmp(parts.data, whole.data, parts.len - 1) != 0)
                fail_msg("%s\ngives\n%s", text.data, parts.data);
        }
        assert_true(whole.len && !strchr(whole.data, '<') && whole.data[whole.len - 1] == '.');
        buffer_free(&whole);
        buffer_free(&parts);
    }
    buffer_free(&text);
    json_decref(tools);
}

static void closing_markup_does_not_overrun_one_call(void **state) {
    (void)state;
    json_t *tools = example_tools();
    for (int i = 0; i < COUNT_OF(WHOLE); i++) {
        reply_format format = format_after(WHOLE[i].prompt, WHOLE[i].calls_name, tools);
        format.one_call = true;
        reply_parts parts = {0};
        reply_parser *parser = reply_parser_new(&format, &parts);
        for (const char *at = WHOLE[i].reply; *at; at++)
            reply_parser_push(parser, at, 1);
        assert_false(reply_parser_has_overrun(parser));
        reply_parser_push(parser, "x", 1);
        assert_true(reply_parser_has_overrun(parser));
        reply_parser_free(parser);
        reply_parts_free(&parts);
    }
    json_decref(tools);
}

static void a_section_is_dropped_without_tools(void **state) {
    (void)state;
    reply_format k3 = format_after(K3_ANSWERING, "kimi_k3", NULL), k2 = format_after("", "kimi_k2", NULL);
    expect(&k3, REPLY_ENDED, (example){"a" K3_WRITE(ARG("text", "string", "b")), "T[a]"});
    expect(&k2, REPLY_ENDED, (example){"a" SECTION(K2_CALL("functions.ping:0", "{}")), "T[a]"});
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(glm_reasoning_keeps_its_white_space),
        cmocka_unit_test(glm_values_are_typed_by_the_schema),
        cmocka_unit_test(glm_values_may_quote_markup),
        cmocka_unit_test(imperfect_glm_calls),
        cmocka_unit_test(the_frame_of_k3_is_no_text),
        cmocka_unit_test(k3_values_are_typed_by_their_elements),
        cmocka_unit_test(a_json_element_holds_all_the_arguments),
        cmocka_unit_test(imperfect_k3_calls),
        cmocka_unit_test(text_that_spells_a_control_token_stays_text),
        cmocka_unit_test(k2_calls_are_named_by_their_ids),
        cmocka_unit_test(a_cut_leaks_no_markup),
        cmocka_unit_test(closing_markup_does_not_overrun_one_call),
        cmocka_unit_test(a_section_is_dropped_without_tools),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
