#include "text/jinja/jinja.h"

#include "base/memory.h"
#include "text/jinja/evaluator.h"
#include "text/jinja/origin.h"

struct jinja_template {
    arena_block *blocks;
    const statement *body;
    buffer source;
};

typedef struct {
    const char *source;
    size_t len;
    const statement *body;
} compile_job;

typedef struct {
    const statement *body;
    const json_t *variables;
} render_job;

static void compile(run *r, void *context) {
    compile_job *job = context;
    run_set_limits(r, 0);
    job->body = parse_template(r, job->source, job->len);
}

jinja_template *jinja_compile(const char *source, size_t len, kaon_error *err) {
    buffer scratch = {0};
    run r = {.text = &scratch, .err = err};
    compile_job job = {.source = source, .len = len};
    bool ok = run_protected(&r, compile, &job);
    buffer_free(&scratch);
    if (!ok) {
        arena_free(r.blocks);
        return NULL;
    }
    jinja_template t = {.blocks = r.blocks, .body = job.body};
    buffer_append(&t.source, source, len);
    return xmemdup(&t, sizeof t);
}

void jinja_free(jinja_template *t) {
    if (!t)
        return;
    arena_free(t->blocks);
    buffer_free(&t->source);
    free(t);
}

const char *jinja_source(const jinja_template *t) {
    return t->source.data;
}

static void render(run *r, void *context) {
    const render_job *job = context;
    /* The size is known only once the variables are in, and that takes time in proportion to it. */
    size_t input_bytes = 0;
    run_set_limits(r, 64 << 20);
    evaluator ev = {.r = r, .variables = value_from_json(r, job->variables, &input_bytes).dict};
    run_set_limits(r, input_bytes);
    ev.arguments = run_alloc(r, MAX_ARGUMENTS, sizeof *ev.arguments);
    scope_enter(&ev, NULL);
    execute(&ev, job->body);
}

bool jinja_render(const jinja_template *t, buffer *out, const json_t *variables, kaon_error *err) {
    return jinja_render_quoting(t, out, NULL, variables, err);
}

bool jinja_render_quoting(const jinja_template *t, buffer *out, jinja_quotes *q, const json_t *variables,
                          kaon_error *err) {
    if (!json_is_object(variables))
        return refuse(err, "a template's variables must be an object, not %s", json_kind(variables));
    buffer_append(out, "", 0);
    run r = {.text = out, .text_start = out->len, .quotes = q, .err = err};
    bool ok = run_protected(&r, render, &(render_job){t->body, variables});
    arena_free(r.blocks);
    if (!ok)
        buffer_truncate(out, r.text_start);
    if (q)
        origin_finish(&r);
    return ok;
}
