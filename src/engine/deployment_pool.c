/* Fits a deployment's pool of pages and slots into the memory that is left. */
#include "base/buffer.h"
#include "base/log.h"
#include "base/memory.h"
#include "engine/deployment.h"
#include "sched/slack.h"
#include "text/token_guide.h"

#include <inttypes.h>

enum { CHECKPOINTS_PER_SEAT = 3 };

static const int64_t CPU_PREFIX_CACHE_BYTES = (int64_t)4 << 30;

static int32_t pages_of_longest(const step_limits *l) {
    return ceil_div(l->max_model_len + slack_tokens(l), PAGE_TOKENS);
}

int64_t deployment_tokens(const deployment *p, int32_t n_seqs) {
    const step_limits *l = &p->limits;
    return max_i64(l->n_pages - (int64_t)max_int(n_seqs, l->n_slots) * l->slot_pages, 0) * PAGE_TOKENS;
}

static int64_t default_pages(const deployment *p, int64_t room) {
    const step_limits *l = &p->limits;
    int64_t longest = pages_of_longest(l) + l->slot_pages, usable = l->max_seqs * longest;
    if (!l->prefix_caching)
        return min_i64(room, usable);
    if (p->kind != DEVICE_CPU)
        return room;
    /* A prefix cache comes to commit the whole pool, on a machine that has other work. So it takes half the
     * room, unless the model's context needs more. */
    int64_t wanted = max_i64(usable, CPU_PREFIX_CACHE_BYTES / p->layout.page_bytes);
    return min_i64(room, max_i64(min_i64(wanted, room / 2), longest));
}

/* How many of the wanted slots fit in `room` pages, with more for checkpoints; 0 if too few do. */
static int32_t count_slots(const deployment *p, int32_t wanted, int64_t room) {
    const step_limits *l = &p->limits;
    int64_t n_fitting = room / l->slot_pages;
    if (n_fitting < wanted) {
        /* A launch is not refused for the one page that the prefix cache adds to each slot. */
        bool states_fit = (int64_t)wanted * (l->slot_pages - l->prefix_caching) <= room;
        return states_fit ? (int32_t)n_fitting : 0;
    }
    /* Checkpoints come to commit their memory, and a CPU's machine has other work. */
    int64_t n_spare = (n_fitting - wanted) / (p->kind == DEVICE_CPU ? 4 : 1);
    return wanted +
           (l->prefix_caching ? (int32_t)min_i64((int64_t)CHECKPOINTS_PER_SEAT * wanted, n_spare) : 0);
}

static bool size_pool(deployment *p, int64_t pool_bytes, kaon_error *err) {
    step_limits *l = &p->limits;
    int64_t page_bytes = p->layout.page_bytes,
            room = min_i64(max_i64(pool_bytes, 0) / page_bytes, MOST_PAGES);
    if (!p->kv_cache_tokens) {
        l->n_pages = (int32_t)default_pages(p, room);
        return true;
    }
    int64_t kv_pages = ceil_div_i64(p->kv_cache_tokens, PAGE_TOKENS);
    int32_t n_seqs = l->slot_pages ? (int32_t)min_i64(l->max_seqs, kv_pages) : 0;
    l->n_slots = n_seqs ? count_slots(p, n_seqs, room - kv_pages) : 0;
    if (kv_pages > room || (n_seqs && !l->n_slots))
        return refuse_field(err, "kv_cache_tokens",
                            "too little memory: %" PRId64
                            " tokens need %.2f GiB and the state of %d sequences %.2f GiB, "
                            "but %.2f GiB are left; lower --kv-cache-tokens or --max-num-seqs",
                            p->kv_cache_tokens, to_gib(kv_pages * page_bytes), n_seqs,
                            to_gib(page_bytes * n_seqs * l->slot_pages), to_gib(room * page_bytes));
    if (l->n_slots < n_seqs)
        log_warning("memory holds the state of %d sequences, and would hold that of %d with "
                    "--no-enable-prefix-caching",
                    l->n_slots, n_seqs);
    l->n_pages = (int32_t)(kv_pages + (int64_t)l->n_slots * l->slot_pages);
    return true;
}

