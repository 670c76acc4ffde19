// A row's best keys among those of several ranks, by the rules of select_rules.h. Each rank first keeps some
// candidates, among which are its own best top_k, since no other key of its can win. Then
//
//     up to four times   the ranks exchange histograms of candidates, which fix a byte of the K-th score
//     once               they exchange contenders: the positions above that score, and the first with it
//
// Ties so take no passes of their own, and the number of exchanges has a bound that no context moves.
// After a failure the exchanges hold anything. The list then is arbitrary, but of keys that the row sees.
#pragma once
#include "ops/cuda/index_held.cuh"

namespace indexer {

constexpr int RANK_PASSES = SCORE_BITS / RADIX_BITS;

// A rank's message of contenders is this, and then their positions.
struct alignas(16) Contenders {
    int n_above, count;

    __host__ __device__ static int64_t words(int count) {
        return sizeof(Contenders) / 4 + round_up(count, 4);
    }
    __device__ int32_t *positions() { return reinterpret_cast<int32_t *>(this + 1); }
};

// One row's messages from all ranks.
struct Messages {
    int32_t *first;
    int64_t stride;

    __device__ int32_t *of(int rank) const { return first + rank * stride; }
};

// A thread's run of `count` things. Its length is odd, so that no two lanes meet in a bank.
struct OwnRun {
    int first, end;

    __device__ explicit OwnRun(int count) {
        const int length = (count + THREADS - 1) / THREADS | 1;
        first = threadIdx.x * length;
        end = min(first + length, count);
    }
};

// Candidates have a count, and by rising position an order(i) and an own_key(i).
struct RankSearch : HeldSearch {
    static constexpr int WINDOW_WORDS = MAX_SURVIVORS; // of each of two bitmaps, where the orders were
    const KeyDeal deal;

    __device__ RankSearch(const HeldSearch &whole_row, KeyDeal ranks) : HeldSearch(whole_row), deal(ranks) {
        search = begin_search_over(0, out.top_k);
    }

    // For a row that sees no more than top_k keys.
    __device__ void list_stored() const {
        if (!deal.splits_pages)
            return list_all();
        write_slots(deal.count(n_keys), [&](int i) { return deal.position(i); });
    }

    template <class Candidates>
    __device__ void write_histogram(int32_t *message, const Candidates &own) const {
        clear_counts();
        __syncthreads();
#pragma unroll 4
        for (int i = threadIdx.x; i < own.count; i += THREADS)
            if (const uint64_t bin = key_bin(&search, own.order(i), RADIX_BITS); bin < RADIX_BINS)
                atomicAdd(&memory.counts[bin], 1);
        __syncthreads();
        if (threadIdx.x < RADIX_BINS)
            message[threadIdx.x] = memory.counts[threadIdx.x];
    }

    __device__ void read_histograms(const Messages &all) {
        int sum = 0;
#pragma unroll 4
        for (int rank = 0; rank < deal.n_ranks && threadIdx.x < RADIX_BINS; rank++)
            sum += __ldcg(all.of(rank) + threadIdx.x);
        for (int bin = threadIdx.x; bin < BINS; bin += THREADS)
            memory.counts[bin] = bin < RADIX_BINS ? sum : 0;
        __syncthreads();
        const picked_bin pick = pick_from(memory.counts);
        narrow_search(&search, &pick);
    }

