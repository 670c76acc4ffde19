#include "server/responses/output.h"

#include "server/json_out.h"

#include <inttypes.h>
#include <stdio.h>

enum { MAX_EVENT_TYPE = 64 };

struct item_form {
    const char *type, *id_prefix;
    const char *members;      /* those that never change, as JSON */
    const char *stream;       /* its text comes in the events STREAM.delta and STREAM.done */
    const char *key;          /* of its text */
    const char *part_members; /* NULL for a call; the others hold their text in one content part */
    const char *event_members;
};

static const item_form reasoning = {
    .type = "reasoning",
    .id_prefix = "rs_",
    .members = ",\"summary\":[]",
    .stream = "reasoning_text",
    .key = "text",
    .part_members = "\"type\":\"reasoning_text\"",
    .event_members = ",\"content_index\":0",
};
static const item_form message = {
    .type = "message",
    .id_prefix = "msg_",
    .members = ",\"role\":\"assistant\"",
    .stream = "output_text",
    .key = "text",
    .part_members = "\"type\":\"output_text\",\"annotations\":[]",
    .event_members = ",\"content_index\":0,\"logprobs\":[]",
};
static const item_form function_call = {
    .type = "function_call",
    .id_prefix = "fc_",
    .members = "",
    .stream = "function_call_arguments",
    .key = "arguments",
    .event_members = "",
};
static const item_form custom_call = {
    .type = "custom_tool_call",
    .id_prefix = "ctc_",
    .members = "",
    .stream = "custom_tool_call_input",
    .key = "input",
    .event_members = "",
};

static bool is_call(const output_item *item) {
    return !item->form->part_members;
}

static void clear_item(output_item *item) {
    buffer_free(&item->call_members);
    buffer_free(&item->text);
    buffer_free(&item->arguments);
    *item = (output_item){0};
}

void output_free(response_output *o) {
    clear_item(&o->open);
    buffer_free(&o->closed);
    toolbox_free(&o->tools);
}

static void put_text(buffer *out, const output_item *item) {
    buffer_printf(out, ",\"%s\":", item->form->key);
    put_json_string(out, item->text.data, item->text.len);
}

static void put_part(buffer *out, const output_item *item) {
    buffer_printf(out, "{%s", item->form->part_members);
    put_text(out, item);
    buffer_putc(out, '}');
}

static void put_item(buffer *out, const output_item *item, const char *status) {
    buffer_printf(out, "{\"id\":\"%s\",\"type\":\"%s\",\"status\":\"%s\"%s", item->id.text, item->form->type,
                  status, item->form->members);
    if (is_call(item)) {
        buffer_append(out, item->call_members.data, item->call_members.len);
        put_text(out, item);
    } else {
        buffer_puts(out, ",\"content\":[");
        if (item->text.len)
            put_part(out, item);
        buffer_putc(out, ']');
    }
    buffer_putc(out, '}');
}

static void begin_event(response_output *o, buffer *out, const char *name, const char *ending) {
    char type[MAX_EVENT_TYPE];
    snprintf(type, sizeof type, "response.%s%s", name, ending);
    begin_typed_event(out, type);
    buffer_printf(out, ",\"sequence_number\":%" PRId64, o->n_events++);
}

void output_begin_event(response_output *o, buffer *out, const char *name) {
    begin_event(o, out, name, "");
}

static void begin_item_event(response_output *o, buffer *out, const char *name, const char *ending) {
    begin_event(o, out, name, ending);
    buffer_printf(out, ",\"item_id\":\"%s\",\"output_index\":%d", o->open.id.text, o->n_closed);
}

static void send_item(response_output *o, buffer *out, const char *ending, const char *status) {
    begin_event(o, out, "output_item", ending);
    buffer_printf(out, ",\"output_index\":%d,\"item\":", o->n_closed);
    put_item(out, &o->open, status);
    end_typed_event(out);
}

