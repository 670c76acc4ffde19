/* Every case is run whole, byte by byte, and cut in two at every point. */
#include "base/numbers.h"
#include "reply_transcript.h"

#include <setjmp.h>
#include <stdarg.h>
#include <string.h>

#include <cmocka.h>

#define TURN "<|im_start|>assistant\n"
#define THINKING TURN "<think>\n"
#define ANSWERING THINKING "\n</think>\n\n"
#define OPEN(name) "<tool_call>\n<function=" name ">\n"
#define ARG(key, value) "<parameter=" key ">\n" value "\n</parameter>\n"
#define CLOSE "</function>\n</tool_call>"
#define JSON_OPEN(name) "<tool_call>\n{\"name\": \"" name "\", \"arguments\": "
#define JSON_CLOSE "}\n</tool_call>"
#define WROTE(escaped) "C[write]A[{\"text\": \"" escaped "\"}]."

#define EXPECT_XML(...) EXPECT(ANSWERING, "qwen3_coder", REPLY_ENDED, __VA_ARGS__)
#define EXPECT_JSON(...) EXPECT(ANSWERING, "hermes", REPLY_ENDED, __VA_ARGS__)

static void reasoning_is_split_from_the_answer(void **state) {
    (void)state;
    EXPECT(THINKING, "none", REPLY_ENDED, {"a\n\nb\n</think>\n\nc\n\nd\n", "R[a\n\nb]T[c\n\nd\n]"},
           {"\n</think>\n\n    indented", "T[    indented]"}, {"<think>\na</think>b", "R[a]T[b]"},
           {"a <think> b</think>c </think> d", "R[a <think> b]T[c </think> d]"},
           {"never closed </thin", "R[never closed </thin]"}, {"", ""});
    EXPECT(TURN, "none", REPLY_ENDED, {"\n<think>\na\n</think>\n\nb", "R[a]T[b]"},
           {"\n a <think>b</think>", "T[\n a <think>b</think>]"}, {"<thin", "T[<thin]"}, {" ", "T[ ]"});
    EXPECT(ANSWERING, "none", REPLY_ENDED, {"\n<think>a</think> ", "T[\n<think>a</think> ]"},
           {OPEN("ping") CLOSE, "T[" OPEN("ping") CLOSE "]"});
}

static void parts_hold_whole_characters(void **state) {
    (void)state;
    EXPECT(THINKING, "qwen3_coder", REPLY_ENDED,
           {"𠮷</think>🦩" OPEN("é") ARG("ü", "𠮷🦩") CLOSE,
            "R[𠮷]T[🦩]C[é]A[{\"ü\": \"𠮷🦩\"}]."},
           {"\xff</think>\xf0\x9f\xa6", "R[\uFFFD]T[\uFFFD]"});
}

static void one_reply_crosses_every_boundary(void **state) {
    (void)state;
    EXPECT(THINKING, "qwen3_coder", REPLY_ENDED,
           {"Hm.\n</think>\n\nSo.\n\n" OPEN("write") ARG("path", "7") ARG("n", "7") CLOSE "\n" OPEN("ping")
                CLOSE "\n",
            "R[Hm.]T[So.]C[write]A[{\"path\": \"7\", \"n\": 7}].C[ping]A[{}]."});
    EXPECT(THINKING, "hermes", REPLY_ENDED,
           {"Hm.\n</think>\n\nSo.\n" JSON_OPEN("write") "{\"path\": \"7\", \"n\": 7}" JSON_CLOSE
                                                        "\n" JSON_OPEN("ping") "{}" JSON_CLOSE,
            "R[Hm.]T[So.]C[write]A[{\"path\": \"7\", \"n\": 7}].C[ping]A[{}]."});
    EXPECT_XML({"a\n\n" OPEN("ping") CLOSE "\nb", "T[a]C[ping]A[{}].T[\nb]"},
               {OPEN("ping") CLOSE "\n\nb\n", "C[ping]A[{}].T[b\n]"});
}

static void strings_are_kept_byte_for_byte(void **state) {
    (void)state;
    EXPECT_XML({OPEN("write") ARG("text", "    x = 1\n") CLOSE, WROTE("    x = 1\\n")},
               {OPEN("write") ARG("text", "") CLOSE, WROTE("")},
               {OPEN("write") ARG("text", "\n") CLOSE, WROTE("\\n")},
               {OPEN("write") ARG("text", "\"\\\t\x01\r") CLOSE, WROTE("\\\"\\\\\\t\\u0001\\r")},
               {OPEN("write") ARG("text", "&lt;") CLOSE, WROTE("&lt;")});
}

