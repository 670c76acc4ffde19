/* Checks recipes, their changelog and their results as InferenceX's reviewers do (docs/recipe-check.md). */
#pragma once
#include "base/buffer.h"
#include "bench/recipe/recipe.h"

/* What is not given is NULL or 0, and the checks that need it are skipped. */
typedef struct {
    recipe_sources recipes;
    const char *const *base_recipes; /* the same files before the change */
    int n_base_recipes;
    const char *const *results;
    int n_results;
    const char *changelog, *base_changelog;
    const char *repository; /* OWNER/NAME on GitHub, or a URL. Never NULL */
    int32_t pull_request;
    const char *deprecated, *thresholds, *patch_waivers;
    /* Where a model's config.json would be on this machine, to be freed; or NULL. Must not be NULL itself. */
    char *(*find_config)(const char *model, const char *revision);
} check_request;

/* Appends the outcome of every check to the report. Fails, with their names, if any failed. */
bool check_recipes(const check_request *request, buffer *report, kaon_error *err);