    // Returns how many there are.
    template <class Candidates>
    __device__ int write_contenders(int32_t *message, const Candidates &own) {
        auto *to = reinterpret_cast<Contenders *>(message);
        const OwnRun run(own.count);
        const auto fixed_bits = [&](int i) { return own.order(i) >> search.open_bits; };
        int n_above = 0, n_tied = 0;
#pragma unroll 4
        for (int i = run.first; i < run.end; i++) {
            const uint32_t bits = fixed_bits(i);
            n_above += bits > search.prefix, n_tied += bits == search.prefix;
        }
        const Scan above = scanner.over_threads(n_above), tied = scanner.over_threads(n_tied);
        const int count = min(above.total + min(tied.total, max(search.need, 0)), out.top_k);
        int next_above = above.before, next_tied = above.total + tied.before;
#pragma unroll 4
        for (int i = run.first; i < run.end; i++) {
            const uint32_t bits = fixed_bits(i);
            const int place = bits > search.prefix    ? next_above++
                              : bits == search.prefix ? next_tied++
                                                      : count;
            if (place < count)
                to->positions()[place] = deal.position(own.own_key(i));
        }
        if (threadIdx.x == 0)
            *to = {above.total, count};
        return count;
    }

    __device__ uint32_t *above_bits() const {
        return memory.orders;
    }
    __device__ uint32_t *tied_bits() const {
        return memory.orders + WINDOW_WORDS;
    }

    __device__ void mark_contenders(const Messages &all, int first_position, int n_positions) const {
        for (int word = threadIdx.x; word * 32 < n_positions; word += THREADS)
            above_bits()[word] = tied_bits()[word] = 0;
        const int n_readers = THREADS / deal.n_ranks, rank = min(threadIdx.x / n_readers, deal.n_ranks - 1);
        auto *from = reinterpret_cast<Contenders *>(all.of(rank));
        const int n_above = __ldcg(&from->n_above), count = min(__ldcg(&from->count), out.top_k);
        __syncthreads();
#pragma unroll 4
        for (int i = threadIdx.x % n_readers; i < count; i += n_readers)
            if (const unsigned at = __ldcg(from->positions() + i) - (unsigned)first_position;
                at < n_positions)
                atomicOr((i < n_above ? above_bits() : tied_bits()) + at / 32, 1u << at % 32);
        __syncthreads();
    }

    // Adds the first search.need ties to the keys above them, and keeps those that the rank stores. Returns
    // how many the thread has.
    __device__ int mark_winners(const OwnRun &words) {
        int n_tied = 0, n_winners = 0;
        for (int word = words.first; word < words.end; word++)
            n_tied += __popc(tied_bits()[word]);
        const Scan ties = scanner.over_threads(n_tied);
        const uint32_t stored = deal.splits_pages ? ~0u / ((1u << deal.n_ranks) - 1) << deal.rank : ~0u;
        for (int word = words.first, n_wanted = search.need - ties.before; word < words.end; word++) {
            uint32_t tied = n_wanted > 0 ? tied_bits()[word] : 0;
            while (tied && __popc(tied) > n_wanted)
                tied ^= 0x80000000u >> __clz(tied);
            n_wanted -= __popc(tied);
            n_winners += __popc(above_bits()[word] = (above_bits()[word] | tied) & stored);
        }
        search.need -= ties.total;
        return n_winners;
    }

    // Bitmaps put the ranks' positions in order, a window of the row at a time.
    __device__ void read_contenders(const Messages &all) {
        int n_listed = 0;
        for (int first = 0; first < n_keys; first += 32 * WINDOW_WORDS) {
            const int n_positions = min(n_keys - first, 32 * WINDOW_WORDS);
            mark_contenders(all, first, n_positions);
            const OwnRun words(ceil_div(n_positions, 32));
            const Scan winners = scanner.over_threads(mark_winners(words));
            for (int word = words.first, place = n_listed + winners.before; word < words.end; word++) {
                uint32_t bits = above_bits()[word];
                const int start = first + 32 * word;
                const int slot = bits ? pages[start / PAGE_TOKENS] * PAGE_TOKENS + start % PAGE_TOKENS : 0;
                for (; bits && place < out.top_k; bits &= bits - 1)
                    list()[place++] = slot + __ffs(bits) - 1;
            }
            n_listed += winners.total;
            __syncthreads();
        }
        if (threadIdx.x == 0)
            out.counts[row] = min(n_listed, out.top_k);
    }
};

} // namespace indexer
