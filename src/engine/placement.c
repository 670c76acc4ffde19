#include "engine/placement.h"

#include "base/buffer.h"
#include "base/cores.h"
#include "base/numbers.h"
#include "ranks/world.h"

static bool refuse_context_size(int32_t n_context_ranks, int32_t n_ranks, kaon_error *err) {
    buffer sizes = {0};
    for (int32_t n = 1; n <= n_ranks; n++)
        if (n_ranks % n == 0)
            buffer_printf(&sizes, n > 1 ? ", %d" : "%d", n);
    error_set(err, KAON_INVALID, "decode_context_parallel_size",
              "--decode-context-parallel-size must divide --tensor-parallel-size, and %d does not divide %d. "
              "The sizes that do: %s",
              n_context_ranks, n_ranks, sizes.data);
    buffer_free(&sizes);
    return false;
}

bool placement_read(rank_place *place, const kaon_options *o, kaon_error *err) {
    int32_t n_ranks = o->tensor_parallel_size ? o->tensor_parallel_size : 1,
            n_context_ranks = o->decode_context_parallel_size ? o->decode_context_parallel_size : 1;
    if (n_ranks < 1 || n_ranks > MOST_RANKS)
        return refuse_field(err, "tensor_parallel_size",
                            "--tensor-parallel-size must be from 1 to %d, not %d", MOST_RANKS, n_ranks);
    if (n_context_ranks < 1 || n_ranks % n_context_ranks)
        return refuse_context_size(n_context_ranks, n_ranks, err);
    *place = (rank_place){world_get_place().rank, n_ranks, n_context_ranks,
                          o->enable_expert_parallel && n_ranks > 1};
    return true;
}

int32_t placement_threads(int32_t given) {
    int32_t n_sharing = world_get_place().n_on_same_cores;
    return given || n_sharing == 1 ? given : max_int(usable_cores() / n_sharing, 1);
}

int64_t placement_memory_share(const rank_place *place, int64_t host_bytes) {
    return host_bytes / (world_group() ? world_get_place().n_on_host : place->n_ranks);
}
