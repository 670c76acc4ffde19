#include "reply_transcript.h"

#include "text/unicode.h"

#include <setjmp.h>
#include <stdarg.h>
#include <string.h>

#include <cmocka.h>

static void check_object(const char *json, size_t len) {
    json_t *value = json_loadb(json, len, JSON_ALLOW_NUL | JSON_DECODE_INT_AS_REAL, NULL);
    if (!json_is_object(value))
        fail_msg("not a JSON object: %.*s", (int)len, json);
    json_decref(value);
}

static void move_parts(reply_parts *joined, reply_parts *fresh) {
    size_t at = 0;
    for (const reply_part *part = fresh->items; fresh->n && part < fresh->items + fresh->n; part++) {
        const char *bytes = fresh->bytes.data + part->at;
        assert_int_equal(part->at, at);
        assert_int_equal(part->len == 0, part->kind == PART_CALL_END);
        assert_int_equal(utf8_valid_prefix(bytes, part->len), part->len);
        reply_parts_add(joined, part->kind, bytes, part->len);
        at += part->len;
    }
    assert_int_equal(at, fresh->bytes.len);
    reply_parts_clear(fresh);
}

static void show_part(buffer *out, const reply_parts *joined, int32_t i) {
    reply_part part = joined->items[i], before = i ? joined->items[i - 1] : (reply_part){0};
    assert_int_equal(part.kind == PART_ARGUMENTS, before.kind == PART_CALL);
    if (part.kind == PART_CALL_END) {
        assert_int_equal(before.kind, PART_ARGUMENTS);
        check_object(joined->bytes.data + before.at, before.len);
        buffer_putc(out, '.');
        return;
    }
    buffer_printf(out, "%c[", "RTCA"[part.kind]);
    buffer_append(out, joined->bytes.data + part.at, part.len);
    buffer_putc(out, ']');
}

void transcribe(buffer *out, const reply_format *format, const buffer *text, size_t first, size_t stride,
                reply_ending ending) {
    reply_parts fresh = {0}, joined = {0};
    reply_parser *parser = reply_parser_new(format, &fresh);
    for (size_t at = 0, len = first; at < text->len; at += len, len = stride) {
        reply_parser_push(parser, text->data + at, len < text->len - at ? len : text->len - at);
        move_parts(&joined, &fresh);
    }
    reply_parser_finish(parser, ending);
    move_parts(&joined, &fresh);
    buffer_truncate(out, 0);
    buffer_puts(out, "");
    for (int32_t i = 0; i < joined.n; i++)
        show_part(out, &joined, i);
    reply_parser_free(parser);
    reply_parts_free(&fresh);
    reply_parts_free(&joined);
}

void transcribe_every_way(buffer *out, const reply_format *format, const buffer *text, reply_ending ending) {
    transcribe(out, format, text, text->len, 1, ending);
    buffer other = {0};
    for (size_t cut = 0; cut < text->len; cut++) {
        transcribe(&other, format, text, cut, cut ? text->len : 1, ending);
        if (other.len != out->len || memcmp(other.data, out->data, out->len) != 0)
            fail_msg("%s\ngives\n%s\nbut cut at %zu\n%s", text->data, out->data, cut, other.data);
    }
    buffer_free(&other);
}

reply_format format_after(const char *prompt, const char *calls_name, const json_t *tools) {
    reply_syntax syntax;
    kaon_error err;
    assert_true(reply_syntax_choose(&syntax, "", "qwen3", calls_name, &err));
    return reply_format_for(syntax, prompt, strlen(prompt), tools);
}
