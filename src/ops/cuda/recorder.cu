// Decides which steps take one-launch layers, and gathers their stages into programs.
#include "ops/cuda/kernels.cuh"
#include "ops/cuda/one_launch.cuh"
extern "C" {
#include "base/log.h"
}

#include <utility>

struct Recorder {
    Program program;
    int argument_bytes, shared_bytes;
    bool overlaps;
    unsigned logged_refusals;
};

namespace {

// The first takes seconds. The second outlasts a block's patience with another rank.
constexpr int MOST_POLLS = 1 << 22, MOST_POLLS_WITH_PEERS = 1 << 28;

bool refuses(Recorder *r, const batch *b) {
    const struct {
        bool holds;
        const char *steps;
    } refusals[] = {
        {b->n_decodes < b->n_seqs, "with a prefill"},
        {b->n_rows != b->n_seqs * b->decode_rows, "whose sequences verify different numbers of drafts"},
        {b->n_rows > SKINNY_MAX_ROWS, "of more than 64 rows"},
    };
    for (int i = 0; i < COUNT_OF(refusals); i++) {
        if (!refusals[i].holds)
            continue;
        if (!(r->logged_refusals >> i & 1))
            log_info("one-launch layers do not serve steps %s, which take the ordinary path",
                     refusals[i].steps);
        r->logged_refusals |= 1u << i;
        return true;
    }
    return false;
}

} // namespace

bool recorder_open(CudaDevice *d) {
    d->recorder = static_cast<Recorder *>(alloc_record(d, sizeof(Recorder)));
    d->recorder->program.arrived = static_cast<unsigned *>(alloc_zeroed(d, sizeof(unsigned)));
    d->recorder->program.most_polls = d->options.one_launch_collectives ? MOST_POLLS_WITH_PEERS : MOST_POLLS;
    return d->recorder->program.arrived;
}

void cuda_begin_one_launch(device *base, const batch *b) {
    CudaDevice *d = as_cuda(base);
    // Auto is off: a chain of dependent launches measures faster at every size.
    d->is_recording = d->options.one_launch_layers == TUNING_ON && !refuses(d->recorder, b);
}

void cuda_end_one_launch(device *base) {
    launch_recorded(as_cuda(base));
    as_cuda(base)->is_recording = false;
}

bool add_to_program(CudaDevice *d, const StageCall &call) {
    Recorder *r = d->recorder;
    Program &program = r->program;
    int kind;
    const StageKind *known = find_stage(call.tag, &kind);
    if (!known || call.shared_bytes > STAGE_MAX_SHARED_BYTES)
        return false;
    if (d->next_waits || program.n_steps == Program::MAX_STEPS ||
        r->argument_bytes + known->bytes > Program::ARGUMENT_BYTES)
        launch_recorded(d);
    if (program.n_steps == 0)
        r->overlaps = !d->next_waits;
    d->next_waits = false;
    program.steps[program.n_steps++] = {kind, r->argument_bytes, call.n_blocks, program.n_arrivals % d->n_sms,
                                        program.n_arrivals};
    program.n_arrivals += min_int(call.n_blocks, d->n_sms);
    memcpy(program.arguments + r->argument_bytes, call.arguments, known->bytes);
    r->argument_bytes += round_up(known->bytes, alignof(CUtensorMap));
    r->shared_bytes = max_int(r->shared_bytes, call.shared_bytes);
    return true;
}

void launch_recorded(CudaDevice *d) {
    Recorder *r = d->recorder;
    if (r->program.n_steps == 0)
        return;
    // Both concern what comes after these stages.
    const bool was_recording = std::exchange(d->is_recording, false),
               next_waits = std::exchange(d->next_waits, false);
    launch_program(d, r->program, r->shared_bytes, r->overlaps);
    d->is_recording = was_recording;
    d->next_waits = next_waits;
    r->program.n_steps = r->program.n_arrivals = r->argument_bytes = r->shared_bytes = 0;
}