static void send_part(response_output *o, buffer *out, const char *ending) {
    if (is_call(&o->open))
        return;
    begin_item_event(o, out, "content_part", ending);
    buffer_puts(out, ",\"content_index\":0,\"part\":");
    put_part(out, &o->open);
    end_typed_event(out);
}

static void send_text_from(response_output *o, buffer *out, size_t start) {
    const output_item *item = &o->open;
    if (!o->is_streamed || start == item->text.len)
        return;
    begin_item_event(o, out, item->form->stream, ".delta");
    buffer_puts(out, item->form->event_members);
    buffer_puts(out, ",\"delta\":");
    put_json_string(out, item->text.data + start, item->text.len - start);
    end_typed_event(out);
}

static void send_ending(response_output *o, buffer *out, const char *status) {
    const output_item *item = &o->open;
    begin_item_event(o, out, item->form->stream, ".done");
    buffer_puts(out, item->form->event_members);
    buffer_append(out, item->call_members.data, item->call_members.len);
    put_text(out, item);
    end_typed_event(out);
    send_part(o, out, ".done");
    send_item(o, out, ".done", status);
}

static void close_item(response_output *o, buffer *out, bool is_whole) {
    const char *status = is_whole ? "completed" : "incomplete";
    /* Codex runs every call that it gets in output_item.done, whatever its status. */
    if (is_call(&o->open) && !is_whole)
        o->has_cut_call = true;
    else if (o->is_streamed)
        send_ending(o, out, status);
    put_json_comma(&o->closed);
    put_item(&o->closed, &o->open, status);
    o->n_closed++;
    clear_item(&o->open);
}

void output_close_item(response_output *o, buffer *out, bool is_whole) {
    if (o->open.form)
        close_item(o, out, is_whole && !is_call(&o->open));
}

static void open_item(response_output *o, buffer *out, const item_form *form) {
    o->open.form = form;
    o->open.id = unique_id_new(form->id_prefix);
    if (!o->is_streamed)
        return;
    send_item(o, out, ".added", "in_progress");
    send_part(o, out, ".added");
}

static void open_call(response_output *o, buffer *out, const char *name, size_t len) {
    output_close_item(o, out, true);
    tool_identity tool = toolbox_identify(&o->tools, name, len);
    buffer *members = &o->open.call_members;
    buffer_printf(members, ",\"call_id\":\"%s\",\"name\":", unique_id_new("call_").text);
    if (tool.name)
        put_json_text(members, tool.name);
    else
        put_json_string(members, name, len);
    if (tool.space) {
        buffer_puts(members, ",\"namespace\":");
        put_json_text(members, tool.space);
    }
    open_item(o, out, tool.is_custom ? &custom_call : &function_call);
}

static void add_text(response_output *o, buffer *out, const char *bytes, size_t len) {
    output_item *item = &o->open;
    size_t start = item->text.len;
    if (item->form == &custom_call) {
        buffer_append(&item->arguments, bytes, len);
        custom_input_read(&item->input, &item->text, &item->arguments);
    } else {
        buffer_append(&item->text, bytes, len);
    }
    send_text_from(o, out, start);
}

static void end_call(response_output *o, buffer *out) {
    output_item *item = &o->open;
    size_t start = item->text.len;
    if (item->form == &custom_call)
        custom_input_finish(&item->input, &item->text, &item->arguments);
    send_text_from(o, out, start);
    close_item(o, out, true);
}

void output_add_part(response_output *o, buffer *out, part_kind kind, const char *bytes, size_t len) {
    if (kind == PART_CALL) {
        open_call(o, out, bytes, len);
    } else if (kind == PART_CALL_END) {
        end_call(o, out);
    } else {
        const item_form *form = kind == PART_REASONING ? &reasoning : &message;
        if (kind != PART_ARGUMENTS && o->open.form != form) {
            output_close_item(o, out, true);
            open_item(o, out, form);
        }
        add_text(o, out, bytes, len);
    }
}
