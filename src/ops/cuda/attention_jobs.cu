// Chooses how the prefill route cuts its work, so that few rows behind a long context still fill the GPU.
#include "ops/cuda/attention.cuh"

namespace {

// Some pairs of a run and a KV head, and the tokens that they visit.
struct Workload {
    int n_pairs = 0, longest = 0;
    int64_t n_tokens = 0;

    void add(int n_kv_heads, int length) {
        n_pairs += n_kv_heads;
        longest = max_int(longest, length);
        n_tokens += (int64_t)n_kv_heads * length;
    }
};

} // namespace

// Only runs that start past half of the longest context are cut, and attention_order lists those first.
PrefillJobs plan_prefill_jobs(const CudaDevice *d, const Attention &a) {
    constexpr int MAX_CUTS = 16, PART_TIME = 384; // what a part costs to start, store and add up
    if (a.step.n_seqs == a.step.n_decodes)
        return {};
    const step_seq *first = a.step.host_seqs + a.step.n_decodes, *end = a.step.host_seqs + a.step.n_seqs;
    int longest = 0;
    for (const step_seq *seq = first; seq < end; seq++)
        longest = max_int(longest, seq->position + seq->n_rows);
    Workload far, near;
    for (const step_seq *seq = first; seq < end; seq++)
        for (int run = 0; run < count_runs(a, *seq); run++) {
            const int start = seq->position + run * PREFILL_QUERIES / a.group;
            (2 * start > longest ? far : near).add(a.layer.n_kv_heads, start + PREFILL_QUERIES / a.group);
        }
    const int64_t whole_time =
        max_i64((far.n_tokens + near.n_tokens) / d->n_sms,
                far.n_pairs ? far.n_tokens / far.n_pairs * ceil_div(far.n_pairs, d->n_sms) : 0);
    PrefillJobs best = {0, 1, far.n_pairs + near.n_pairs, max_i64(whole_time, longest)};
    const int most_parts =
        far.n_pairs ? min_int(MAX_CUTS, d->n_sms * PrefillJobs::MAX_PARTS_PER_SM / far.n_pairs) : 0;
    for (int n_parts = 2; n_parts <= most_parts; n_parts++) {
        const int64_t time =
            ceil_div(far.n_pairs * n_parts, d->n_sms) * (int64_t)(longest / n_parts + PART_TIME) +
            max_i64(near.n_tokens / d->n_sms, near.longest);
        if (time < best.time)
            best = {far.n_pairs, n_parts, near.n_pairs, time};
    }
    return best;
}
