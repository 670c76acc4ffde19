#include "base/file.h"
#include "base/memory.h"
#include "bench/check/check.h"
#include "cli/command.h"
#include "weights/hub/cache.h"

#include <stdio.h>

typedef struct {
    text_list files, base_files, results;
    check_request request;
} check_settings;

#define FIELD(name) offsetof(check_settings, name)

static const option rows[] = {
    {"FILE...", "FILE...", OPTION_TEXTS, FIELD(files), .required = true,
     .help = "The recipes or master configs to check."},
    {"--runners", "FILE", OPTION_TEXT, FIELD(request.recipes.runners),
     .help = "The machines that they name. Default: runners.yaml beside the first FILE."},
    {"--changelog", "FILE", OPTION_TEXT, FIELD(request.changelog),
     .help = "perf-changelog.yaml, as it is now."},
    {"--base-changelog", "FILE", OPTION_TEXT, FIELD(request.base_changelog),
     .help = "The changelog before the change. Without it, only the last entry counts as new."},
    {"--base-config", "FILE...", OPTION_TEXTS, FIELD(base_files),
     .help = "The recipes before the change, to find what has changed and to check append-only entries."},
    {"--pr", "N", OPTION_INT, FIELD(request.pull_request), .min = 1, .max = INT32_MAX,
     .help =
         "The open pull request, to which new entries link unless they say XXX. Default: none, as on main."},
    {"--repository", "OWNER/NAME", OPTION_TEXT, FIELD(request.repository),
     .preset = "SemiAnalysisAI/InferenceX", .help = "Where links lead: a repository on GitHub, or its URL."},
    {"--results", "DIR...", OPTION_TEXTS, FIELD(results),
     .help = "The folders that sweeps of the recipes wrote."},
    {"--thresholds", "FILE", OPTION_TEXT, FIELD(request.thresholds),
     .help = "InferenceX's thresholds.yaml, for recipes that set no threshold. Default: each eval's own."},
    {"--deprecated", "FILE", OPTION_TEXT, FIELD(request.deprecated),
     .help = "A list of models and scenarios that are retired."},
    {"--patch-waivers", "DIR", OPTION_TEXT, FIELD(request.patch_waivers),
     .help = "The folder in which N.md allows pull request N a patched engine."},
    {"--golden", "PATH", OPTION_TEXT, FIELD(request.recipes.golden),
     .help = "Golden acceptance lengths, in place of the recipe's and the built-in table."},
    {"--model", "DIR", OPTION_TEXT, FIELD(request.recipes.model),
     .help = "Where this machine keeps the recipes' model, to read its precision."},
    {"--draft-model", "DIR", OPTION_TEXT, FIELD(request.recipes.draft_model),
     .help = "The same for their draft."},
    {"--agentic-evals", NULL, OPTION_FLAG, FIELD(request.recipes.agentic_evals),
     .help = "Expect evals at agentic points too."},
};

/* Looks in the cache directly, since hub_resolve would ask the network. */
static char *find_config(const char *model, const char *revision) {
    if (folder_exists(model))
        return xsprintf("%s/config.json", model);
    hub_settings settings;
    kaon_error no_cache;
    char *path = NULL;
    if (hub_settings_read(&settings, &no_cache)) {
        hub_repo repo;
        hub_snapshot snapshot = {0};
        hub_repo_init(&repo, model, &settings);
        if (cache_read_ref(&repo, revision ? revision : "main", &snapshot))
            path = cache_snapshot_path(&repo, &snapshot, "config.json");
        hub_repo_free(&repo);
    }
    hub_settings_free(&settings);
    return path;
}

static bool check(const kaon_options *engine, const void *settings, kaon_error *err) {
    (void)engine;
    const check_settings *s = settings;
    check_request request = s->request;
    if (!request.changelog && (request.base_changelog || s->base_files.n || request.pull_request))
        return refuse(err, "--base-changelog, --base-config and --pr need --changelog");
    request.recipes.paths = s->files.items;
    request.recipes.n_paths = s->files.n;
    request.base_recipes = s->base_files.items;
    request.n_base_recipes = s->base_files.n;
    request.results = s->results.items;
    request.n_results = s->results.n;
    request.find_config = find_config;
    buffer report = {0};
    bool ok = check_recipes(&request, &report, err);
    fputs(report.data, stdout);
    /* The verdict on standard error must follow the report when both go to one file. */
    ok = fflush(stdout) == 0 ? ok : refuse(err, "cannot write to standard output");
    buffer_free(&report);
    return ok;
}

const command recipe_check_command = {
    .name = "recipe check",
    .summary = "Check recipes, their changelog and their results against InferenceX's review rules.",
    .options = {"Options", rows, COUNT_OF(rows)},
    .settings_size = sizeof(check_settings),
    .run = check,
};
