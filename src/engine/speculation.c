#include "engine/speculation.h"

#include "base/buffer.h"
#include "base/log.h"
#include "base/numbers.h"
#include "engine/option_json.h"
#include "ops/plan.h"

#include <math.h>
#include <string.h>

/* One source's settings. A number that it does not give is negative. */
typedef struct {
    const char *method, *model, *revision;
    int32_t n_drafts;
    double length;
    const char *rejection; /* vLLM's rejection_sample_method */
} settings;

/* vLLM has had a name for each family's head. */
static const char *canonical_method(const char *method) {
    static const char *const aliases[] = {"qwen3_5_mtp", "qwen3_next_mtp", "deepseek_mtp", "glm4_moe_mtp",
                                          NULL};
    return method && is_listed(method, aliases) ? "mtp" : method;
}

static bool read_json(speculation *s, settings *from, const char *text, kaon_error *err) {
    static const char *const keys[] = {
        "method",         "num_speculative_tokens",      "model",
        "revision",       "synthetic_acceptance_length", "rejection_sample_method",
        "kv_cache_dtype", "draft_sample_method",         NULL};
    const char *drafting = "greedy";
    json_t *config = s->config = json_parse(text, strlen(text), "its value", err);
    if (!config || !check_option_keys(config, keys, err))
        return false;
    if (!json_get_string(config, "method", &from->method, err) ||
        !json_get_string(config, "model", &from->model, err) ||
        !json_get_string(config, "revision", &from->revision, err) ||
        !json_get_string(config, "kv_cache_dtype", &s->kv_cache_dtype, err) ||
        !json_get_string(config, "rejection_sample_method", &from->rejection, err) ||
        !json_get_string(config, "draft_sample_method", &drafting, err) ||
        !json_get_int(config, "num_speculative_tokens", 1, MAX_DRAFTS, &from->n_drafts, err) ||
        !json_get_double(config, "synthetic_acceptance_length", 1, MAX_DECODE_ROWS, &from->length, err))
        return false;
    if (strcmp(drafting, "greedy") != 0)
        return refuse(err, "draft_sample_method is '%s', and only greedy is supported", drafting);
    return from->method || refuse(err, "it names no method");
}

static bool contradicts(const char *flag, kaon_error *err) {
    return refuse_field(err, "speculative_config", "%s contradicts --speculative-config", flag);
}

static bool merge_text(const char **kept, const char *other, const char *flag, kaon_error *err) {
    if (*kept && other && strcmp(*kept, other) != 0)
        return contradicts(flag, err);
    *kept = *kept ? *kept : other;
    return true;
}

static bool merge(settings *flags, const settings *json, kaon_error *err) {
    if (flags->n_drafts > 0 && json->n_drafts > 0 && flags->n_drafts != json->n_drafts)
        return contradicts("--num-speculative-tokens", err);
    if (flags->length >= 0 && json->length >= 0 && flags->length != json->length)
        return contradicts("--spec-decode-acceptance-length", err);
    flags->n_drafts = max_int(flags->n_drafts, json->n_drafts);
    flags->length = fmax(flags->length, json->length);
    return merge_text(&flags->method, canonical_method(json->method), "--method", err) &&
           merge_text(&flags->model, json->model, "--draft-model", err) &&
           merge_text(&flags->revision, json->revision, "--draft-revision", err);
}

static bool check_without_method(const settings *all, double rate, kaon_error *err) {
    const char *flag = all->n_drafts > 0  ? "--num-speculative-tokens"
                       : all->model       ? "--draft-model"
                       : all->revision    ? "--draft-revision"
                       : all->length >= 0 ? "--spec-decode-acceptance-length"
                       : rate >= 0        ? "--spec-decode-acceptance-rate"
                                          : NULL;
    return !flag || refuse_field(err, "method", "%s needs a method of speculation: add --method mtp", flag);
}

static bool read_forcing(speculation *s, double length, double rate, kaon_error *err) {
    if (length >= 0 && rate >= 0)
        return refuse(err, "give a forced acceptance length or --spec-decode-acceptance-rate, not both");
    if (length >= 0 && (length < 1 || length > s->n_drafts + 1))
        return refuse_field(
            err, "spec_decode_acceptance_length",
            "a forced acceptance length must be from 1 to %d with %d speculative tokens, not %g",
            s->n_drafts + 1, s->n_drafts, length);
    s->forced_length = (float)(rate >= 0 ? 1 + s->n_drafts * rate : fmax(length, 0));
    return true;
}

static bool check_rejection(const speculation *s, const char *named, kaon_error *err) {
    const char *implied = s->forced_length == 0 ? "standard" : "synthetic";
    return !named || strcmp(named, implied) == 0 ||
           refuse_field(err, "speculative_config",
                        "--speculative-config: rejection_sample_method is '%s', but %s a forced acceptance "
                        "length it must be '%s'",
                        named, s->forced_length == 0 ? "without" : "with", implied);
}

