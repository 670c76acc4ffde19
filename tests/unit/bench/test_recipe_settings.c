/* What a sweep takes from a point: its settings, and its server's command line. */
#include "base/file.h"
#include "bench/recipe/recipe.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

#define RECIPES KAON_SOURCE_DIR "/recipes/"

static recipe_set load(const char *path, recipe_sources sources) {
    recipe_set set;
    kaon_error err;
    sources.paths = &path;
    sources.n_paths = 1;
    if (!recipe_load(&set, &sources, &err))
        fail_msg("%s", err.message);
    return set;
}

static bool has_words(const recipe_point *point, bool forcing, const char *words) {
    kaon_error err;
    json_t *args = recipe_server_args(point, forcing, &err);
    assert_non_null(args);
    char *text = recipe_json_text(args);
    bool found = strstr(text, words);
    free(text);
    json_decref(args);
    return found;
}

static void evals_speculate_without_forcing(void **state) {
    (void)state;
    recipe_set set = load(RECIPES "qwen3.8-27b-fp8-h100.yaml", (recipe_sources){0});
    int32_t evals = 0;
    for (const recipe_point *p = set.points; p < set.points + set.n_points; p++) {
        assert_true(has_words(p, true, "\"--spec-decode-acceptance-length\",\"2.52\""));
        assert_false(has_words(p, false, "acceptance"));
        assert_true(has_words(p, false, "\"--num-speculative-tokens\",\"3\""));
        assert_int_equal(has_words(p, true, "--no-enable-prefix-caching"), !p->agentic);
        assert_true(p->settings.load.chat_template);
        assert_false(p->settings.random_weights);
        evals += p->eval_conc;
    }
    assert_int_equal(evals, 64 + 128);
    recipe_free(&set);
}

static void replacements_leave_the_fingerprint_alone(void **state) {
    (void)state;
    const char *path = RECIPES "qwen3.8-27b-fp8-h100-short.yaml";
    recipe_set plain = load(path, (recipe_sources){0});
    recipe_set moved = load(path, (recipe_sources){.model = "m", .draft_model = "d", .traces = "t"});
    const recipe_point *before = &plain.points[plain.n_points - 1],
                       *after = &moved.points[moved.n_points - 1];
    assert_string_equal(before->settings.agentic.traces, RECIPES "traces");
    assert_string_equal(after->settings.agentic.traces, "t");
    assert_true(has_words(after, true, "[\"m\","));
    assert_true(has_words(after, true, "\"--draft-model\",\"d\""));
    assert_true(after->settings.random_weights);
    assert_string_equal(before->fingerprint, after->fingerprint);
    recipe_free(&plain);
    recipe_free(&moved);
}

static void the_laptop_recipe_finds_its_questions(void **state) {
    (void)state;
    recipe_set set = load(RECIPES "smollm2-135m-cpu.yaml", (recipe_sources){0});
    const recipe_settings *s = &set.points[0].settings;
    assert_true(file_exists(s->eval.data) && file_exists(s->eval.shots_data));
    assert_true(s->eval.threshold > 0);
    assert_null(s->speculation.method);
    recipe_free(&set);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(evals_speculate_without_forcing),
        cmocka_unit_test(replacements_leave_the_fingerprint_alone),
        cmocka_unit_test(the_laptop_recipe_finds_its_questions),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