static void strings_may_hold_markers(void **state) {
    (void)state;
    EXPECT_XML(
        {OPEN("write") ARG("text", "</think><tool_call>") CLOSE, WROTE("</think><tool_call>")},
        {OPEN("write") ARG("text", "a\n</parameter>\nb") CLOSE, WROTE("a\\n</parameter>\\nb")},
        {OPEN("write") ARG("text", "a\n</parameter>") CLOSE, WROTE("a\\n</parameter>")},
        {OPEN("write") ARG("text", "a\n" CLOSE) CLOSE, WROTE("a\\n</function>\\n</tool_call>")},
        {OPEN("write") ARG("text", "'</parameter></function>'") CLOSE, WROTE("'</parameter></function>'")},
        {OPEN("write") ARG("text", "'<parameter='") ARG("n", "1") CLOSE,
         "C[write]A[{\"text\": \"'<parameter='\", \"n\": 1}]."},
        {OPEN("write") ARG("text", OPEN("f") ARG("a", "1") ARG("b", "2") CLOSE "\nIt") CLOSE,
         WROTE("<tool_call>\\n<function=f>\\n<parameter=a>\\n1\\n</parameter>\\n"
               "<parameter=b>\\n2\\n</parameter>\\n</function>\\n</tool_call>\\nIt")});
    EXPECT_JSON({JSON_OPEN("write") "{\"text\": \"}}</tool_call>\"}" JSON_CLOSE, WROTE("}}</tool_call>")},
                {JSON_OPEN("ping") "{\"a\": [\"\\\"]</tool_call>\"]}" JSON_CLOSE,
                 "C[ping]A[{\"a\": [\"\\\"]</tool_call>\"]}]."});
}

static void the_first_of_a_repeated_key_stands(void **state) {
    (void)state;
    const char *parts = "C[write]A[{\"n\": 1, \"path\": \"p\"}].";
    EXPECT_XML({OPEN("write") ARG("n", "1") ARG("n", "2") ARG("path", "p") CLOSE, parts});
    EXPECT_JSON({JSON_OPEN("write") "{\"n\": 1, \"n\": \"2\", \"path\": \"p\"}" JSON_CLOSE, parts});
}

static void a_call_may_open_in_the_reasoning(void **state) {
    (void)state;
    EXPECT(THINKING, "qwen3_coder", REPLY_ENDED, {"a\n" OPEN("ping") CLOSE, "R[a]C[ping]A[{}]."},
           {"a\n" OPEN("ping") CLOSE "\n</think>\n\nb", "R[a]C[ping]A[{}].T[b]"},
           {"use <tool_call> now</think>b", "R[use <tool_call> now]T[b]"},
           {OPEN("other") CLOSE "</think>b", "R[" OPEN("other") CLOSE "]T[b]"},
           {"<function=ping></function></think>b", "R[<function=ping></function>]T[b]"});
    EXPECT(THINKING, "hermes", REPLY_ENDED,
           {"a\n" JSON_OPEN("ping") "{}" JSON_CLOSE "\n</think>", "R[a]C[ping]A[{}]."},
           {"<tool_call>{ and</think>b", "R[<tool_call>{ and]T[b]"});
}

static void missing_closing_markers_are_supplied(void **state) {
    (void)state;
    const char *wrote = WROTE("a");
    EXPECT_XML({OPEN("write") ARG("text", "a") "</function>\n", wrote},
               {OPEN("write") ARG("text", "a") "</tool_call>", wrote},
               {OPEN("write") ARG("text", "a"), wrote}, {OPEN("write") "<parameter=text>\na\n" CLOSE, wrote},
               {"<tool_call><function=write><parameter=text>a</parameter></function></tool_call>", wrote},
               {OPEN("write") "<parameter=text>\n</parameter>\n" CLOSE, WROTE("")},
               {OPEN("write") "<parameter=n>\n1\n" ARG("text", "a") CLOSE,
                "C[write]A[{\"n\": 1, \"text\": \"a\"}]."},
               {OPEN("write") ARG("text", "a") OPEN("ping"), WROTE("a") "C[ping]A[{}]."});
    EXPECT_JSON({JSON_OPEN("write") "{\"text\": \"a\"}}", wrote},
                {JSON_OPEN("write") "{\"text\": \"a\"}\n</tool_call>", wrote},
                {JSON_OPEN("write") "{\"text\": \"a\"", wrote},
                {JSON_OPEN("write") "{\"n\": 1\n</tool_call>", "C[write]A[{\"n\": 1}]."});
}

static void only_a_declared_function_needs_no_wrapper(void **state) {
    (void)state;
    EXPECT_XML({"a\n<function=write>\n" ARG("text", "b") "</function>", "T[a]" WROTE("b")},
               {"<function=write>\n" ARG("text", "b") CLOSE, WROTE("b")},
               {OPEN("ping") "</function>\n<function=ping>\n" CLOSE, "C[ping]A[{}].C[ping]A[{}]."},
               {"<function=other></function>", "T[<function=other></function>]"},
               {"Write <function=ping> or <function=ping>", "T[Write <function=ping> or <function=ping>]"},
               {OPEN("other") ARG("a", "1") CLOSE, "C[other]A[{\"a\": 1}]."});
}