static bool read_schedule_keys(speculation *s, const json_t *config, kaon_error *err) {
    static const char *const keys[] = {"confidence_schedule", "ragged", NULL};
    bool ragged = false;
    /* Each request gets its own length whatever `ragged` says, which changes only the speed. */
    return check_option_keys(config, keys, err) && json_get_bool(config, "ragged", &ragged, err) &&
           json_get_bool(config, "confidence_schedule", &s->is_scheduled, err);
}

static bool read_schedule(speculation *s, const char *text, kaon_error *err) {
    json_t *config = json_parse(text, strlen(text), "its value", err);
    bool ok = config && read_schedule_keys(s, config, err);
    json_decref(config);
    if (!ok)
        return refuse_within(err, "--dspark-config");
    return !s->is_scheduled || s->forced_length == 0 ||
           refuse_field(err, "dspark_config",
                        "confidence_schedule cannot go with forced acceptance: a shorter verify would miss "
                        "the length");
}

static bool check_ranges(const kaon_options *o, kaon_error *err) {
    double rate = o->spec_decode_acceptance_rate;
    if (o->num_speculative_tokens < 0 || o->num_speculative_tokens > MAX_DRAFTS)
        return refuse_field(err, "num_speculative_tokens",
                            "--num-speculative-tokens must be from 1 to %d, not %d", MAX_DRAFTS,
                            o->num_speculative_tokens);
    if (!(o->spec_decode_acceptance_length >= 0))
        return refuse_field(err, "spec_decode_acceptance_length",
                            "--spec-decode-acceptance-length must be at least 1");
    return rate == -1 || (rate >= 0 && rate <= 1) ||
           refuse_field(err, "spec_decode_acceptance_rate",
                        "--spec-decode-acceptance-rate must be from 0 to 1, not %g", rate);
}

bool speculation_read(speculation *s, const kaon_options *o, kaon_error *err) {
    *s = (speculation){0};
    settings all = {canonical_method(o->method),
                    o->draft_model,
                    o->draft_revision,
                    o->num_speculative_tokens,
                    o->spec_decode_acceptance_length ? o->spec_decode_acceptance_length : -1,
                    NULL};
    settings json = {.length = -1};
    if (o->speculative_config && !read_json(s, &json, o->speculative_config, err))
        return refuse_within(err, "--speculative-config");
    if (!check_ranges(o, err) || !merge(&all, &json, err))
        return false;
    if (o->dspark_config && !(all.method && strcmp(all.method, "dspark") == 0))
        return refuse_field(err, "dspark_config", "--dspark-config needs --method dspark");
    if (!all.method)
        return check_without_method(&all, o->spec_decode_acceptance_rate, err);
    if (strcmp(all.method, "mtp") != 0 && strcmp(all.method, "dspark") != 0)
        return refuse_field(err, "method",
                            "the method of speculation is '%s', and only mtp and dspark are supported",
                            all.method);
    s->method = strcmp(all.method, "mtp") == 0 ? METHOD_MTP : METHOD_DSPARK;
    if (all.revision && !all.model)
        return refuse_field(err, "draft_revision", "a draft revision needs --draft-model");
    s->n_drafts = max_int(all.n_drafts, 1);
    s->model = all.model;
    s->revision = all.revision;
    return read_forcing(s, all.length, o->spec_decode_acceptance_rate, err) &&
           check_rejection(s, json.rejection, err) &&
           (!o->dspark_config || read_schedule(s, o->dspark_config, err));
}

bool speculation_check_block(const speculation *s, int32_t own_block_drafts, kaon_error *err) {
    if (s->model)
        return true;
    if (!own_block_drafts)
        return refuse_field(err, "draft_model", "--method dspark needs --draft-model");
    return s->n_drafts <= own_block_drafts ||
           refuse_field(err, "num_speculative_tokens",
                        "the model's own draft makes at most %d tokens a step, not %d", own_block_drafts,
                        s->n_drafts);
}

void speculation_free(speculation *s) {
    json_decref(s->config);
    *s = (speculation){0};
}

void speculation_log(const speculation *s) {
    if (s->n_drafts)
        log_info("speculation: %s with %d draft%s a step, head from %s",
                 s->method == METHOD_MTP ? "MTP" : "DSpark", s->n_drafts, s->n_drafts > 1 ? "s" : "",
                 s->model ? s->model : "the model");
    if (s->is_scheduled)
        log_info("speculation: each step verifies as many drafts as their confidence is worth");
    if (s->forced_length == 0)
        return;
    buffer rates = {0};
    for (int i = 0; i < s->n_drafts; i++)
        buffer_printf(&rates, "%s%.3g", i ? ", " : "", fmin(fmax(s->forced_length - 1.0 - i, 0), 1));
    log_warning(
        "FORCED ACCEPTANCE: length %.6g, rates by position [%s]. THE GENERATED TEXT IS MEANINGLESS; use this "
        "for benchmarks only",
        s->forced_length, rates.data);
    buffer_free(&rates);
}
