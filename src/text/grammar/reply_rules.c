#include "text/grammar/reply_rules.h"

#include "text/grammar/hashing.h"
#include "text/grammar/pattern.h"
#include "text/grammar/schema.h"
#include "text/reply/tool_schema.h"
#include "text/unicode.h"

#include <stdio.h>
#include <string.h>

enum { MAX_PREPARED_TEXTS = 8 };

#define BLANKS "[ \\t\\r\\n]{0,8}"
/* The reply parser would take these for the end of a value, or for quoted markup. */
#define XML_TAGS "</?parameter[=>]|</?function[=>]"

typedef struct {
    const char *name;
    int32_t arguments;
} callable;

typedef struct {
    reply_rules *out;
    rule_set *rules;
    const reply_vocabulary *vocabulary;
    const reply_demands *demands;
    const call_form *calls; /* NULL if nothing is a call */
    char *call_open;        /* as a pattern */
    buffer unspellable;     /* a pattern for the bytes that have no token */
    GROWING(callable) callables;
    int32_t value;
    effort *effort;
} reply_builder;

static bool blame(const reply_builder *b, const char *field) {
    snprintf(b->effort->err->field, sizeof b->effort->err->field, "%s", field);
    return false;
}

static bool blame_tool(const reply_builder *b, const char *name) {
    error_prefix(b->effort->err, "the parameters of %.*s", (int)utf8_valid_prefix(name, strnlen(name, 64)),
                 name);
    return blame(b, "tools");
}

static bool compile_schema(reply_builder *b, int32_t *out, schema_request request, const char *banned) {
    char *pattern = xsprintf("%s|%s", b->unspellable.data, banned);
    request.banned = pattern;
    bool ok = schema_compile(b->rules, out, &request, b->effort);
    free(pattern);
    return ok;
}

/* A marker with a token of its own must be that token, as the model learned it. */
static int32_t add_marker(reply_builder *b, const char *text) {
    int32_t token = tokenizer_find_added(b->vocabulary->tokenizer, text);
    if (token < 0 || token >= b->vocabulary->vocab_size)
        return rules_add_text(b->rules, text);
    int32_t index = rules_add(b->rules, RULE_TOKEN);
    rule_at(b->rules, index)->token = token;
    token_list_push(&b->rules->marker_tokens, token);
    return index;
}

static bool compile_arguments(reply_builder *b, int32_t *out, const json_t *function) {
    bool is_xml = b->calls->layout == CALL_XML;
    const json_t *given = json_member(function, "parameters");
    json_t *otherwise = function ? json_pack("{s{}}", "properties") : json_object();
    schema_request request = {.schema = given ? given : otherwise,
                              .shape = is_xml ? SHAPE_XML_ARGUMENTS : SHAPE_JSON_ARGUMENTS,
                              .function = function};
    bool ok = compile_schema(b, out, request, is_xml ? XML_TAGS : "[]");
    json_decref(otherwise);
    return ok;
}

/* A call that is not forced may have any arguments, so that no tool's schema is refused for it. */
static bool list_callables(reply_builder *b) {
    const reply_demands *d = b->demands;
    int32_t arguments = NO_RULE;
    if (d->calls == CALLS_AUTO && !compile_arguments(b, &arguments, NULL))
        return blame(b, "tools");
    for (size_t i = 0; i < json_array_size(d->format.tools); i++) {
        const json_t *tool = json_array_get(d->format.tools, i);
        const json_t *function = json_member(tool, "function") ? json_member(tool, "function") : tool;
        const char *name = json_string_value(json_member(function, "name"));
        if (!name || (d->calls == CALLS_NAMED && strcmp(name, d->function) != 0))
            continue;
        if (!effort_spend(b->effort, 50 * (int64_t)i))
            return blame(b, "tools");
        bool is_readable = *name && strlen(name) < MAX_NAME_BYTES / 2 && !strpbrk(name, "<>\n");
        if (!is_readable || tool_find(d->format.tools, (span){name, strlen(name)}) != function)
            continue;
        if (d->calls != CALLS_AUTO && !compile_arguments(b, &arguments, function))
            return blame_tool(b, name);
        APPEND(b->callables, (callable){name, arguments});
    }
    return b->callables.n > 0 || d->calls == CALLS_AUTO ||
           refuse_field(b->effort->err, "calls",
                        "a call is demanded, but no such tool is declared under a name that a call can hold");
}

