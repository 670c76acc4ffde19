/* Writes a reply as Anthropic's message, or as the events that build one. */
#pragma once
#include "server/generation.h"

/* `model` is copied. */
reply_writer *anthropic_reply_new(const char *model, bool stream);
