/* The worked examples before each question, drawn as lm-eval draws them: by Python's random.sample. */
#pragma once
#include "bench/eval/problems.h"

/* Returns [n_questions][n_shots] indices into the pool, to be freed. With no pool they index `questions`
 * itself, and no question is shown its own answer. */
int32_t *shots_draw(const problem_set *questions, int32_t n_questions, const problem_set *pool,
                    int32_t n_shots, uint32_t seed, kaon_error *err);