static int32_t add_call(reply_builder *b) {
    bool is_xml = b->calls->layout == CALL_XML;
    int32_t names = rules_add(b->rules, RULE_WORDS);
    for (int32_t i = 0; i < b->callables.n; i++) {
        const callable *f = &b->callables.at[i];
        buffer head = {0};
        if (is_xml) {
            buffer_printf(&head, "\n<function=%s>\n", f->name);
        } else {
            buffer_puts(&head, "\n{\"name\": \"");
            spell_json(&head, f->name, strlen(f->name));
            buffer_puts(&head, "\", \"arguments\": ");
        }
        rules_add_word(b->rules, names, head.data, head.len, f->arguments);
        buffer_free(&head);
    }
    int32_t open = add_marker(b, b->calls->open), close = add_marker(b, b->calls->close);
    int32_t tail = rules_add_text(b->rules, is_xml ? "</function>\n" : "}\n");
    return rules_add_parent(b->rules, RULE_SEQUENCE, RULES_OF(open, names, tail, close));
}

static int32_t add_calls(reply_builder *b) {
    int32_t call = add_call(b);
    if (b->demands->format.one_call || b->demands->calls == CALLS_NAMED)
        return call;
    int32_t more = rules_add(b->rules, RULE_WORDS);
    int32_t calls =
        rules_add_parent(b->rules, RULE_SEQUENCE,
                         RULES_OF(call, rules_add_parent(b->rules, RULE_UNION, RULES_OF(EMPTY_RULE, more))));
    rules_add_word(b->rules, more, "\n", 1, calls);
    return calls;
}

static bool add_value(reply_builder *b) {
    /* The reply parser would find a call in a string. */
    char *banned = b->calls ? xsprintf("%s|<function=", b->call_open) : xstrdup("[]");
    bool ok = compile_schema(b, &b->value, (schema_request){.schema = b->demands->schema}, banned);
    free(banned);
    return ok || blame(b, "schema");
}

static bool check_spellable(const reply_builder *b, const char *bytes, size_t len) {
    for (size_t i = 0; i < len; i++)
        if (!mask_can_spell(b->vocabulary->masks, bytes[i]))
            return refuse(b->effort->err, "the model has no token for the byte 0x%02x", (uint8_t)bytes[i]);
    return true;
}

static bool check_satisfiable(reply_builder *b, const char *field) {
    static const char punctuation[] = "{}[]\":,-+.0123456789", *const problem =
                                                                   "nothing that can be written satisfies it";
    bool ok = rule_set_finish(b->rules, b->effort) && check_spellable(b, punctuation, strlen(punctuation));
    for (int32_t i = 0; ok && i < b->rules->rules.n; i++)
        for (int32_t w = 0; ok && w < rule_at(b->rules, i)->words.n; w++)
            ok = check_spellable(b, rule_at(b->rules, i)->words.at[w].bytes,
                                 rule_at(b->rules, i)->words.at[w].len);
    if (!ok)
        return blame(b, field);
    if (b->value != NO_RULE && rule_at(b->rules, b->value)->height == NEVER)
        return refuse_field(b->effort->err, "schema", "%s", problem);
    for (int32_t i = 0; i < b->callables.n; i++)
        if (rule_at(b->rules, b->callables.at[i].arguments)->height == NEVER)
            return refuse(b->effort->err, "%s", problem) || blame_tool(b, b->callables.at[i].name);
    return true;
}

static bool add_answer(reply_builder *b) {
    bool is_forced = b->demands->calls != CALLS_AUTO;
    buffer_putc(&b->unspellable, '[');
    for (int byte = 0; byte < 256; byte++)
        if (!mask_can_spell(b->vocabulary->masks, byte))
            buffer_printf(&b->unspellable, "\\x%02x", byte);
    buffer_putc(&b->unspellable, ']');
    if ((!is_forced && !add_value(b)) || (b->calls && !list_callables(b)))
        return false;
    int32_t value = is_forced ? NEVER_RULE : b->value, calls = b->callables.n ? add_calls(b) : NEVER_RULE;
    b->out->answer = rules_add_parent(b->rules, RULE_UNION, RULES_OF(value, calls));
    b->out->answer_after_reasoning = rules_add(b->rules, RULE_WORDS);
    for (size_t n_breaks = 0; n_breaks <= 2; n_breaks++)
        rules_add_word(b->rules, b->out->answer_after_reasoning, "\n\n", n_breaks, b->out->answer);
    return check_satisfiable(b, is_forced ? "tools" : "schema");
}

