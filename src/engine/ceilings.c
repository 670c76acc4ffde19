#include "engine/ceilings.h"

#include "base/clock.h"
#include "base/cores.h"
#include "base/memory.h"
#include "base/numbers.h"
#include "ops/ranks.h"

#include <math.h>
#include <string.h>

/* docs/performance.md says how the cards were measured, and docs/planning.md where the links' figures are
 * from: NVLink 4, and a 400 Gb/s port for each card. */
const ceilings known_gpus[N_KNOWN_GPUS] = {
    {"H100", 81079LL << 20, 3.19e12, 1234e12, 798e12, 8, {450e9, 7.2e-6}, {50e9, 9.3e-6}},
    {"H200", 143156LL << 20, 4.54e12, 1234e12, 798e12, 8, {450e9, 7.2e-6}, {50e9, 9.3e-6}},
};

const ceilings *gpu_ceilings(const char *name) {
    for (int i = 0; i < N_KNOWN_GPUS; i++)
        if (strcasestr(name, known_gpus[i].name))
            return &known_gpus[i];
    return NULL;
}

ceilings unlinked_ceilings(const char *name, double read_bytes_per_second, double flops) {
    return (ceilings){name, 0, read_bytes_per_second, flops, flops, MOST_RANKS, FREE_LINK, FREE_LINK};
}

ceilings cpu_ceilings(int32_t threads, int32_t n_ranks) {
    /* Far past any cache. Streams a power of two apart would fight over cache sets, and read a quarter
     * slower. */
    enum { N_READERS = 8, STREAM = (1 << 23) - 1096, N_WORDS = N_READERS * STREAM, N_PASSES = 6 };
    uint64_t *words = memset(xmalloc(N_WORDS * sizeof *words), 1, N_WORDS * sizeof *words);
    /* NOLINTNEXTLINE(clang-analyzer-deadcode.DeadStores): the pragma reads it */
    int n_threads = threads ? threads * n_ranks : usable_cores();
    double fastest = INFINITY;
    for (int pass = 0; pass < N_PASSES; pass++) {
        double start = clock_seconds();
        uint64_t sum = 0;
#pragma omp parallel for simd reduction(+ : sum) num_threads(n_threads)
        for (int i = 0; i < STREAM; i++) {
#pragma GCC unroll 8
            for (int stream = 0; stream < N_READERS; stream++)
                sum += words[i + stream * STREAM];
        }
        words[pass] = sum;
        fastest = fmin(fastest, clock_seconds() - start);
    }
    free(words);
    ceilings c = unlinked_ceilings("this CPU", N_WORDS * sizeof(uint64_t) / fastest / n_ranks, INFINITY);
    c.memory_bytes = memory_available_bytes();
    return c;
}
