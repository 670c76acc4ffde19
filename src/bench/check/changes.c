/* The recipes against their base: each change has an entry, and an append-only entry only appends. */
#include "bench/check/review.h"

typedef struct {
    review *r;
    recipe_set base;
    json_t *loads, *base_curves, *changed; /* sets of names; the last of scenarios */
    bool append_only;
} comparison;

/* Frees the name. */
static void add_name(json_t *set, char *name) {
    json_object_set_new(set, name, json_null());
    free(name);
}

static bool has_name(const json_t *set, char *name) {
    bool found = json_object_get(set, name) != NULL;
    free(name);
    return found;
}

static char *scenario_name(const recipe_point *p) {
    return xsprintf("%s %s", point_scenario(p), p->key);
}

static json_t *list_loads(const recipe_set *set) {
    json_t *names = json_object();
    for (int i = 0; i < set->n_points; i++)
        for (int load = 0; load < point_n_loads(&set->points[i]); load++)
            add_name(names, point_load_name(&set->points[i], load));
    return names;
}

/* A waiver of coverage excuses a short curve, not a broken promise to append. */
#define fail_append(c, p, ...)                                                                               \
    note_at((c)->r->findings, REVIEW_COVERAGE, FAILED, (p)->file->path, point_row_line(p), __VA_ARGS__)

static void review_old_point(comparison *c, const recipe_point *p) {
    add_name(c->base_curves, point_curve_name(p));
    for (int load = 0; load < point_n_loads(p); load++) {
        if (has_name(c->loads, point_load_name(p, load)))
            continue;
        add_name(c->changed, scenario_name(p));
        if (c->append_only)
            fail_append(c, p, "append-only: the point of %s at concurrency %d was changed or removed", p->key,
                        point_load_conc(p, load));
    }
}

static bool has_new_load(const review *r, const recipe_point *p) {
    bool any = false;
    for (int load = 0; load < point_n_loads(p); load++)
        any |= !has_name(r->base_loads, point_load_name(p, load));
    return any;
}

static void review_new_point(comparison *c, const reviewed_point *at) {
    const recipe_point *p = at->point;
    add_name(c->changed, scenario_name(p));
    if (c->append_only && !at->appended_to)
        fail_append(c, p, "append-only: %s of %s has changed, and no new entry selects it", point_scenario(p),
                    p->key);
    else if (c->append_only && !has_name(c->base_curves, point_curve_name(p)))
        fail_append(c, p, "append-only: the new points of %s join no existing curve with the same image",
                    p->key);
}

static void review_entry_appends(review *r, const json_t *entry) {
    each_point(r, at) {
        if (entry_selects(entry, at->point) && has_new_load(r, at->point))
            return;
    }
    note_at(r->findings, REVIEW_COVERAGE, FAILED, r->changelog.path,
            yaml_line(&r->changelog, entry, "append-only"), "append-only: the entry adds no point");
}

static void review_changes_have_entries(comparison *c) {
    findings *f = c->r->findings;
    each_point(c->r, at) {
        const recipe_point *p = at->point;
        if (!has_name(c->changed, scenario_name(p)))
            continue;
        at->under_review = true;
        if (at->selected)
            note_point(f, REVIEW_CHANGELOG, PASSED, "a new entry selects what has changed");
        else
            note_fault(f, REVIEW_CHANGELOG, p, yaml_line(p->file, p->file->root, p->key),
                       "%s of %s has changed, and no new entry of the changelog selects it",
                       point_scenario(p), p->key);
    }
    if (!has_notes(f, REVIEW_CHANGELOG))
        note(f, REVIEW_CHANGELOG, PASSED, "no scenario that the recipes still have has changed");
}

static void compare(comparison *c) {
    review *r = c->r;
    r->base_loads = list_loads(&c->base);
    c->loads = list_loads(&r->recipes);
    for (int i = 0; i < c->base.n_points; i++)
        review_old_point(c, &c->base.points[i]);
    each_point(r, at) {
        if (has_new_load(r, at->point))
            review_new_point(c, at);
    }
    for (size_t i = 0; i < json_array_size(r->new_entries); i++)
        if (json_is_true(json_member(json_array_get(r->new_entries, i), "append-only")))
            review_entry_appends(r, json_array_get(r->new_entries, i));
    if (c->append_only && !r->findings->notes[REVIEW_COVERAGE][FAILED])
        note(r->findings, REVIEW_COVERAGE, PASSED, "append-only: old points stay, and new ones join them");
    review_changes_have_entries(c);
}

static void review_without_base(const comparison *c) {
    findings *f = c->r->findings;
    if (c->append_only)
        note(f, REVIEW_COVERAGE, SKIPPED, "append-only: needs --base-config, and recipes that load");
    each_point(c->r, at) {
        if (at->selected)
            note_point(f, REVIEW_CHANGELOG, PASSED, "a new entry selects them");
        else
            note_point(f, REVIEW_CHANGELOG, SKIPPED,
                       "whether those that no new entry selects have changed: needs --base-config");
    }
}

void review_changes(review *r) {
    const check_request *q = r->request;
    if (!q->changelog) {
        note(r->findings, REVIEW_CHANGELOG, SKIPPED, "needs --changelog");
        return;
    }
    comparison c = {r, .base_curves = json_object(), .changed = json_object()};
    each_point(r, at) {
        c.append_only |= at->appended_to;
    }
    recipe_sources sources = q->recipes;
    sources.paths = q->base_recipes;
    sources.n_paths = q->n_base_recipes;
    sources.runners = r->recipes.runners.path;
    kaon_error err;
    if (!q->n_base_recipes || !r->recipes_are_whole)
        review_without_base(&c);
    else if (recipe_load(&c.base, &sources, &err))
        compare(&c);
    else
        note(r->findings, REVIEW_CHANGELOG, FAILED, "%s", err.message);
    recipe_free(&c.base);
    json_decref(c.loads);
    json_decref(c.base_curves);
    json_decref(c.changed);
}
