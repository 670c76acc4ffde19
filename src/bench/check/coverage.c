/* Each curve has five points on its Pareto front, and none that is invalid. */
#include "bench/check/review.h"

/* `loads` maps each distinct load of the curve to [the index of its point, its concurrency]. */
typedef struct {
    const char *name;
    json_t *loads;
    const recipe_point *first; /* under review, or NULL */
    outcome fault;
    bool partly_run; /* the change asks for no run of some load that has no result */
} curve;

#define fail_curve(r, c, ...)                                                                                \
    note_at((r)->findings, REVIEW_COVERAGE, (c)->fault, (c)->first->file->path, point_row_line((c)->first),  \
            __VA_ARGS__)

static const reviewed_point *point_of(const review *r, const json_t *load) {
    return &r->points[json_integer_value(json_array_get(load, 0))];
}

static void review_front(review *r, curve *c) {
    size_t n_loads = json_object_size(c->loads);
    double *e2el = xcalloc(n_loads, sizeof *e2el), *tput = xcalloc(n_loads, sizeof *tput);
    bool *kept = xcalloc(n_loads, sizeof *kept), any_invalid = false;
    int32_t n = 0;
    const char *name;
    json_t *load;
    json_object_foreach(c->loads, name, load) {
        const reviewed_point *at = point_of(r, load);
        const result_point *result =
            point_result(r, at->point, (int32_t)json_integer_value(json_array_get(load, 1)));
        if (!result) {
            c->partly_run |= !at->wants_throughput || at->appended_to;
        } else if (result->invalid_reason) {
            any_invalid = true;
            fail_curve(r, c, "the curve of %s has an invalid point, %s", c->name, result->id.path);
        } else {
            e2el[n] = result->e2el;
            tput[n++] = result->tput_per_gpu;
        }
    }
    int32_t n_front = pareto_front(e2el, tput, n, kept);
    if (n_front < COVERAGE_MIN_POINTS && c->partly_run)
        note(r->findings, REVIEW_COVERAGE, SKIPPED, "%s: needs the results of its older points too", c->name);
    else if (n_front < COVERAGE_MIN_POINTS)
        fail_curve(r, c, "the curve of %s has %d of its %d valid results on the Pareto front, and needs %d",
                   c->name, n_front, n, COVERAGE_MIN_POINTS);
    else if (!any_invalid)
        note(r->findings, REVIEW_COVERAGE, PASSED, "%s: %d points on the Pareto front", c->name, n_front);
    free(e2el);
    free(tput);
    free(kept);
}

static void review_curve(review *r, curve *c) {
    const char *name;
    json_t *load;
    json_object_foreach(c->loads, name, load) {
        const reviewed_point *at = point_of(r, load);
        if (at->under_review && !c->first)
            c->first = at->point;
        if (at->under_review && fault_outcome(at->point, REVIEW_COVERAGE) == WAIVED)
            c->fault = WAIVED;
    }
    int n_loads = (int)json_object_size(c->loads);
    if (!c->first)
        return;
    if (n_loads < COVERAGE_MIN_POINTS)
        fail_curve(r, c, "the curve of %s has %d point%s, and its Pareto front needs %d", c->name, n_loads,
                   n_loads == 1 ? "" : "s", COVERAGE_MIN_POINTS);
    else if (r->has_results)
        review_front(r, c);
    else
        note(r->findings, REVIEW_COVERAGE, SKIPPED,
             "the fronts of curves with enough points: needs --results");
}

static void add_to_curve(json_t *curves, const review *r, const reviewed_point *at) {
    const recipe_point *p = at->point;
    char *curve_name = point_curve_name(p);
    if (!json_object_get(curves, curve_name))
        json_object_set_new(curves, curve_name, json_object());
    json_t *loads = json_object_get(curves, curve_name);
    for (int load = 0; load < point_n_loads(p); load++) {
        char *name = xsprintf("%s %d", p->fingerprint, point_load_conc(p, load));
        if (at->under_review || !json_object_get(loads, name))
            json_object_set_new(loads, name,
                                json_pack("[ii]", (int)(at - r->points), point_load_conc(p, load)));
        free(name);
    }
    free(curve_name);
}

void review_coverage(review *r) {
    json_t *curves = json_object(), *loads;
    each_point(r, at) {
        add_to_curve(curves, r, at);
    }
    const char *name;
    json_object_foreach(curves, name, loads) {
        review_curve(r, &(curve){name, loads, .fault = FAILED});
    }
    json_decref(curves);
}