static automaton *free_reasoning(reply_builder *b, const char *close) {
    if (!b->calls)
        return pattern_compile_printf(SPELL_BYTE, b->effort, "%s", close);
    /* The reply parser takes a call for the end of the reasoning. */
    const char *body = b->calls->layout == CALL_XML ? "<function=" : "\\{";
    return pattern_compile_printf(SPELL_BYTE, b->effort, "%s|%s" BLANKS "%s", close, b->call_open, body);
}

/* It ends with the token that ends its marker, and opens no call. */
static automaton *bound_reasoning(reply_builder *b, const char *close) {
    automaton *closed = pattern_compile_printf(SPELL_BYTE, b->effort, "%s$", close);
    automaton *spoiled =
        pattern_compile_printf(SPELL_BYTE, b->effort, "%s[^]|%s", close, b->calls ? b->call_open : "[]");
    return automaton_subtract(closed, spoiled, b->effort);
}

static bool encode_marker(reply_builder *b, token_list *out, const char *text) {
    bool ok = tokenizer_encode(b->vocabulary->tokenizer, out, text, strlen(text), false, b->effort->err);
    buffer decoded = {0};
    tokenizer_decode(b->vocabulary->tokenizer, &decoded, out->ids, out->n, false);
    ok = ok && decoded.len && !strcmp(decoded.data, text);
    buffer_free(&decoded);
    for (int32_t i = 0; i < out->n; i++)
        ok &= out->ids[i] < b->vocabulary->vocab_size;
    return ok || refuse_field(b->effort->err, "budget", "the model has no tokens for %s", text);
}

static bool add_reasoning(reply_builder *b, const reasoning_form *form) {
    reply_rules *r = b->out;
    char *open = pattern_quote(form->open), *close = pattern_quote(form->close);
    r->starts_in_reasoning = b->demands->format.starts_in_reasoning;
    r->opening =
        rule_set_keep(b->rules, pattern_compile_printf(SPELL_BYTE, b->effort, "^" BLANKS "%s", open));
    r->reasoning =
        rule_set_keep(b->rules, r->answer == NO_RULE ? free_reasoning(b, close) : bound_reasoning(b, close));
    r->characters = rule_set_keep(b->rules, pattern_compile_printf(SPELL_UTF8, b->effort, ANY_TEXT));
    free(open);
    free(close);
    return r->opening && r->reasoning && r->characters && encode_marker(b, &r->open_tokens, form->open) &&
           encode_marker(b, &r->close_tokens, form->close);
}

/* The widest tables take milliseconds, which are better spent here than on the engine's thread. */
static void prepare_masks(const reply_builder *b) {
    mask_maker *masks = b->vocabulary->masks;
    if (b->out->reasoning)
        mask_prepare(masks, (open_text){.automaton = b->out->reasoning, .state = STATE_START});
    hash_map prepared = {0};
    for (int32_t i = 0; i < b->rules->rules.n && prepared.n < MAX_PREPARED_TEXTS; i++) {
        const rule *r = rule_at(b->rules, i);
        if (r->text) {
            hash_map_set(&prepared, r->text->hash, 0);
            mask_prepare(masks, rule_open_text(r, STATE_START));
        }
    }
    hash_map_free(&prepared);
}

bool reply_rules_build(reply_rules *out, const reply_vocabulary *v, const reply_demands *demands, effort *e) {
    const reply_format *format = &demands->format;
    const call_form *calls = format->tools ? format->syntax.calls : NULL;
    reply_builder b = {.out = out,
                       .rules = &out->rules,
                       .vocabulary = v,
                       .demands = demands,
                       .calls = calls,
                       .call_open = calls ? pattern_quote(calls->open) : NULL,
                       .value = NO_RULE,
                       .effort = e};
    out->answer = out->answer_after_reasoning = NO_RULE;
    bool is_bound = demands->schema || demands->calls != CALLS_AUTO;
    bool ok = !is_bound || add_answer(&b);
    if (ok && format->syntax.reasoning && (format->starts_in_reasoning || format->may_reason))
        ok = add_reasoning(&b, format->syntax.reasoning);
    if (ok && is_bound)
        prepare_masks(&b);
    free(b.call_open);
    free(b.callables.at);
    buffer_free(&b.unspellable);
    return ok;
}

void reply_rules_free(reply_rules *r) {
    rule_set_free(&r->rules);
    token_list_free(&r->open_tokens);
    token_list_free(&r->close_tokens);
}
