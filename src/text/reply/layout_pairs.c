/* Values are raw, so one may hold text that looks like its own end. What follows that text decides. */
#include "text/reply/layout.h"
#include "text/reply/markup.h"

/* Up to where its value starts. */
static bool scan_key(scan *in, span *key) {
    const char *from = in->at;
    if (!scan_tag(in, GLM_KEY))
        return false;
    *key = scan_name(in, "<>\n");
    return (key->len && scan_text(in, GLM_KEY_END) && scan_tag(in, GLM_VALUE)) || scan_undo(in, from);
}

/* What follows the function's name or a value. The key is empty if the call is over. */
static bool scan_sequel(const call_reader *r, scan *in, span *key) {
    if (scan_key(in, key))
        return true;
    key->len = 0;
    return scan_sees(in, r->form->close) || scan_sees(in, r->form->open) || scan_end(in);
}

static body_status go_on(call_reader *r, span key) {
    if (!key.len) {
        call_end(&r->writer);
        return BODY_OVER;
    }
    call_begin_value(&r->writer, key, tool_argument_kinds(r->writer.function, key));
    r->pair = (pair_value){0};
    return BODY_GOES_ON;
}

static bool open_body(call_reader *r, scan *in, call_place place, body_status *status) {
    if (place == PLACE_UNWRAPPED)
        return false;
    scan_blanks(in);
    span name = scan_name(in, "<> \t\r\n"), key = {0};
    const json_t *function = tool_find(r->tools, name);
    /* A word after the marker, with no other markup, shows a call only if it is a function's name. */
    bool is_shown =
        function || (place == PLACE_USUAL && (scan_sees(in, GLM_KEY) || scan_sees(in, r->form->close)));
    if (!name.len || !is_shown || !scan_sequel(r, in, &key) || in->starved)
        return false;
    call_begin(&r->writer, name, function);
    *status = go_on(r, key);
    return true;
}

static bool scan_awaited_key(const call_reader *r, scan *in, span *key) {
    const char *from = in->at;
    return (scan_key(in, key) && call_awaits(&r->writer, *key)) || scan_undo(in, from);
}

/* Whether at most the call's closing marker lies before the reply's end, or before another call. */
static bool sees_last_tag(const call_reader *r, scan *in, bool or_next_call) {
    const char *from = in->at;
    bool closed = scan_tag(in, r->form->close);
    bool found = scan_end(in) || (or_next_call && closed && scan_tag(in, r->form->open));
    in->at = from;
    return found;
}

/* A closing tag is in doubt if it may belong to an element that the value quotes. */
static bool scan_closed_end(const call_reader *r, scan *in, span *key) {
    const char *from = in->at;
    if (!scan_text(in, GLM_VALUE_END))
        return false;
    bool in_doubt = r->pair.n_quoted && !sees_last_tag(r, in, true);
    return (in_doubt ? scan_awaited_key(r, in, key) : scan_sequel(r, in, key)) || scan_undo(in, from);
}

/* The model has left out the value's closing tag. */
static bool scan_open_end(const call_reader *r, scan *in, span *key) {
    if (!scan_has_byte(in) || *in->at != '<')
        return false;
    if (sees_last_tag(r, in, false))
        return scan_sequel(r, in, key);
    return !r->pair.n_quoted && !r->pair.quotes_call && scan_awaited_key(r, in, key);
}

static bool sees_endless_key(scan *in) {
    const char *from = in->at;
    bool found =
        scan_text(in, GLM_VALUE_END) && scan_tag(in, GLM_KEY) && scan_name(in, "<>\n").len == MAX_NAME_BYTES;
    in->at = from;
    return found;
}

static body_status step(call_reader *r, scan *in) {
    span key = {0};
    if ((scan_closed_end(r, in, &key) || scan_open_end(r, in, &key)) && !in->starved)
        return go_on(r, key);
    /* The value is not known to be whole, and an agent would write half a file. */
    if ((in->is_whole && !scan_left(in)) || sees_endless_key(in))
        return body_abandon(r);
    const char *from = in->at;
    bool opens = scan_text(in, GLM_VALUE), closes = !opens && scan_text(in, GLM_VALUE_END);
    bool opens_call = !opens && !closes && scan_text(in, r->form->open);
    if (in->starved)
        return BODY_GOES_ON;
    in->at = from;
    r->pair.n_quoted += opens;
    r->pair.n_quoted -= closes && r->pair.n_quoted;
    r->pair.quotes_call |= opens_call;
    call_add_to_value(&r->writer, scan_run(in, "<"));
    return BODY_GOES_ON;
}

const layout_reader PAIRS_READER = {
    .open = open_body, .step = step, .markup = GLM_KEY GLM_KEY_END GLM_VALUE GLM_VALUE_END};
