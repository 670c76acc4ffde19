/* Seeded replies of jumbled markup. The transcript checks that parts are UTF-8 and complete calls JSON. */
#include "base/numbers.h"
#include "reply_transcript.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

enum { N_REPLIES = 3000, MAX_PIECES = 24, LONG_BYTES = 1 << 18 };

#define XML_HEAD "<tool_call>\n<function=f>\n"
#define JSON_HEAD "<tool_call>\n{\"name\": \"f\", \"arguments\": {"
#define SPACES "                                        "

/* '#' and '%' occur in no markup. A '%' is a key that no other has, since a repeated key's value is dropped.
 */
static const char *const COMMON[] = {
    "<think>", "</think>", "<tool_call>", "</tool_call>", "\n", " ",    SPACES, "#", "#", "<", "</",
    "🦩",    "\xf0\x9f", "\"",          "\\",           "1",  "None", "[",    "]", "{", "}"};
static const char *const XML[] = {XML_HEAD,
                                  (XML_HEAD "<parameter=%>\n"),
                                  "<function=f>",
                                  "<function=",
                                  ">",
                                  "<parameter=%>\n",
                                  "<parameter=s>\n",
                                  "<parameter=n>",
                                  "\n</parameter>\n",
                                  "</parameter>",
                                  "</function>"};
static const char *const JSON[] = {
    JSON_HEAD, (JSON_HEAD "\"%\": "), "\"%\": \"", "\", \"%\": ", "\"s\": ", ",", ":", "\\ud83e", "\\udda9",
    "}}",      "\"name\": \"f\""};

typedef struct {
    unsigned seed;
    json_t *tools;
    buffer text, parts, other;
} soup;

static int set_up(void **state) {
    static soup s;
    s = (soup){.seed = 1,
               .tools = json_pack("[{s{ss s{s{s{ss} s{ss}}}}}]", "function", "name", "f", "parameters",
                                  "properties", "s", "type", "string", "n", "type", "integer")};
    *state = &s;
    return 0;
}

static int tear_down(void **state) {
    soup *s = *state;
    json_decref(s->tools);
    buffer_free(&s->text);
    buffer_free(&s->parts);
    buffer_free(&s->other);
    return 0;
}

static int below(soup *s, int n) {
    return (int)((unsigned)rand_r(&s->seed) % (unsigned)n);
}

static void add_piece(soup *s, const char *piece) {
    for (; *piece; piece++) {
        if (*piece == '%')
            buffer_printf(&s->text, "k%zu", s->text.len);
        else
            buffer_putc(&s->text, *piece);
    }
}

static reply_format stir(soup *s) {
    static const char *const PROMPTS[] = {"", "<think>", "</think>"};
    bool is_xml = below(s, 2);
    buffer_truncate(&s->text, 0);
    for (int n = 1 + below(s, MAX_PIECES); n > 0; n--) {
        if (below(s, 2))
            add_piece(s, COMMON[below(s, COUNT_OF(COMMON))]);
        else
            add_piece(s, is_xml ? XML[below(s, COUNT_OF(XML))] : JSON[below(s, COUNT_OF(JSON))]);
    }
    return format_after(PROMPTS[below(s, COUNT_OF(PROMPTS))], is_xml ? "qwen3_coder" : "hermes", s->tools);
}

static int count(const char *text, const char *needle) {
    int n = 0;
    for (const char *at = text; (at = strstr(at, needle)); at++)
        n++;
    return n;
}

static void the_cuts_never_matter(void **state) {
    soup *s = *state;
    int n_complete = 0;
    for (int i = 0; i < N_REPLIES; i++) {
        reply_format format = stir(s);
        reply_ending ending = below(s, 2) ? REPLY_ENDED : REPLY_CUT_OFF;
        transcribe(&s->parts, &format, &s->text, s->text.len, 1, ending);
        for (size_t stride = 1; stride < 20; stride *= 4) {
            transcribe(&s->other, &format, &s->text, (size_t)below(s, (int)s->text.len), stride, ending);
            assert_string_equal(s->other.data, s->parts.data);
        }
        n_complete += count(s->parts.data, "].");
    }
    assert_true(n_complete > N_REPLIES / 10);
}

static void nothing_but_markup_is_lost(void **state) {
    soup *s = *state;
    for (int i = 0; i < N_REPLIES; i++) {
        reply_format format = stir(s);
        const char *text = s->text.data;
        if (count(text, "=s>") > 1 || count(text, "=n>") > 1 || count(text, "\"s\"") > 1 ||
            count(text, "\"name\"") > 1 + count(text, JSON_HEAD))
            continue;
        transcribe(&s->parts, &format, &s->text, 1, 1, REPLY_ENDED);
        if (count(s->parts.data, "#") != count(text, "#"))
            fail_msg("%s\ngives\n%s", text, s->parts.data);
    }
}

/* Feeds a head and then one piece over and over. Returns the most bytes that the output ever lagged. */
static size_t most_held_back(soup *s, const char *calls_name, const char *head, const char *piece) {
    reply_format format = format_after("", calls_name, s->tools);
    reply_parts parts = {0};
    reply_parser *parser = reply_parser_new(&format, &parts);
    reply_parser_push(parser, head, strlen(head));
    size_t most = 0, lag = 0, len = strlen(piece);
    for (size_t at = 0; at < LONG_BYTES; at++) {
        reply_parts_clear(&parts);
        reply_parser_push(parser, &piece[at % len], 1);
        lag = parts.n ? 0 : lag + 1;
        most = lag > most ? lag : most;
    }
    reply_parser_free(parser);
    reply_parts_free(&parts);
    return most;
}

static void long_replies_keep_streaming(void **state) {
    soup *s = *state;
    assert_int_equal(most_held_back(s, "qwen3_coder", XML_HEAD "<parameter=s>\n", "x"), 0);
    assert_int_equal(most_held_back(s, "hermes", JSON_HEAD "\"s\": \"", "x"), 0);
    assert_in_range(most_held_back(s, "qwen3_coder", XML_HEAD "<parameter=any>\n", "1"), 1, 128);
    assert_in_range(most_held_back(s, "qwen3_coder", XML_HEAD "<parameter=s>\n\n</parameter>", " "), 1, 128);
    assert_in_range(most_held_back(s, "qwen3_coder", "<tool_call><function=", "x"), 1, 512);
    assert_in_range(most_held_back(s, "qwen3_coder", "<think>", " "), 1, 128);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_cuts_never_matter),
        cmocka_unit_test(nothing_but_markup_is_lost),
        cmocka_unit_test(long_replies_keep_streaming),
    };
    return cmocka_run_group_tests(tests, set_up, tear_down);
}
