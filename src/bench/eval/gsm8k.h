/* Puts GSM8K's questions to a server as InferenceX does, and marks the replies. */
#pragma once
#include "base/json.h"
#include "bench/client.h"
#include "bench/eval/answers.h"
#include "bench/eval/problems.h"

typedef struct {
    const char *model;            /* valid UTF-8 */
    json_t *chat_template_kwargs; /* or NULL */
    const problem_set *questions;
    const problem_set *shot_pool; /* NULL to draw the shots from the other questions */
    int32_t n_questions, n_shots, max_tokens, concurrency, max_retries;
} gsm8k_exam;

typedef struct {
    int32_t n_answered, n_correct[N_MATCHES];
    int32_t n_truncated, n_retries;
    json_t *records; /* one for each question, in order; null for one that was not answered */
} gsm8k_marks;

/* The standard limit on a reply in a context of this length. */
int32_t gsm8k_max_tokens(int32_t context_length);

/* Fails unless every question is answered. The caller releases marks->records either way. */
bool gsm8k_run(gsm8k_marks *marks, const gsm8k_exam *exam, client *c, kaon_error *err);

double gsm8k_score(const gsm8k_marks *marks, match_kind kind);
/* Of the mean, from the sample's deviation. 0 for a single question. */
double gsm8k_standard_error(const gsm8k_marks *marks, match_kind kind);
