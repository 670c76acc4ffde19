#include "text/reply/parser.h"

#include "base/memory.h"
#include "text/reply/layout.h"
#include "text/unicode.h"

static const layout_reader *const LAYOUTS[] = {[CALL_XML] = &XML_READER, [CALL_JSON] = &JSON_READER};

typedef enum { AT_START, IN_REASONING, IN_TEXT, IN_CALL, AFTER_CALL, AFTER_LAST_CALL, OVERRUN } parser_state;

struct reply_parser {
    const reasoning_form *reasoning; /* while its closing marker is still to come */
    const layout_reader *layout;     /* NULL if nothing is a call */
    call_reader call;
    reply_parts *out;
    parser_state state;
    bool starts_in_reasoning, one_call;
    bool skips_line_breaks; /* those that follow a marker */
    bool follows_call;      /* with only white space since */
    bool has_text;
    utf8_pending pending;
    buffer unread;
    buffer blanks; /* held back, since they are framing if a marker follows */
};

reply_parser *reply_parser_new(const reply_format *format, reply_parts *out) {
    const call_form *calls = format->tools ? format->syntax.calls : NULL;
    bool reasons = format->syntax.reasoning && (format->may_reason || format->starts_in_reasoning);
    reply_parser *p = xmalloc(sizeof *p);
    *p = (reply_parser){.reasoning = reasons ? format->syntax.reasoning : NULL,
                        .layout = calls ? LAYOUTS[calls->layout] : NULL,
                        .call = {.form = calls, .tools = format->tools, .writer.out = out},
                        .out = out,
                        .state = reasons ? AT_START : IN_TEXT,
                        .starts_in_reasoning = reasons && format->starts_in_reasoning,
                        .one_call = format->one_call};
    return p;
}

void reply_parser_free(reply_parser *p) {
    call_writer_free(&p->call.writer);
    buffer_free(&p->call.raw);
    buffer_free(&p->unread);
    buffer_free(&p->blanks);
    free(p);
}

bool reply_parser_is_reasoning(const reply_parser *p) {
    return p->state == IN_REASONING || (p->state == AT_START && p->starts_in_reasoning);
}

bool reply_parser_has_overrun(const reply_parser *p) {
    return p->state == OVERRUN;
}

static bool holds(const char *markup, const char *bytes, size_t len) {
    return memmem(markup, strlen(markup), bytes, len) != NULL;
}

bool reply_parser_needs(const reply_parser *p, const char *bytes, size_t len) {
    if (p->reasoning && (holds(p->reasoning->open, bytes, len) || holds(p->reasoning->close, bytes, len)))
        return true;
    return p->layout && (holds(p->call.form->open, bytes, len) || holds(p->call.form->close, bytes, len) ||
                         holds(p->layout->markup, bytes, len));
}

static void put_prose(reply_parser *p, const char *bytes, size_t len) {
    part_kind kind = p->state == IN_REASONING ? PART_REASONING : PART_TEXT;
    reply_parts_add(p->out, kind, p->blanks.data, p->blanks.len);
    reply_parts_add(p->out, kind, bytes, len);
    buffer_truncate(&p->blanks, 0);
    p->has_text |= kind == PART_TEXT && len;
    p->skips_line_breaks = p->follows_call = false;
}

static void put_blank(reply_parser *p, char blank) {
    if (p->skips_line_breaks && blank == '\n')
        return;
    p->skips_line_breaks = false;
    /* A long run is let go, so that a stop string can end a model that writes nothing else. */
    if (p->blanks.len == MAX_BLANKS)
        put_prose(p, "", 0);
    buffer_putc(&p->blanks, blank);
    if (!p->reasoning && !p->layout)
        put_prose(p, "", 0);
}

static void pass_marker(reply_parser *p, parser_state next) {
    buffer_truncate(&p->blanks, 0);
    p->skips_line_breaks = !p->has_text;
    p->state = next;
}

/* A model may open its reasoning although the prompt has. */
static void step_at_start(reply_parser *p, scan *in) {
    if (scan_tag(in, p->reasoning->open)) {
        pass_marker(p, IN_REASONING);
    } else if (!in->starved) {
        p->state = p->starts_in_reasoning ? IN_REASONING : IN_TEXT;
        p->reasoning = p->starts_in_reasoning ? p->reasoning : NULL;
    }
}

