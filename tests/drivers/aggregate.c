/* aggregate RECIPE RAW: prints the aggregated result of a raw one, for the recipe's first point. */
#include "bench/sweep/records.h"

#include <stdio.h>

int main(int argc, char **argv) {
    if (argc != 3)
        return 2;
    kaon_error err;
    recipe_set set;
    recipe_sources sources = {.paths = (const char *const *)&argv[1], .n_paths = 1};
    json_t *raw = recipe_load(&set, &sources, &err) ? json_read_object(argv[2], &err) : NULL;
    json_t *record = raw ? record_new(&(sweep_options){.sources = &sources}, set.points) : NULL;
    bool ok = record && record_add_fixed(record, raw, set.points->n_gpus, &err);
    if (ok)
        json_dumpf(record, stdout, 0);
    else
        fprintf(stderr, "%s\n", err.message);
    json_decref(record);
    json_decref(raw);
    recipe_free(&set);
    return !ok;
}
