/* Values are raw, so one may hold text that looks like its own end. What follows that text decides.
 * Tags are known by their bytes, so a value that opens an invoke and a parameter and closes neither takes in
 * the rest of the section. */
#include "text/reply/layout.h"
#include "text/reply/markup.h"

typedef struct {
    span name;
    enum { UNTYPED, RAW_STRING, JSON_TEXT } type;
} start_tag;

static bool scan_tag_end(scan *in, start_tag *tag) {
    tag->type = scan_text(in, "\"" DSML_IS_STRING ">") ? RAW_STRING
                : scan_text(in, "\"" DSML_IS_JSON ">") ? JSON_TEXT
                                                       : UNTYPED;
    return tag->type != UNTYPED || scan_text(in, "\">");
}

/* Nothing is escaped, so a name runs to the end of its tag. */
static bool scan_attributes(scan *in, start_tag *tag) {
    if (!scan_text(in, DSML_NAME))
        return false;
    for (tag->name = (span){in->at, 0}; !scan_tag_end(in, tag); tag->name.len++, in->at++)
        if (tag->name.len == MAX_NAME_BYTES || !scan_has_byte(in) || strchr("<>\n", *in->at))
            return false;
    return true;
}

static bool scan_parameter(scan *in, start_tag *tag) {
    const char *from = in->at;
    return (scan_tag(in, DSML_PARAMETER) && scan_attributes(in, tag)) || scan_undo(in, from);
}

static bool open_body(call_reader *r, scan *in, call_place place, body_status *status) {
    start_tag tag;
    if (place == PLACE_UNWRAPPED || !scan_attributes(in, &tag) || !tag.name.len)
        return false;
    return body_open_elements(r, tag.name, place, status);
}

static bool sees_call_end(scan *in) {
    const char *from = in->at;
    bool found = scan_tag(in, DSML_INVOKE_END) || scan_tag(in, DSML_INVOKE) || scan_tag(in, DSML_CALLS_END) ||
                 scan_end(in);
    in->at = from;
    return found;
}

/* The tag's own word stands over the schema's, so that the reply is rendered as it was written. */
static void begin_value(call_reader *r, start_tag tag) {
    call_writer *w = &r->writer;
    if (tag.type == JSON_TEXT)
        call_begin_json_value(w, tag.name);
    else
        call_begin_value(w, tag.name,
                         tag.type == RAW_STRING ? TYPE_STRING : tool_argument_kinds(w->function, tag.name));
    r->element = IN_ARGUMENT_ELEMENT;
    r->dsml = (dsml_value){0};
}

static body_status step_between(call_reader *r, scan *in) {
    start_tag tag;
    if (scan_parameter(in, &tag)) {
        begin_value(r, tag);
        return BODY_GOES_ON;
    }
    return body_close(r, in, sees_call_end(in));
}

/* Whether the reply ends after closing tags, or the call goes on in a way that no quotation explains. */
static bool sees_sure_sequel(const call_reader *r, scan *in) {
    const char *from = in->at;
    start_tag tag;
    bool found, is_own = !r->dsml.n_invokes;
    if (scan_parameter(in, &tag)) {
        found = is_own && call_awaits(&r->writer, tag.name);
    } else {
        found = scan_tag(in, DSML_INVOKE_END) && is_own && scan_sees(in, DSML_INVOKE);
        scan_tag(in, DSML_CALLS_END);
        found = found || scan_end(in);
    }
    in->at = from;
    return found;
}

/* A closing tag is in doubt if it may belong to an element that the value quotes. */
static bool scan_closed_end(const call_reader *r, scan *in) {
    const char *from = in->at;
    if (!scan_text(in, DSML_PARAMETER_END))
        return false;
    bool ends =
        r->dsml.n_parameters ? sees_sure_sequel(r, in) : scan_sees(in, DSML_PARAMETER) || sees_call_end(in);
    return ends || scan_undo(in, from);
}

/* The model has left out the value's closing tag. */
static bool scan_open_end(const call_reader *r, scan *in) {
    const char *from = in->at;
    scan_text(in, "\n");
    return (!r->dsml.n_parameters && scan_has_byte(in) && *in->at == '<' && sees_sure_sequel(r, in)) ||
           scan_undo(in, from);
}

static size_t count_open(scan *in, size_t n_open, const char *start, const char *end) {
    const char *from = in->at;
    size_t n = scan_text(in, start) ? n_open + 1 : n_open - (n_open && scan_text(in, end));
    in->at = from;
    return n;
}

static body_status step_in_value(call_reader *r, scan *in) {
    if (scan_closed_end(r, in) || scan_open_end(r, in)) {
        r->element = in->starved ? r->element : BETWEEN_ELEMENTS;
        return BODY_GOES_ON;
    }
    dsml_value quoted = {count_open(in, r->dsml.n_parameters, DSML_PARAMETER, DSML_PARAMETER_END),
                         count_open(in, r->dsml.n_invokes, DSML_INVOKE, DSML_INVOKE_END)};
    if (in->starved)
        return BODY_GOES_ON;
    /* The value is not known to be whole, and an agent would write half a file. */
    if (!scan_left(in))
        return body_abandon(r);
    r->dsml = quoted;
    call_add_to_value(&r->writer, scan_run(in, "<\n"));
    return BODY_GOES_ON;
}

static body_status step(call_reader *r, scan *in) {
    return r->element == BETWEEN_ELEMENTS ? step_between(r, in) : step_in_value(r, in);
}

static bool scan_tag_start(scan *in) {
    return scan_text(in, "<" DSML) || scan_text(in, "</" DSML);
}

/* A tag goes whole, as does one that the reply's end cuts short. Of any other only the start goes. */
static bool skip_stray(const call_reader *r, scan *in) {
    (void)r;
    if (!scan_tag_start(in))
        return false;
    span rest = scan_name(in, "<>\n");
    if (!scan_text(in, ">") && scan_has_byte(in))
        in->at = rest.at;
    return !in->starved;
}

/* A "<" or "</" is text, unless a tag is due or markup was held back with it. */
static bool ends_in_tag(scan held, bool is_tag_due) {
    scan tail = {.at = memrchr(held.at, '<', scan_left(&held)), .end = held.end};
    if (!tail.at || memchr(tail.at, '>', scan_left(&tail)))
        return false;
    bool is_telling = is_tag_due || scan_left(&held) > strlen("</");
    return is_telling && (scan_tag_start(&tail) || tail.starved);
}

const layout_reader DSML_READER = {
    .open = open_body, .step = step, .skip_stray = skip_stray, .markup = "", .ends_in_text_tag = ends_in_tag};
