/* The call's id holds the function's name, and its arguments follow as one JSON object. */
#include "text/reply/layout.h"
#include "text/reply/markup.h"

#include <ctype.h>

/* An id is functions.NAME:INDEX, though a model may leave out either end. */
static span name_in_id(const json_t *tools, span id) {
    while (id.len && is_blank(id.at[id.len - 1]))
        id.len--;
    size_t len = id.len, prefix = strlen(K2_NAME_PREFIX);
    while (len && isdigit((unsigned char)id.at[len - 1]))
        len--;
    if (len && len < id.len && id.at[len - 1] == ':')
        id.len = len - 1;
    if (id.len < prefix || memcmp(id.at, K2_NAME_PREFIX, prefix) != 0)
        return id;
    span name = {id.at + prefix, id.len - prefix};
    return !tool_find(tools, name) && tool_find(tools, id) ? id : name;
}

static bool open_body(call_reader *r, scan *in, call_place place, body_status *status) {
    if (place == PLACE_UNWRAPPED)
        return false;
    scan_blanks(in);
    span name = name_in_id(r->tools, scan_name(in, "<\n"));
    const json_t *function = tool_find(r->tools, name);
    bool has_marker = scan_tag(in, K2_ARGUMENTS), has_object = has_marker && scan_tag(in, "{");
    bool is_bare = !has_object && scan_sees(in, r->form->close);
    if (!name.len || !(has_marker || is_bare) || (place != PLACE_USUAL && !function) || in->starved)
        return false;
    call_begin(&r->writer, name, function);
    r->json = (json_position){.place = JSON_AT_MEMBER};
    *status = has_object || is_bare ? BODY_GOES_ON : body_abandon(r);
    return true;
}

static body_status step(call_reader *r, scan *in) {
    return r->json.place == JSON_AT_TAIL ? BODY_OVER : JSON_READER.step(r, in);
}

const layout_reader ID_JSON_READER = {
    .open = open_body, .step = step, .skip_stray = scan_control, .markup = ""};
