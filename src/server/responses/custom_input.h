/* The model calls a custom tool as a function of one string. This takes that string out of the arguments as
 * they grow. */
#pragma once
#include "base/buffer.h"

/* A zeroed one is ready. */
typedef struct {
    size_t at; /* in the arguments; 0 until the string has opened */
    bool is_over;
} custom_input;

/* Appends what is new of the string. `arguments` is all that has come, and valid UTF-8. */
void custom_input_read(custom_input *c, buffer *input, const buffer *arguments);
/* For a complete call, whose arguments may have had another shape. */
void custom_input_finish(const custom_input *c, buffer *input, const buffer *arguments);
