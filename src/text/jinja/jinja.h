/* A bounded interpreter for the Jinja of chat templates, as transformers sets it up (docs/templates.md). */
#pragma once
#include "base/buffer.h"
#include "base/json.h"

enum { JINJA_MAX_JSON_DEPTH = 100 };

/* Immutable once compiled, so any thread may render it. */
typedef struct jinja_template jinja_template;

/* Unknown syntax, filters and tests are refused here, with their line. */
jinja_template *jinja_compile(const char *source, size_t len, kaon_error *err);
void jinja_free(jinja_template *t);
const char *jinja_source(const jinja_template *t);

/* Appends the text, or nothing on failure. `variables` is an object; the limits grow with its size. */
bool jinja_render(const jinja_template *t, buffer *out, const json_t *variables, kaon_error *err);

/* What a template's trim removes: Unicode's white space, and ASCII's four separators. */
bool jinja_is_space(int32_t c);
