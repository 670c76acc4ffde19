/* Kaon's embedding interface: open a model, submit requests, receive tokens.
 * Start every struct from its kaon_*_init function, so that fields added later get their defaults. */
#ifndef KAON_H
#define KAON_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef enum {
    KAON_OK,
    KAON_INVALID,     /* the input is wrong */
    KAON_TOO_LONG,    /* the request exceeds the context or the whole cache */
    KAON_OVERLOADED,  /* the queue is full; try again later */
    KAON_UNAVAILABLE, /* a hub refused a model, or could not be reached */
    KAON_FAILED,      /* the system, the device or the model failed */
} kaon_status;

typedef struct {
    kaon_status status;
    char field[64]; /* the option or request field at fault, or "" */
    char message[768];
} kaon_error;

/* Fields mean what the command-line options of the same names mean (docs/options.md).
 * NULL and 0 ask for the default. */
typedef struct {
    const char *model; /* a folder or a hub id */
    const char *revision;
    const char *tokenizer;     /* a folder or a hub id */
    const char *chat_template; /* a file, or the template's text */
    const char *default_chat_template_kwargs;
    const char *hf_overrides;
    const char *load_format;    /* auto, safetensors or dummy */
    const char *device;         /* auto, cpu or cuda */
    const char *dtype;          /* auto, bfloat16 or float32 */
    const char *kv_cache_dtype; /* auto, bf16 or fp8 */
    int32_t threads;
    int32_t max_model_len;
    int32_t max_num_seqs;
    int32_t max_num_batched_tokens;
    int32_t long_prefill_token_threshold;
    int32_t max_queued_requests;
    int64_t kv_cache_tokens;
    double gpu_memory_utilization;

    const char *method; /* of speculation: mtp or dspark */
    int32_t num_speculative_tokens;
    const char *draft_model; /* a folder or a hub id */
    const char *draft_revision;
    const char *speculative_config; /* the same settings as vLLM's JSON */
    /* Forced acceptance, for benchmarks: the text is meaningless. The rate's default is -1, since 0 is a
     * rate. */
    double spec_decode_acceptance_length, spec_decode_acceptance_rate;

    bool enable_prefix_caching;               /* true by default */
    int32_t state_checkpoint_interval_tokens; /* 8192 by default; 0 means no checkpoints */
    double kv_offloading_size;                /* GiB */
    const char *kv_transfer_config;

    const char *reasoning_parser, *tool_call_parser;
    bool parse_quoted_control_tokens;

    const char *index_cache_dtype;   /* auto, bf16 or fp8 */
    const char *online_quant_config; /* JSON */
    const char *dspark_config;       /* JSON */

    /* Each is auto, on or off. */
    const char *fused_norms, *expert_streams, *one_launch_layers, *one_launch_indexer;

    const char *prefill_tail; /* exact, short or off */

    int32_t tensor_parallel_size, decode_context_parallel_size;
    bool enable_expert_parallel;
    const char *one_launch_collectives; /* auto, on or off */
} kaon_options;

enum {
    KAON_MAX_TOP_LOGPROBS = 20,
    KAON_MAX_LOGIT_BIAS = 1024,
    KAON_MAX_STOPS = 64,
    KAON_MAX_SALT_BYTES = 1024
};

typedef struct {
    int32_t token;
    float bias;
} kaon_logit_bias;

typedef struct {
    const int32_t *prompt;
    int32_t n_prompt;
    int32_t max_tokens; /* -1: the model's max_new_tokens, or all that fits. 0 only scores the prompt */
    int32_t min_tokens;
    bool ignore_eos;
    const int32_t *stop_tokens;
    int32_t n_stop_tokens;
    const char *const *stop_strings;
    int32_t n_stop_strings;
    bool include_stop_string;
    bool skip_special_tokens;

    float temperature; /* 0 is greedy */
    int32_t top_k;     /* 0 is off */
    float top_p, min_p;
    float presence_penalty, frequency_penalty, repetition_penalty;
    const kaon_logit_bias *logit_bias;
    int32_t n_logit_bias;
    bool has_seed;
    uint64_t seed;

    int32_t top_logprobs; /* -1: no log-probabilities. Else how many alternatives go with each token */
    bool score_prompt;    /* also report the prompt's tokens, from the second on */

    const char *cache_salt; /* requests share cached prefixes only if theirs are equal; or NULL */
} kaon_request;

typedef struct {
    int32_t token;
    float logprob;
} kaon_logprob;

/* Log-probabilities are the model's own, before bias, penalties and temperature. */
typedef struct {
    int32_t token;
    float logprob;
    kaon_logprob top[KAON_MAX_TOP_LOGPROBS]; /* the first top_logprobs are set, likeliest first */
} kaon_token;

typedef enum {
    KAON_RUNNING,
    KAON_FINISH_STOP,
    KAON_FINISH_LENGTH,
    KAON_FINISH_CANCELLED,
    KAON_FINISH_ERROR,
} kaon_finish;

/* What one step did for one request. Pointers are valid only during the call. */
typedef struct {
    const kaon_token *scored; /* the next prompt tokens, under score_prompt */
    int32_t n_scored;
    const kaon_token *tokens; /* new output tokens; a stop token is among them */
    int32_t n_tokens;
    const char *text; /* new output text: valid UTF-8, without anything that may begin a stop string */
    size_t text_len;
    kaon_finish finish;      /* anything but KAON_RUNNING marks the request's last event */
    const char *stop_string; /* the one that ended the request, or NULL */
    const kaon_error *error; /* with KAON_FINISH_ERROR */
    int32_t n_cached;        /* prompt tokens that came from the prefix cache */
} kaon_event;

/* Runs on the engine's thread, so it must not block. It may call kaon_submit and kaon_cancel. */
typedef void (*kaon_sink)(void *user, const kaon_event *event);

typedef struct kaon_engine kaon_engine;

void kaon_options_init(kaon_options *options);
/* Downloads the model if need be, loads it and starts the engine's thread. NULL on failure. */
kaon_engine *kaon_open(const kaon_options *options, kaon_error *err);
/* Open requests end as cancelled before this returns. */
void kaon_close(kaon_engine *engine);

/* Everything below may be called from any thread. */

/* Sampling defaults come from the model's generation_config.json. */
void kaon_request_init(const kaon_engine *engine, kaon_request *request);
/* Copies *request and returns its id, or 0 if it is refused. An accepted request gets exactly one last event.
 */
uint64_t kaon_submit(kaon_engine *engine, const kaon_request *request, kaon_sink sink, void *user,
                     kaon_error *err);
/* Does nothing if the request has ended. */
void kaon_cancel(kaon_engine *engine, uint64_t id);

/* The caller frees the results of these three with free(). They return NULL on failure. */
int32_t *kaon_tokenize(const kaon_engine *engine, const char *text, size_t len, int32_t *n_tokens,
                       kaon_error *err);
/* chat_json is {"messages": [...]} in OpenAI's form, with optional "tools" and "chat_template_kwargs". */
int32_t *kaon_tokenize_chat(const kaon_engine *engine, const char *chat_json, int32_t *n_tokens,
                            kaon_error *err);
char *kaon_detokenize(const kaon_engine *engine, const int32_t *tokens, int32_t n_tokens, size_t *len,
                      kaon_error *err);

#ifdef __cplusplus
}
#endif
#endif
