#include "text/chat_traits.h"

#include "base/memory.h"
#include "text/chat_thinking.h"
#include "text/reply/markup.h"

#include <string.h>

const char *const chat_efforts[N_EFFORTS] = {"none", "minimal", "low", "medium", "high", "xhigh", "max"};
const char *const chat_switches[N_SWITCHES] = {"enable_thinking", "thinking"};

/* The texts of the probes' messages. */
#define RULES "@rules@"
#define QUESTION "@question@"
#define ANSWER "@answer@"
#define LATE "@late@"
#define FOLLOW_UP "@follow-up@"

typedef struct {
    const jinja_template *template;
    const json_t *variables;
    const tokenizer *tokenizer;
    json_t *texts; /* keeps every text until the probing ends */
} prober;

static const char *keep(const prober *p, const char *text, size_t len) {
    json_t *kept = json_stringn_nocheck(text, len);
    json_array_append_new(p->texts, kept);
    return json_string_value(kept);
}

/* A letter stands for each message. */
static json_t *probe_messages(const char *letters) {
    static const char known[] = "SQALF";
    static const char *const messages[][2] = {
        {"system", RULES}, {"user", QUESTION}, {"assistant", ANSWER}, {"system", LATE}, {"user", FOLLOW_UP},
    };
    json_t *list = json_array();
    for (; *letters; letters++) {
        const char *const *message = messages[strchr(known, *letters) - known];
        json_array_append_new(list, json_pack("{ss ss}", "role", message[0], "content", message[1]));
    }
    return list;
}

/* NULL if the template fails. Takes `more`, variables which go over all others; it may be NULL. */
static const char *render(const prober *p, const char *letters, bool to_generate, json_t *more) {
    json_t *variables = json_pack("{so sn sn sb}", "messages", probe_messages(letters), "tools", "documents",
                                  "add_generation_prompt", to_generate);
    json_object_update(variables, (json_t *)p->variables);
    json_object_update_new(variables, more);
    buffer text = {0};
    kaon_error ignored;
    bool ok = jinja_render(p->template, &text, variables, &ignored);
    const char *kept = ok ? keep(p, text.data, text.len) : NULL;
    buffer_free(&text);
    json_decref(variables);
    return kept;
}

/* These take NULL for a text that is missing, and pass it on. */

static const char *after(const char *text, const char *part) {
    const char *found = text ? strstr(text, part) : NULL;
    return found ? found + strlen(part) : NULL;
}

static const char *between(const prober *p, const char *text, const char *first, const char *second) {
    const char *start = after(text, first), *end = start ? strstr(start, second) : NULL;
    return end ? keep(p, start, (size_t)(end - start)) : NULL;
}

static const char *without_prefix(const char *text, const char *prefix) {
    return text && prefix && strncmp(text, prefix, strlen(prefix)) == 0 ? text + strlen(prefix) : NULL;
}

static bool differ(const char *a, const char *b) {
    return a && b ? strcmp(a, b) != 0 : a != b;
}

static bool keeps_late_system(const prober *p) {
    const char *middle = render(p, "SQALF", true, NULL), *last = render(p, "SQL", true, NULL);
    return after(after(after(after(middle, RULES), ANSWER), LATE), FOLLOW_UP) &&
           after(middle, LATE) > after(middle, ANSWER) && after(after(last, QUESTION), LATE);
}

static char *with_role(const char *user_open, const char *role) {
    const char *rest = after(user_open, "user");
    return xsprintf("%.*s%s%s", (int)((size_t)(rest - user_open) - strlen("user")), user_open, role, rest);
}

static void free_frames(turn_frames *f) {
    free(f->system_open);
    free(f->system_close);
    free(f->assistant_open);
    free(f->assistant_close);
    *f = (turn_frames){0};
}

/* The leading system turn is no pattern, since templates add to it. A user's turn is, with its role changed.
 */
static void probe_frames(turn_frames *f, const prober *p) {
    const char *chat = render(p, "SQAF", false, NULL), *user_close = after(chat, FOLLOW_UP);
    const char *assistant_close = after(render(p, "SQA", false, NULL), ANSWER);
    const char *user_open = without_prefix(between(p, chat, ANSWER, FOLLOW_UP), assistant_close);
    if (!user_close || !assistant_close || !after(user_open, "user"))
        return;
    json_t *padded = json_pack("{s[{ss ss}]}", "messages", "role", "user", "content", QUESTION " \t");
    *f = (turn_frames){.system_open = with_role(user_open, "system"),
                       .system_close = xstrdup(user_close),
                       .assistant_open = with_role(user_open, "assistant"),
                       .assistant_close = xstrdup(assistant_close),
                       .trims = !after(render(p, "", false, padded), QUESTION " \t")};
    if (!without_prefix(after(after(chat, f->system_open), RULES), user_close) ||
        !without_prefix(without_prefix(after(chat, QUESTION), user_close), f->assistant_open))
        free_frames(f);
}

/* The first control token of `text` that `shared` does not have in the same place, or -1. */
static int32_t first_new_token(const tokenizer *t, const char *text, const char *shared) {
    if (!t || !text || !shared)
        return -1;
    size_t same = 0, len = strlen(text);
    while (same < len && text[same] == shared[same])
        same++;
    for (control_span span = {0}; tokenizer_next_control(t, text, len, &span);)
        if (span.end > same)
            return span.id;
    return -1;
}