static bool size_words(step_limits *l, kaon_error *err) {
    int64_t ends = 2 * KAON_MAX_STOPS + 8; /* a request's and the model's; listed as stops, and as bans */
    int64_t masks = (int64_t)(1 + l->n_drafts) * mask_words(l->vocab_size);
    int64_t per_seq = pages_of_longest(l) + (int64_t)2 * KAON_MAX_LOGIT_BIAS + 2 * ends + masks;
    int64_t n_words = l->max_rows + l->max_model_len + l->max_seqs * per_seq;
    if (n_words > INT32_MAX)
        return refuse(
            err, "a step cannot describe %d sequences of %d tokens; lower --max-num-seqs or --max-model-len",
            l->max_seqs, l->max_model_len);
    l->max_words = (int32_t)n_words;
    return true;
}

bool deployment_fit(deployment *p, int64_t pool_bytes, kaon_error *err) {
    step_limits *l = &p->limits;
    int64_t least_bytes = (int64_t)(l->slot_pages + 1) * p->layout.page_bytes;
    if (pool_bytes < least_bytes)
        return refuse(
            err,
            "too little memory: %.2f GiB of weights and activations leave no room for a cache, which is "
            "%.2f GiB short of holding one sequence%s",
            to_gib(deployment_fixed_bytes(p)), to_gib(least_bytes - pool_bytes),
            p->kind == DEVICE_CUDA ? " within --gpu-memory-utilization" : "");
    if (!size_pool(p, pool_bytes, err))
        return false;
    int64_t longest = deployment_tokens(p, 1) - slack_tokens(l);
    if (longest < l->max_model_len && (p->length_is_chosen || longest < 2)) {
        int64_t needed =
            (int64_t)(pages_of_longest(l) + max_int(l->n_slots, 1) * l->slot_pages) * p->layout.page_bytes;
        return refuse_field(
            err, "max_model_len",
            "too little memory: a sequence of %d tokens needs a cache of %.3f GiB, and %.3f GiB are left "
            "for it beside %.2f GiB of weights and activations; lower --max-model-len or raise %s",
            l->max_model_len, to_gib(needed), to_gib(l->n_pages * p->layout.page_bytes),
            to_gib(deployment_fixed_bytes(p)),
            p->kv_cache_tokens ? "--kv-cache-tokens" : "--gpu-memory-utilization");
    }
    if (longest < l->max_model_len) {
        log_warning("the cache holds a context of %" PRId64 " tokens, not the model's %d", longest,
                    l->max_model_len);
        l->max_model_len = (int32_t)longest;
    }
    return size_words(l, err);
}

char *deployment_describe_cache(const deployment *p) {
    const step_limits *l = &p->limits;
    if (!l->prefix_caching)
        return xstrdup("off");
    buffer text = {0};
    buffer_printf(&text, "on");
    if (l->slot_pages)
        buffer_printf(&text, ", with checkpoints where prompts part");
    if (l->slot_pages && l->checkpoint_interval > 0)
        buffer_printf(&text, " and every %d tokens", l->checkpoint_interval);
    if (l->n_slots)
        buffer_printf(&text, "; %d slots for sequences and checkpoints", l->n_slots);
    if (l->n_host_pages)
        buffer_printf(&text, "; host tier of %.2f GiB, or %" PRId64 " tokens%s",
                      to_gib(l->n_host_pages * p->layout.page_bytes),
                      (int64_t)(l->n_host_pages - l->slot_pages) * PAGE_TOKENS,
                      l->slot_pages ? " and one state" : "");
    else
        buffer_printf(&text, "; no host tier");
    return text.data;
}
