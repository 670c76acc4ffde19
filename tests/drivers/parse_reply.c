/* Parses replies byte by byte for the Python tests. Each line of input is {"template", "prompt", "reply",
 * "tools"?}, and gets a line back: {"forms": [reasoning, calls], "parts": [[kind, text], ...]}. */
#include "text/reply/parser.h"

#include <stdio.h>
#include <stdlib.h>

static json_t *list_parts(const reply_format *format, const json_t *reply) {
    static const char *const KINDS[] = {"reasoning", "text", "call", "arguments", "end"};
    reply_parts parts = {0};
    reply_parser *parser = reply_parser_new(format, &parts);
    for (size_t at = 0; at < json_string_length(reply); at++)
        reply_parser_push(parser, json_string_value(reply) + at, 1);
    reply_parser_finish(parser, REPLY_ENDED);
    json_t *list = json_array();
    for (int32_t i = 0; i < parts.n; i++) {
        reply_part part = parts.items[i];
        json_array_append_new(list,
                              json_pack("[ss%]", KINDS[part.kind], parts.bytes.data + part.at, part.len));
    }
    reply_parser_free(parser);
    reply_parts_free(&parts);
    return list;
}

static json_t *answer_job(const json_t *job) {
    reply_syntax syntax;
    kaon_error err;
    if (!reply_syntax_choose(&syntax, json_string_value(json_member(job, "template")), NULL, NULL, &err))
        abort();
    const json_t *prompt = json_member(job, "prompt");
    reply_format format = reply_format_for(syntax, json_string_value(prompt), json_string_length(prompt),
                                           json_member(job, "tools"));
    return json_pack("{s[s?s?] so}", "forms", syntax.reasoning ? syntax.reasoning->name : NULL,
                     syntax.calls ? syntax.calls->name : NULL, "parts",
                     list_parts(&format, json_member(job, "reply")));
}

int main(void) {
    for (json_t *job; (job = json_loadf(stdin, JSON_DISABLE_EOF_CHECK | JSON_ALLOW_NUL, NULL));) {
        json_t *answer = answer_job(job);
        json_dumpf(answer, stdout, JSON_COMPACT);
        putchar('\n');
        json_decref(answer);
        json_decref(job);
    }
    return 0;
}