static void broken_markup_comes_back_as_text(void **state) {
    (void)state;
    static const char *const BROKEN[] = {
        "<tool_call>",
        "<tool_call>\n</tool_call>",
        "</tool_call>",
        "<tool_call>\n<function=pi",
        (OPEN("") CLOSE),
        (OPEN("ping") "{\"a\": 1}\n" CLOSE),
        "a\n<tool_call>\n{'name': 'ping'}\n</tool_call> b",
        "<tool_call>\n{\"name\": \"ping\", \"arguments\": 3}\n</tool_call>",
        "<tool_call>\n{\"name\": \"ping\", \"path\": \"p\"}\n</tool_call>",
        "<tool_call>\n{\"name\": \"pi",
    };
    buffer parts = {0};
    for (int i = 0; i < COUNT_OF(BROKEN); i++) {
        buffer_truncate(&parts, 0);
        buffer_printf(&parts, "T[%s]", BROKEN[i]);
        EXPECT_XML({BROKEN[i], parts.data});
        EXPECT_JSON({BROKEN[i], parts.data});
    }
    buffer_free(&parts);
}

static void json_bodies_may_take_other_shapes(void **state) {
    (void)state;
    const char *wrote = WROTE("a");
    EXPECT_JSON({"<tool_call>{\"arguments\": {\"text\": \"a\"}, \"name\": \"write\"}</tool_call>", wrote},
                {"<tool_call>{\"name\": \"write\", \"parameters\": {\"text\": \"a\"}}</tool_call>", wrote},
                {JSON_OPEN("write") "\"{\\\"text\\\": \\\"a\\\"}\"" JSON_CLOSE, wrote},
                {JSON_OPEN("write") "{\n \"text\" :\"a\",\n}" JSON_CLOSE, wrote},
                {"<tool_call>\n{\"name\": \"ping\"}\n</tool_call>", "C[ping]A[{}]."},
                {JSON_OPEN("ping") "{\"a\": True, \"b\": {\"c\": [1.50, null]}}" JSON_CLOSE,
                 "C[ping]A[{\"a\": true, \"b\": {\"c\": [1.50, null]}}]."},
                {JSON_OPEN("write") "{\"text\": \"\\ud83e\\udda9\\u0000\\/\n\\d\\ud83e\"}" JSON_CLOSE,
                 WROTE("🦩\\u0000/\\n\\\\d\\\\ud83e")});
}

static void json_that_breaks_halfway_is_no_complete_call(void **state) {
    (void)state;
    EXPECT_JSON({JSON_OPEN("write") "{\"text\": \"a \"b\" c\"}" JSON_CLOSE,
                 "C[write]A[{\"text\": \"a ]T[b\" c\"}" JSON_CLOSE "]"},
                {JSON_OPEN("write") "{\"text\": \"a", "C[write]A[{\"text\": \"a]"},
                {JSON_OPEN("ping") "{\"a\": [1,", "C[ping]A[{\"a\": \"[1,]"});
}

static void a_reply_that_ends_inside_a_value_is_no_complete_call(void **state) {
    (void)state;
    EXPECT_XML({OPEN("write") "<parameter=text>\na", "C[write]A[{\"text\": \"a]"},
               {OPEN("write") "<parameter=text>\na\n", "C[write]A[{\"text\": \"a\\n]"},
               {OPEN("write") "<parameter=text>\n", "C[write]A[{\"text\": \"]"},
               {OPEN("write") "<parameter=n>\n12", "C[write]A[{\"n\": 12]"});
}

static void a_cut_off_call_has_no_end(void **state) {
    (void)state;
    EXPECT(THINKING, "qwen3_coder", REPLY_CUT_OFF, {"a\n</thi", "R[a\n</thi]"},
           {"</think>a\n<tool", "T[a\n<tool]"}, {"</think>a\n\n<tool_call>\n<function=wri", "T[a]"},
           {"</think>" OPEN("write") "<parameter=text>\nab", "C[write]A[{\"text\": \"ab]"},
           {"</think>" OPEN("write") ARG("text", "ab"), "C[write]A[{\"text\": \"ab]"},
           {"</think>" OPEN("write") ARG("text", "ab") "</function>\n</tool", WROTE("ab")});
    EXPECT(ANSWERING, "hermes", REPLY_CUT_OFF,
           {JSON_OPEN("write") "{\"text\": \"ab\"", "C[write]A[{\"text\": \"ab]"},
           {JSON_OPEN("write") "{\"text\": \"ab\"}", WROTE("ab")});
}

