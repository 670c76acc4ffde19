/* Copies of the engine's events, packed into a buffer so that they can cross to another thread. */
#pragma once
#include "engine/engine.h"

void events_pack(buffer *packed, int32_t choice, const engine_event *whole);
/* Reads the event at *at, which starts at 0, and moves on. The event points into the buffer. */
bool events_unpack(const buffer *packed, size_t *at, int32_t *choice, engine_event *whole);
