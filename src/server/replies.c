#include "server/replies.h"

#include "server/json_out.h"
#include "text/unicode.h"

#include <inttypes.h>
#include <sodium.h>
#include <stdio.h>
#include <string.h>

enum { MAX_REPLY_BYTES = 256 << 20 };

unique_id unique_id_new(const char *prefix) {
    uint64_t bits[2];
    randombytes_buf(bits, sizeof bits);
    unique_id id;
    snprintf(id.text, sizeof id.text, "%.15s%016" PRIx64 "%016" PRIx64, prefix, bits[0], bits[1]);
    return id;
}

void begin_typed_event(buffer *out, const char *type) {
    buffer_printf(out, "event: %s\ndata: {\"type\":\"%s\"", type, type);
}

void end_typed_event(buffer *out) {
    buffer_puts(out, "}\n\n");
}

bool check_held_bytes(size_t bytes, kaon_error *err) {
    return bytes <= MAX_REPLY_BYTES ||
           refuse(err, "the reply has grown past %d MiB; ask for fewer tokens, choices or logprobs",
                  MAX_REPLY_BYTES >> 20);
}

void put_error_message(buffer *out, const kaon_error *err) {
    buffer message = {0};
    utf8_pending pending = {0};
    utf8_repair(&pending, &message, err->message, strlen(err->message));
    put_json_string(out, message.data, message.len);
    buffer_free(&message);
}