static void values_take_the_type_of_their_schema(void **state) {
    (void)state;
    static const struct {
        const char *schema, *value, *json;
    } CASES[] = {
        {"{\"type\": \"string\"}", "null", "\"null\""},
        {"{\"type\": \"string\"}", "[1]", "\"[1]\""},
        {"{\"type\": \"integer\"}", " -3 ", "-3"},
        {"{\"type\": \"integer\"}", "123456789012345678901234567890", "123456789012345678901234567890"},
        {"{\"type\": \"integer\"}", "3.5", "\"3.5\""},
        {"{\"type\": \"integer\"}", "007", "\"007\""},
        {"{\"type\": \"integer\"}", "", "\"\""},
        {"{\"type\": \"number\"}", "1e-07", "1e-07"},
        {"{\"type\": \"number\"}", "NaN", "\"NaN\""},
        {"{\"type\": \"boolean\"}", "True", "true"},
        {"{\"type\": \"boolean\"}", "false", "false"},
        {"{\"type\": \"boolean\"}", "1", "\"1\""},
        {"{\"type\": \"array\"}", "[1,\n \"a\"]", "[1,\n \"a\"]"},
        {"{\"type\": \"array\"}", "[1,", "\"[1,\""},
        {"{\"type\": \"object\"}", "[]", "\"[]\""},
        {"{\"type\": [\"string\", \"null\"]}", "None", "null"},
        {"{\"type\": [\"string\", \"null\"]}", " null", "\" null\""},
        {"{\"type\": [\"string\", \"null\"]}", "5", "\"5\""},
        {"{\"type\": \"integer\", \"nullable\": true}", "null", "null"},
        {"{\"anyOf\": [{\"type\": \"string\"}, {\"type\": \"integer\"}]}", "5", "5"},
        {"{\"oneOf\": [{\"type\": \"string\"}, {\"type\": \"boolean\"}]}", "5", "\"5\""},
        {"{\"allOf\": [{\"$ref\": \"#/$defs/a~1b\"}]}", "5", "\"5\""},
        {"{\"$ref\": \"#/properties/v\"}", "5", "5"},
        {"{\"anyOf\": [{\"$ref\": \"#/properties/v\"}, {\"$ref\": \"#/properties/v\"}]}", "5", "5"},
        {"{\"$ref\": \"#/nowhere/0\"}", "5", "5"},
        {"{\"enum\": [\"1\", 2]}", "1", "\"1\""},
        {"{\"enum\": [\"1\", 2]}", "2", "2"},
        {"{\"const\": \"True\"}", "True", "\"True\""},
        {"{}", "{\"a\": 1}", "{\"a\": 1}"},
        {"{}", "\"a\"", "\"\\\"a\\\"\""},
    };
    buffer reply = {0}, parts = {0};
    for (int i = 0; i < COUNT_OF(CASES); i++) {
        json_t *tools =
            json_pack("[{s{ss s{s{so} s{s{ss}}}}}]", "function", "name", "f", "parameters", "properties", "v",
                      json_loads(CASES[i].schema, 0, NULL), "$defs", "a/b", "type", "string");
        assert_non_null(tools);
        reply_format format = format_after(ANSWERING, "qwen3_xml", tools);
        buffer_truncate(&reply, 0);
        buffer_printf(&reply, OPEN("f") ARG("v", "%s") CLOSE, CASES[i].value);
        buffer_truncate(&parts, 0);
        buffer_printf(&parts, "C[f]A[{\"v\": %s}].", CASES[i].json);
        expect(&format, REPLY_ENDED, (example){reply.data, parts.data});
        json_decref(tools);
    }
    buffer_free(&reply);
    buffer_free(&parts);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(reasoning_is_split_from_the_answer),
        cmocka_unit_test(parts_hold_whole_characters),
        cmocka_unit_test(one_reply_crosses_every_boundary),
        cmocka_unit_test(strings_are_kept_byte_for_byte),
        cmocka_unit_test(strings_may_hold_markers),
        cmocka_unit_test(the_first_of_a_repeated_key_stands),
        cmocka_unit_test(a_call_may_open_in_the_reasoning),
        cmocka_unit_test(missing_closing_markers_are_supplied),
        cmocka_unit_test(only_a_declared_function_needs_no_wrapper),
        cmocka_unit_test(broken_markup_comes_back_as_text),
        cmocka_unit_test(json_bodies_may_take_other_shapes),
        cmocka_unit_test(json_that_breaks_halfway_is_no_complete_call),
        cmocka_unit_test(a_reply_that_ends_inside_a_value_is_no_complete_call),
        cmocka_unit_test(a_cut_off_call_has_no_end),
        cmocka_unit_test(values_take_the_type_of_their_schema),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