static void follow_body(reply_parser *p, body_status status) {
    if (status == BODY_OVER) {
        pass_marker(p, AFTER_CALL);
        p->follows_call = true;
    } else if (status == BODY_NO_CALL) {
        p->state = IN_TEXT;
        put_prose(p, p->call.raw.data, p->call.raw.len);
    }
}

static bool open_call(reply_parser *p, scan *in) {
    const char *from = in->at;
    bool is_wrapped = scan_text(in, p->call.form->open);
    if (!is_wrapped && p->state == IN_REASONING)
        return false;
    call_place place = p->state == IN_REASONING ? PLACE_REASONING
                       : is_wrapped             ? PLACE_USUAL
                                                : PLACE_UNWRAPPED;
    body_status status;
    if (!p->layout->open(&p->call, in, place, &status))
        return scan_undo(in, from);
    buffer_truncate(&p->call.raw, 0);
    buffer_append(&p->call.raw, from, (size_t)(in->at - from));
    p->state = IN_CALL;
    follow_body(p, status);
    return true;
}

static void step_in_prose(reply_parser *p, scan *in) {
    if (!scan_has_byte(in))
        return;
    if (is_blank(*in->at)) {
        put_blank(p, *in->at++);
    } else if (p->reasoning && scan_text(in, p->reasoning->close)) {
        p->reasoning = NULL;
        pass_marker(p, IN_TEXT);
    } else if (!(p->layout && open_call(p, in)) && !in->starved) {
        const char *from = in->at++;
        while (in->at < in->end && utf8_is_continuation(*in->at))
            in->at++;
        put_prose(p, from, (size_t)(in->at - from));
    }
}

static void step_after_call(reply_parser *p, scan *in) {
    scan_tag(in, p->call.form->close);
    if (!in->starved)
        p->state = p->one_call ? AFTER_LAST_CALL : IN_TEXT;
}

static void drop_rest(reply_parser *p, scan *in) {
    in->at = in->end;
    p->state = OVERRUN;
}

static void step(reply_parser *p, scan *in) {
    if (p->state == AT_START)
        step_at_start(p, in);
    else if (p->state == IN_CALL)
        follow_body(p, p->layout->step(&p->call, in));
    else if (p->state == AFTER_CALL)
        step_after_call(p, in);
    else if (p->state == AFTER_LAST_CALL || p->state == OVERRUN)
        drop_rest(p, in);
    else
        step_in_prose(p, in);
}

static void read_unread(reply_parser *p, bool is_whole) {
    scan in = scan_whole(p->unread.data, p->unread.len);
    in.is_whole = is_whole;
    while (!in.starved && (in.at < in.end || p->state == IN_CALL)) {
        const char *from = in.at;
        step(p, &in);
        if (in.starved)
            in.at = from;
    }
    size_t left = scan_left(&in);
    if (left)
        memmove(p->unread.data, in.at, left);
    buffer_truncate(&p->unread, left);
}

void reply_parser_push(reply_parser *p, const char *bytes, size_t len) {
    utf8_repair(&p->pending, &p->unread, bytes, len);
    read_unread(p, false);
}

/* Whether all that is unread is markup of a call, which a cut leaves out. */
static bool awaits_call_markup(const reply_parser *p) {
    scan rest = scan_whole(p->unread.data, p->unread.len);
    return p->state == IN_CALL || p->state == AFTER_CALL ||
           (p->layout && scan_tag(&rest, p->call.form->open));
}

void reply_parser_finish(reply_parser *p, reply_ending ending) {
    utf8_repair_finish(&p->pending, &p->unread);
    read_unread(p, false);
    if (ending == REPLY_CUT_OFF && awaits_call_markup(p)) {
        call_abandon(&p->call.writer);
        return;
    }
    if (ending == REPLY_CUT_OFF)
        p->layout = NULL;
    read_unread(p, true);
    if (!p->follows_call)
        put_prose(p, "", 0);
}
