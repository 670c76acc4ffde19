#include "bench/check/review.h"

static void read_recipes(review *r) {
    recipe_sources sources = r->request->recipes;
    sources.faults = json_object();
    kaon_error err;
    if (!recipe_load(&r->recipes, &sources, &err))
        json_object_set_new_nocheck(sources.faults, err.message, json_null());
    for (void *at = json_object_iter(sources.faults); at; at = json_object_iter_next(sources.faults, at))
        note(r->findings, TOPIC_SCHEMA, FAILED, "%s", json_object_iter_key(at));
    r->recipes_are_whole = !json_object_size(sources.faults);
    json_decref(sources.faults);
    r->points = xcalloc(r->recipes.n_points + 1, sizeof *r->points);
    for (int i = 0; i < r->recipes.n_points; i++) {
        r->points[i].point = &r->recipes.points[i];
        if (r->recipes_are_whole)
            note_point(r->findings, TOPIC_SCHEMA, PASSED, "the recipes are well-formed");
    }
}

static void read_results(review *r) {
    r->has_results = r->request->n_results > 0;
    for (int i = 0; i < r->request->n_results; i++) {
        kaon_error err;
        if (!results_read(&r->results, r->request->results[i], &err)) {
            note(r->findings, REVIEW_RESULTS, FAILED, "%s", err.message);
            r->has_results = false;
        }
    }
}

/* InferenceX's configs hold years of work, of which a change is reviewed only for what it touches. */
static void choose_points(review *r) {
    each_point(r, at) {
        at->under_review = !r->request->changelog || at->selected || has_kaon_block(at->point);
        if (json_array_size(r->new_entries))
            continue;
        at->wants_throughput = at->under_review;
        at->wants_eval = at->under_review;
    }
}

static void note_waivers(review *r, const recipe_point *p) {
    for (review_item item = 0; item < N_REVIEW_ITEMS; item++) {
        const char *name = review_item_name(item), *reason = text_or(p->settings.waivers, name, NULL);
        if (reason)
            note_at(r->findings, item, WAIVED, p->file->path, recipe_setting_line(p, "waivers", name), "%s",
                    reason);
    }
}

/* The mark excuses nothing: with --results, the point's result is due like any other. */
static void note_not_run(review *r, const recipe_point *p) {
    if (p->settings.not_run && !point_result(r, p, p->conc))
        note_point(r->findings, REVIEW_RESULTS, SKIPPED, "%s is marked as not run: %s", p->key,
                   p->settings.not_run);
}

static void review_point(review *r, const recipe_point *p) {
    note_waivers(r, p);
    note_not_run(r, p);
    if (point_speculates(p)) {
        review_chat_template(r, p);
        review_golden_acceptance(r, p);
        review_draft_precision(r, p);
    }
    review_model_work(r, p);
    review_dram_budget(r, p);
}

static void explain_what_was_left(review *r) {
    bool any_point = false;
    each_point(r, at) {
        any_point |= at->under_review;
    }
    for (review_item item = 0; item < N_REVIEW_ITEMS; item++) {
        if (!r->recipes_are_whole)
            note(r->findings, item, SKIPPED, "the entries that break the schema");
        else if (!has_notes(r->findings, item))
            note(r->findings, item, SKIPPED, "%s",
                 !any_point                   ? "no new entry of the changelog selects a point"
                 : item == REVIEW_DRAM_BUDGET ? "no point offloads to DRAM"
                 : item == REVIEW_RESULTS     ? "the changelog's new entries ask for no run"
                                              : "no point speculates");
    }
}

bool check_recipes(const check_request *request, buffer *report, kaon_error *err) {
    findings found = {0};
    review r = {.request = request, .findings = &found, .new_entries = json_array()};
    read_recipes(&r);
    read_results(&r);
    review_changelog(&r);
    choose_points(&r);
    review_changes(&r);
    each_point(&r, at) {
        if (at->under_review)
            review_point(&r, at->point);
    }
    review_results(&r);
    review_deprecation(&r);
    review_coverage(&r);
    review_prose(&r);
    explain_what_was_left(&r);
    bool ok = findings_report(&found, report, err);

    findings_free(&found);
    results_free(&r.results);
    json_decref(r.base_loads);
    json_decref(r.new_entries);
    yaml_file_free(&r.changelog);
    free(r.points);
    recipe_free(&r.recipes);
    return ok;
}
