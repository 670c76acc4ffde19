#include "ranks/echo.h"

#include <string.h>

static void gather(rank_group *g, void *all, const void *own, int64_t bytes) {
    for (int32_t rank = 0; rank < g->n_ranks; rank++)
        memmove((char *)all + rank * bytes, own, (size_t)bytes);
}

static void exchange(rank_group *g, void *received, const void *sent, int64_t bytes) {
    memmove(received, sent, (size_t)(g->n_ranks * bytes));
}

static bool is_whole(rank_group *g, kaon_error *err) {
    (void)g, (void)err;
    return true;
}

rank_group echo_group(int32_t n_ranks) {
    return (rank_group){0, n_ranks, gather, exchange, is_whole};
}
