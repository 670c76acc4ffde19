#include "bench/recipe/recipe.h"
#include "cli/command.h"

#include <stdio.h>
#include <stdlib.h>

typedef struct {
    text_list files;
    recipe_sources sources;
    bool evals, details;
} expand_settings;

#define FIELD(name) offsetof(expand_settings, name)

static const option rows[] = {
    {"FILE...", "FILE...", OPTION_TEXTS, FIELD(files), .required = true,
     .help = "Recipes, or InferenceX's master configs."},
    {"--runners", "FILE", OPTION_TEXT, FIELD(sources.runners),
     .help = "The machines, for DRAM budgets. Default: runners.yaml beside the first FILE."},
    {"--golden", "PATH", OPTION_TEXT, FIELD(sources.golden),
     .help = "A file or folder of golden acceptance lengths. Default: the recipe's, or the built-in table."},
    {"--trim", NULL, OPTION_FLAG, FIELD(sources.trim),
     .help = "Only the lowest concurrency of each fingerprint."},
    {"--evals-only", NULL, OPTION_FLAG, FIELD(evals), .help = "Only the points at which an eval runs."},
    {"--agentic-evals", NULL, OPTION_FLAG, FIELD(sources.agentic_evals),
     .help = "Let the standard choice of eval points take agentic ones too."},
    {"--details", NULL, OPTION_FLAG, FIELD(details),
     .help = "Add each point's recipe-key, recipe-fingerprint, point-name, eval-conc and server-args."},
};

static void print_point(const recipe_point *p, bool details) {
    json_t *line = json_copy(p->fields);
    if (details) {
        kaon_error cannot_start;
        json_object_update_new(line,
                               json_pack("{sssssssiso?}", "recipe-key", p->key, "recipe-fingerprint",
                                         p->fingerprint, "point-name", p->name, "eval-conc", p->eval_conc,
                                         "server-args", recipe_server_args(p, true, &cannot_start)));
    }
    char *text = recipe_json_text(line);
    puts(text);
    free(text);
    json_decref(line);
}

static bool expand(const kaon_options *engine, const void *settings, kaon_error *err) {
    (void)engine;
    const expand_settings *s = settings;
    recipe_sources sources = s->sources;
    sources.paths = s->files.items;
    sources.n_paths = s->files.n;
    recipe_set set;
    bool ok = recipe_load(&set, &sources, err);
    for (int i = 0; ok && i < set.n_points; i++)
        if (!s->evals || set.points[i].eval_conc)
            print_point(&set.points[i], s->details);
    recipe_free(&set);
    return ok;
}

const command recipe_expand_command = {
    .name = "recipe expand",
    .summary = "Print the points of benchmark recipes as JSON lines.",
    .options = {"Options", rows, COUNT_OF(rows)},
    .settings_size = sizeof(expand_settings),
    .run = expand,
};