static turn_tokens probe_turns(const prober *p) {
    return (turn_tokens){
        .user = first_new_token(p->tokenizer, between(p, render(p, "QAF", false, NULL), ANSWER, FOLLOW_UP),
                                after(render(p, "QA", false, NULL), ANSWER)),
        .assistant = first_new_token(p->tokenizer, after(render(p, "Q", true, NULL), QUESTION),
                                     after(render(p, "Q", false, NULL), QUESTION)),
    };
}

static json_t *all_switches(bool on) {
    json_t *switches = json_object();
    for (int i = 0; i < N_SWITCHES; i++)
        json_object_set_new(switches, chat_switches[i], json_boolean(on));
    return switches;
}

/* Each is tried alone, since one may outrank the other. Some only change how past replies are shown. */
static void probe_switches(chat_traits *traits, const prober *p) {
    prober bare = *p;
    json_t *variables = json_copy((json_t *)p->variables);
    for (int i = 0; i < N_SWITCHES; i++)
        json_object_del(variables, chat_switches[i]);
    bare.variables = variables;
    for (int i = 0; i < N_SWITCHES; i++)
        traits->reads_switch[i] =
            differ(render(&bare, "QAFA", true, json_pack("{sb}", chat_switches[i], true)),
                   render(&bare, "QAFA", true, json_pack("{sb}", chat_switches[i], false)));
    json_t *defaults = json_object();
    chat_add_kwargs(defaults, p->variables, traits);
    traits->thinking_is_off =
        !differ(render(p, "QAFA", true, defaults), render(p, "QAFA", true, all_switches(false)));
    json_decref(variables);
}

static const char *render_effort(const prober *p, const char *variable, const char *word) {
    json_t *more = all_switches(true);
    json_object_set_new(more, variable, json_string(word));
    return render(p, "Q", true, more);
}

static bool has_literal(const jinja_template *t, const char *word) {
    const char *source = jinja_source(t);
    for (const char *at = source; (at = strstr(at, word)); at++)
        if (at > source && strchr("'\"", at[-1]) && at[strlen(word)] == at[-1])
            return true;
    return false;
}

/* A template may read any word that it does not know as its default, which only its source then names. */
static bool probe_effort(chat_traits *traits, const prober *p, const char *variable) {
    const char *unknown = render_effort(p, variable, "@effort@");
    bool is_read = false;
    for (int i = 0; i < N_EFFORTS; i++) {
        const char *text = render_effort(p, variable, chat_efforts[i]);
        bool matters = text && differ(text, unknown);
        traits->takes_effort[i] = matters || (text && has_literal(p->template, chat_efforts[i]));
        is_read |= matters;
    }
    traits->effort_variable = is_read ? variable : NULL;
    return is_read;
}

static json_t *one_tool(void) {
    return json_pack("[{ss s{ss ss s{ss s{}}}}]", "type", "function", "function", "name", "f", "description",
                     "d", "parameters", "type", "object", "properties");
}

static void probe_tools(chat_traits *traits, const prober *p) {
    json_t *messages = probe_messages("QA");
    json_object_set_new(json_array_get(messages, 1), "tool_calls",
                        json_pack("[{ss ss s{ss s{ss}}}]", "id", "call00001", "type", "function", "function",
                                  "name", "f", "arguments", "key", "value"));
    const char *text = render(p, "", false, json_pack("{so so}", "messages", messages, "tools", one_tool()));
    const char *call = p->tokenizer ? after(text, ANSWER) : NULL;
    traits->shows_tool_wrapper = after(text, "\"function\":") != NULL;
    traits->numbers_calls = after(text, K2_CALL "call00001") != NULL;
    const char *turn_close = after(render(p, "QA", false, NULL), ANSWER);
    size_t len = call ? strlen(call) : 0;
    for (control_span span = {0}; call && tokenizer_next_control(p->tokenizer, call, len, &span);)
        if (!tokenizer_is_special(p->tokenizer, span.id) &&
            !after(turn_close, keep(p, call + span.start, span.end - span.start)))
            token_list_push(&traits->call_markers, span.id);
}

void chat_traits_probe(chat_traits *traits, const jinja_template *t, const json_t *variables,
                       const tokenizer *tokens) {
    *traits = (chat_traits){.keeps_late_system = true, .turns = {-1, -1}};
    json_t *common = json_copy((json_t *)variables);
    prober p = {.template = t, .variables = common, .tokenizer = tokens, .texts = json_array()};
    /* One that is meant for tools may fail without any. */
    if (t && !render(&p, "Q", true, NULL))
        json_object_set_new(common, "tools", one_tool());
    /* One that runs into its limits is not made to do so dozens of times. */
    if (t && render(&p, "Q", true, NULL)) {
        traits->keeps_late_system = keeps_late_system(&p);
        if (!traits->keeps_late_system)
            probe_frames(&traits->frames, &p);
        traits->turns = probe_turns(&p);
        probe_switches(traits, &p);
        if (!probe_effort(traits, &p, "reasoning_effort"))
            probe_effort(traits, &p, "thinking_effort");
        probe_tools(traits, &p);
    }
    json_decref(p.texts);
    json_decref(common);
}

void chat_traits_free(chat_traits *traits) {
    free_frames(&traits->frames);
    token_list_free(&traits->call_markers);
}
