/* What a request may ask for. Errors name fields as OpenAI's API does. */
#include "base/numbers.h"
#include "engine/request.h"

#include <math.h>
#include <string.h>
#include <utf8proc.h>

enum { MAX_STOP_BYTES = 4096, MAX_BIAS = 100, MAX_PENALTY = 2 };

static bool check_list(const char *field, const void *list, int32_t n, int32_t max, kaon_error *err) {
    if (n < 0 || n > max)
        return refuse_field(err, field, "%s has %d entries; at most %d are allowed", field, n, max);
    if (n > 0 && !list)
        return refuse_field(err, field, "%s is NULL, with a count of %d", field, n);
    return true;
}

bool request_check_tokens(const char *field, const int32_t *tokens, int32_t n, int32_t vocab_size,
                          kaon_error *err) {
    for (int32_t i = 0; i < n; i++)
        if (tokens[i] < 0 || tokens[i] >= vocab_size)
            return refuse_field(err, field, "%s holds the token id %d; this model's ids go from 0 to %d",
                                field, tokens[i], vocab_size - 1);
    return true;
}

/* NaN fails every comparison, and so every range. */
static bool check_range(const char *field, double value, double min, double max, kaon_error *err) {
    if (value >= min && value <= max)
        return true;
    return refuse_field(err, field, "%s must be from %.10g to %.10g, not %.10g", field, min, max, value);
}

static bool check_lengths(const step_limits *limits, const kaon_request *r, kaon_error *err) {
    if (r->n_prompt < 1 || !r->prompt)
        return refuse_field(err, "prompt", "prompt must hold at least one token");
    if (r->max_tokens < -1)
        return refuse_field(err, "max_tokens", "max_tokens must not be negative, and is %d", r->max_tokens);
    if (!sequence_check_length(limits, r->n_prompt, r->max_tokens, err))
        return false;
    int32_t max_tokens = r->max_tokens < 0 ? sequence_length_limit(limits) - r->n_prompt : r->max_tokens;
    if (r->min_tokens < 0 || r->min_tokens > max_tokens)
        return refuse_field(err, "min_tokens", "min_tokens must be from 0 to max_tokens (%d), not %d",
                            max_tokens, r->min_tokens);
    return true;
}

static bool check_sampling(const kaon_request *r, kaon_error *err) {
    if (!isfinite(r->temperature) || r->temperature < 0)
        return refuse_field(err, "temperature", "temperature must be 0 or more, not %g", r->temperature);
    if (!(r->top_p > 0 && r->top_p <= 1))
        return refuse_field(err, "top_p", "top_p must be above 0 and at most 1, not %g", r->top_p);
    if (r->top_k < -1)
        return refuse_field(err, "top_k", "top_k must be positive, or 0 or -1 for off, not %d", r->top_k);
    /* Beyond these, the penalty could take a logit to infinity. */
    return check_range("repetition_penalty", r->repetition_penalty, 1e-9, 1e9, err) &&
           check_range("min_p", r->min_p, 0, 1, err) &&
           check_range("presence_penalty", r->presence_penalty, -MAX_PENALTY, MAX_PENALTY, err) &&
           check_range("frequency_penalty", r->frequency_penalty, -MAX_PENALTY, MAX_PENALTY, err);
}

static bool check_bias(const kaon_request *r, int32_t vocab_size, kaon_error *err) {
    const char *field = "logit_bias";
    if (!check_list(field, r->logit_bias, r->n_logit_bias, KAON_MAX_LOGIT_BIAS, err))
        return false;
    for (int32_t i = 0; i < r->n_logit_bias; i++) {
        const kaon_logit_bias *entry = &r->logit_bias[i];
        if (!request_check_tokens(field, &entry->token, 1, vocab_size, err) ||
            !check_range(field, entry->bias, -MAX_BIAS, MAX_BIAS, err))
            return false;
        for (int32_t j = 0; j < i; j++)
            if (r->logit_bias[j].token == entry->token)
                return refuse_field(err, field, "%s holds the token id %d twice", field, entry->token);
    }
    return true;
}

static bool is_utf8(const char *text) {
    for (const uint8_t *at = (const uint8_t *)text; *at;) {
        utf8proc_int32_t character;
        utf8proc_ssize_t len =
            utf8proc_iterate(at, (utf8proc_ssize_t)strnlen((const char *)at, 4), &character);
        if (len < 0)
            return false;
        at += len;
    }
    return true;
}

static bool check_stops(const kaon_request *r, int32_t vocab_size, kaon_error *err) {
    if (!check_list("stop_token_ids", r->stop_tokens, r->n_stop_tokens, KAON_MAX_STOPS, err) ||
        !request_check_tokens("stop_token_ids", r->stop_tokens, r->n_stop_tokens, vocab_size, err) ||
        !check_list("stop", (const void *)r->stop_strings, r->n_stop_strings, KAON_MAX_STOPS, err))
        return false;
    for (int32_t i = 0; i < r->n_stop_strings; i++) {
        const char *stop = r->stop_strings[i];
        if (!stop || !*stop)
            return refuse_field(err, "stop", "stop must not hold an empty string");
        if (strlen(stop) > MAX_STOP_BYTES)
            return refuse_field(err, "stop", "stop holds a string of %zu bytes; at most %d are allowed",
                                strlen(stop), MAX_STOP_BYTES);
        if (!is_utf8(stop))
            return refuse_field(err, "stop", "stop holds a string that is not valid UTF-8");
    }
    return true;
}

static bool check_salt(const char *salt, kaon_error *err) {
    return !salt || strlen(salt) <= KAON_MAX_SALT_BYTES ||
           refuse_field(err, "cache_salt", "cache_salt has %zu bytes; at most %d are allowed", strlen(salt),
                        KAON_MAX_SALT_BYTES);
}

bool request_check(const step_limits *limits, const kaon_request *request, kaon_error *err) {
    int32_t vocab_size = limits->vocab_size;
    int32_t max_top = min_int(KAON_MAX_TOP_LOGPROBS, vocab_size);
    return check_lengths(limits, request, err) &&
           request_check_tokens("prompt", request->prompt, request->n_prompt, vocab_size, err) &&
           check_sampling(request, err) && check_bias(request, vocab_size, err) &&
           check_stops(request, vocab_size, err) && check_salt(request->cache_salt, err) &&
           (request->top_logprobs == -1 ||
            check_range("top_logprobs", request->top_logprobs, 0, max_top, err));
}
