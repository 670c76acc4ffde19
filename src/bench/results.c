#include "bench/results.h"

#include "base/file.h"
#include "base/memory.h"
#include "bench/result_file.h"

#include <dirent.h>
#include <errno.h>
#include <math.h>
#include <string.h>

#define COMPARE(a, b) (((a) > (b)) - ((a) < (b)))

typedef struct {
    double cost, gain;
    int32_t index;
} candidate;

static int by_cost_then_gain(const void *left, const void *right) {
    const candidate *a = left, *b = right;
    if (a->cost != b->cost)
        return COMPARE(a->cost, b->cost);
    return a->gain != b->gain ? COMPARE(b->gain, a->gain) : COMPARE(a->index, b->index);
}

int32_t pareto_front(const double *cost, const double *gain, int32_t n, bool *kept) {
    candidate *sorted = xcalloc(n + 1, sizeof *sorted);
    int32_t n_sorted = 0, n_kept = 0;
    for (int32_t i = 0; i < n; i++) {
        kept[i] = false;
        if (isfinite(cost[i]) && isfinite(gain[i]))
            sorted[n_sorted++] = (candidate){cost[i], gain[i], i};
    }
    qsort(sorted, n_sorted, sizeof *sorted, by_cost_then_gain);
    const candidate *best = NULL;
    for (const candidate *c = sorted; c < sorted + n_sorted; c++) {
        if (best && (c->gain < best->gain || c->cost == best->cost))
            continue;
        best = c;
        kept[c->index] = true;
        n_kept++;
    }
    free(sorted);
    return n_kept;
}

static int compare_curves(const result_identity *a, const result_identity *b) {
    const int orders[] = {
        strverscmp(a->model, b->model),
        COMPARE(a->is_agentic, b->is_agentic),
        COMPARE(a->isl, b->isl),
        COMPARE(a->osl, b->osl),
        strcmp(a->hw, b->hw),
        strcmp(a->framework, b->framework),
        strcmp(a->precision, b->precision),
        strverscmp(a->image, b->image),
        a->is_agentic ? 0 : strcmp(a->spec_decoding, b->spec_decoding),
    };
    for (size_t i = 0; i < sizeof orders / sizeof *orders; i++)
        if (orders[i])
            return orders[i];
    return 0;
}

bool results_same_curve(const result_identity *a, const result_identity *b) {
    return compare_curves(a, b) == 0;
}

/* Every kind of result begins with its identity. */
static int by_curve_then_load(const void *left, const void *right) {
    const result_identity *a = left, *b = right;
    int order = compare_curves(a, b);
    if (order)
        return order;
    return a->conc != b->conc ? COMPARE(a->conc, b->conc) : strverscmp(a->path, b->path);
}

static void sort_results(void *results, int32_t n, size_t size) {
    if (n)
        qsort(results, n, size, by_curve_then_load);
}

static result_curve form_curve(result_point *points, int32_t n) {
    result_curve curve = {.points = xcalloc(n, sizeof *curve.points), .n_points = n};
    double *e2el = xcalloc(n, sizeof *e2el), *tput = xcalloc(n, sizeof *tput);
    bool *kept = xcalloc(n, sizeof *kept);
    for (int32_t i = 0; i < n; i++) {
        curve.points[i] = &points[i];
        curve.n_invalid += points[i].invalid_reason != NULL;
        e2el[i] = points[i].invalid_reason ? NAN : points[i].e2el;
        tput[i] = points[i].tput_per_gpu;
    }
    curve.n_front = pareto_front(e2el, tput, n, kept);
    curve.covered = curve.n_front >= COVERAGE_MIN_POINTS && !curve.n_invalid;
    for (int32_t i = 0; i < n; i++)
        points[i].on_front = kept[i];
    free(e2el);
    free(tput);
    free(kept);
    return curve;
}

static void form_curves(result_run *run) {
    sort_results(run->points, run->n_points, sizeof *run->points);
    sort_results(run->evals, run->n_evals, sizeof *run->evals);
    sort_results(run->failures, run->n_failures, sizeof *run->failures);
    run->curves = xcalloc(run->n_points + 1, sizeof *run->curves);
    for (int32_t first = 0, end = 0; first < run->n_points; first = end) {
        while (++end < run->n_points && results_same_curve(&run->points[first].id, &run->points[end].id))
            ;
        run->curves[run->n_curves++] = form_curve(run->points + first, end - first);
    }
}

static void free_curves(result_run *run) {
    for (int32_t i = 0; i < run->n_curves; i++)
        free(run->curves[i].points);
    free(run->curves);
    run->curves = NULL;
    run->n_curves = 0;
}

static bool read_folder(result_run *run, const char *folder, kaon_error *err) {
    struct dirent **entries;
    int n = scandir(folder, &entries, NULL, versionsort);
    if (n < 0)
        return refuse(err, "cannot read %s: %s", folder, strerror(errno));
    bool ok = true;
    for (int i = 0; i < n; i++) {
        char *path =
            xsprintf("%s%s%s", folder, folder[strlen(folder) - 1] == '/' ? "" : "/", entries[i]->d_name);
        if (ok && is_result_file_name(entries[i]->d_name))
            ok = result_file_read(run, path, err);
        free(path);
        free(entries[i]);
    }
    free(entries);
    return ok;
}

bool results_read(result_run *run, const char *path, kaon_error *err) {
    free_curves(run);
    if (!(file_exists(path) ? result_file_read(run, path, err) : read_folder(run, path, err)))
        return false;
    form_curves(run);
    return true;
}

static void free_identity(result_identity *id) {
    free(id->path);
    json_decref(id->json);
}

void results_free(result_run *run) {
    free_curves(run);
    for (int32_t i = 0; i < run->n_points; i++) {
        free_identity(&run->points[i].id);
        free(run->points[i].invalid_reason);
    }
    for (int32_t i = 0; i < run->n_evals; i++)
        free_identity(&run->evals[i].id);
    for (int32_t i = 0; i < run->n_failures; i++)
        free_identity(&run->failures[i].id);
    free(run->points);
    free(run->evals);
    free(run->failures);
    *run = (result_run){0};
}
