/* What the reply writers of all protocols share. */
#pragma once
#include "base/buffer.h"

enum { UNIQUE_ID_SIZE = 48 };

typedef struct {
    char text[UNIQUE_ID_SIZE];
} unique_id;

/* The prefix, of at most 15 characters with its "-" or "_", then 32 random hex digits. */
unique_id unique_id_new(const char *prefix);

/* Begins a server-sent event that names its type twice, and leaves its JSON object open after that member. */
void begin_typed_event(buffer *out, const char *type);
/* Closes the object and the event. */
void end_typed_event(buffer *out);

/* Fails once a reply that has not been sent holds too much. */
bool check_held_bytes(size_t bytes, kaon_error *err);
/* An error's message as a JSON string. It may quote bytes that are not UTF-8. */
void put_error_message(buffer *out, const kaon_error *err);
