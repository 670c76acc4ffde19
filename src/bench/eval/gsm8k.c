#include "bench/eval/gsm8k.h"

#include "base/clock.h"
#include "base/log.h"
#include "base/memory.h"
#include "base/numbers.h"
#include "bench/eval/chat_batch.h"
#include "bench/eval/shots.h"

#include <math.h>
#include <string.h>

enum { SEED = 1234, PROMPT_ROOM = 4096, LONGEST_REPLY = 16384, PROGRESS_SECONDS = 5 };

typedef struct {
    const gsm8k_exam *exam;
    gsm8k_marks *marks;
    const int32_t *shots; /* [n_questions][n_shots] */
    double started_at, shown_at;
} sitting;

int32_t gsm8k_max_tokens(int32_t context_length) {
    return min_int(LONGEST_REPLY,
                   context_length > PROMPT_ROOM ? context_length - PROMPT_ROOM : context_length / 2);
}

static const problem *shot_of(const sitting *s, int32_t index, int32_t shot) {
    const problem_set *pool = s->exam->shot_pool ? s->exam->shot_pool : s->exam->questions;
    return &pool->items[s->shots[(int64_t)index * s->exam->n_shots + shot]];
}

static json_t *question_message(const problem *p) {
    return json_pack(
        "{ss ss++}", "role", "user", "content", "Question: ", p->question,
        "\nEnd your response with the answer on the last line, formatted as: #### [number]\nAnswer:");
}

static json_t *build_request(void *user, int32_t index) {
    const sitting *s = user;
    const gsm8k_exam *exam = s->exam;
    json_t *messages = json_array();
    for (int32_t i = 0; i < exam->n_shots; i++) {
        const problem *shot = shot_of(s, index, i);
        json_array_append_new(messages, question_message(shot));
        json_array_append_new(messages, json_pack("{ss ss}", "role", "assistant", "content", shot->answer));
    }
    json_array_append_new(messages, question_message(&exam->questions->items[index]));
    return json_pack("{ss so si si si si s[ss] sO*}", "model", exam->model, "messages", messages,
                     "max_tokens", exam->max_tokens, "temperature", 0, "top_p", 1, "seed", SEED, "stop",
                     "</s>", "<|im_end|>", "chat_template_kwargs", exam->chat_template_kwargs);
}

static json_t *mark(gsm8k_marks *marks, match_kind kind, const json_t *text, const problem *p) {
    char *extracted = text ? answer_extract(kind, json_string_value(text), json_string_length(text)) : NULL;
    char *normal = extracted ? answer_normalise(extracted) : NULL;
    bool correct = normal && strcmp(normal, p->reference) == 0;
    marks->n_correct[kind] += correct;
    json_t *entry = json_pack("{ss? sb}", "extracted", extracted, "correct", correct);
    free(normal);
    free(extracted);
    return entry;
}

static bool is_blank(const json_t *text) {
    return !text || strspn(json_string_value(text), " \t\r\n") == json_string_length(text);
}

static json_t *shot_lines(const sitting *s, int32_t index) {
    json_t *lines = json_array();
    for (int32_t i = 0; i < s->exam->n_shots; i++)
        json_array_append_new(lines, json_integer(shot_of(s, index, i)->line));
    return lines;
}

static void show_progress(sitting *s) {
    double now = clock_seconds();
    int32_t n = s->marks->n_answered;
    if (now - s->shown_at < PROGRESS_SECONDS || n == s->exam->n_questions)
        return;
    s->shown_at = now;
    log_info("%d of %d answered in %.0f s, %.1f %% right so far", n, s->exam->n_questions,
             now - s->started_at, 100 * gsm8k_score(s->marks, MATCH_STRICT));
}

static void take_reply(void *user, int32_t index, const chat_reply *reply) {
    sitting *s = user;
    gsm8k_marks *marks = s->marks;
    const problem *p = &s->exam->questions->items[index];
    json_t *record =
        json_pack("{si si ss ss so sO? sO? ss? sO? si}", "index", index, "line", p->line, "question",
                  p->question, "reference", p->reference, "shot_lines", shot_lines(s, index), "content",
                  reply->content, "reasoning", reply->reasoning, "finish_reason", reply->finish_reason,
                  "usage", reply->usage, "retries", reply->n_retries);
    const json_t *text = is_blank(reply->content) ? reply->reasoning : reply->content;
    for (match_kind kind = 0; kind < N_MATCHES; kind++)
        json_object_set_new(record, match_names[kind], mark(marks, kind, text, p));
    json_array_set_new(marks->records, (size_t)index, record);
    marks->n_answered++;
    marks->n_truncated += reply->finish_reason && strcmp(reply->finish_reason, "length") == 0;
    marks->n_retries += reply->n_retries;
    show_progress(s);
}

bool gsm8k_run(gsm8k_marks *marks, const gsm8k_exam *exam, client *c, kaon_error *err) {
    *marks = (gsm8k_marks){.records = json_array()};
    int32_t *shots =
        shots_draw(exam->questions, exam->n_questions, exam->shot_pool, exam->n_shots, SEED, err);
    if (!shots)
        return false;
    for (int32_t i = 0; i < exam->n_questions; i++)
        json_array_append_new(marks->records, json_null());
    log_info("asking %s %d questions, %d at a time, with %d shots and replies of up to %d tokens",
             exam->model, exam->n_questions, exam->concurrency, exam->n_shots, exam->max_tokens);
    sitting s = {.exam = exam, .marks = marks, .shots = shots};
    s.started_at = s.shown_at = clock_seconds();
    chat_batch batch = {.n_requests = exam->n_questions,
                        .concurrency = exam->concurrency,
                        .max_retries = exam->max_retries,
                        .build = build_request,
                        .take = take_reply,
                        .user = &s};
    int32_t failed;
    bool ok = chat_batch_run(&batch, c, &failed, err);
    if (failed >= 0)
        error_prefix(err, "there is no score, since question %d (line %d) got no answer", failed + 1,
                     exam->questions->items[failed].line);
    free(shots);
    return ok;
}

double gsm8k_score(const gsm8k_marks *marks, match_kind kind) {
    return (double)marks->n_correct[kind] / marks->n_answered;
}

double gsm8k_standard_error(const gsm8k_marks *marks, match_kind kind) {
    double score = gsm8k_score(marks, kind);
    return marks->n_answered > 1 ? sqrt(score * (1 - score) / (marks->n_answered - 1)) : 0;
}
