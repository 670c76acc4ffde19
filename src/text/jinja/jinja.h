/* A bounded interpreter for the Jinja of chat templates, as transformers sets it up (docs/templates.md). */
#pragma once
#include "base/buffer.h"
#include "base/json.h"
#include "text/tokenizer.h"

enum { JINJA_MAX_JSON_DEPTH = 100 };

/* Immutable once compiled, so any thread may render it. */
typedef struct jinja_template jinja_template;

/* Unknown syntax, filters and tests are refused here, with their line. */
jinja_template *jinja_compile(const char *source, size_t len, kaon_error *err);
void jinja_free(jinja_template *t);
const char *jinja_source(const jinja_template *t);

/* Appends the text, or nothing on failure. `variables` is an object; the limits grow with its size. */
bool jinja_render(const jinja_template *t, buffer *out, const json_t *variables, kaon_error *err);

/* Follows which bytes of the output were quoted from the variables, and which the template wrote itself. */
typedef struct {
    buffer marks;               /* one for each byte of the output: 1 if it is quoted, else 0 */
    json_t *trusted;            /* filled by jinja_trust; or NULL */
    const tokenizer *tokenizer; /* the template's searches miss its control tokens in quotes; or NULL */
} jinja_quotes;

/* Counts a value among the variables as the template's own. It is known by its address. */
void jinja_trust(jinja_quotes *q, const json_t *json);
/* The same for some bytes of a string. */
void jinja_trust_span(jinja_quotes *q, const json_t *string, size_t start, size_t end);
void jinja_quotes_free(jinja_quotes *q);
/* `out` and the marks start empty. */
bool jinja_render_quoting(const jinja_template *t, buffer *out, jinja_quotes *q, const json_t *variables,
                          kaon_error *err);
