// sum_ranks as a stage of a one-launch layer, with the bits of the split form's sum by rising rank.
//
// A thread posts its four values to the same thread of every rank, and waits for theirs. Each 8 bytes of a
// letter carry the number of that thread's sum, so they need no fence and are never cleared. Letters go to
// two boxes in turn: a peer posts to a box again only after our next letter, which follows our reading it.
// A block waits only for the same block of its peers, and all ranks run blocks in rising order.
#pragma once
#include "ops/cuda/collectives.cuh"
#include "ops/cuda/rowwise.cuh"

struct SumPeers : ColumnMap<1, false> {
    static constexpr int MOST_COLUMNS = 16384, N_THREADS = SKINNY_MAX_ROWS * MOST_COLUMNS / 4;

    struct alignas(16) Letter {
        uint64_t low, high; // two values, and the number
    };

    RunWriter out;
    Peers peers;

    // A buffer is Letter[n_ranks][2][N_THREADS], by sender. A rank's own place holds its threads' counts.
    static int64_t buffer_bytes(int n_ranks) { return n_ranks * 2 * N_THREADS * (int64_t)sizeof(Letter); }

    __device__ Letter *box(int to, int from, uint32_t number, int thread) const {
        return reinterpret_cast<Letter *>(peers.buffers[to]) + (from * 2 + number % 2) * N_THREADS + thread;
    }

    __device__ void post(int to, uint32_t number, int thread, uint2 values) const {
        const uint64_t stamp = (uint64_t)number << 32;
        asm volatile(
            "st.relaxed.sys.global.v2.u64 [%0], {%1, %2};" ::"l"(box(to, peers.rank, number, thread)),
            "l"(stamp | values.x), "l"(stamp | values.y)
            : "memory");
    }

    __device__ uint2 receive(int from, uint32_t number, int thread) const {
        const Letter *awaited = box(peers.rank, from, number, thread);
        Letter got;
        peers.wait([&] {
            asm volatile("ld.relaxed.sys.global.v2.u64 {%0, %1}, [%2];"
                         : "=l"(got.low), "=l"(got.high)
                         : "l"(awaited)
                         : "memory");
            return got.low >> 32 == number && got.high >> 32 == number;
        });
        return {(uint32_t)got.low, (uint32_t)got.high};
    }

    __device__ void add_up(const Task &task, int thread) const {
        auto *count = reinterpret_cast<uint32_t *>(box(peers.rank, peers.rank, 0, thread));
        const uint32_t number = __ldcg(count) + 1;
        float4 values[1][1], sum = {};
        task.load(values, task.row);
        const uint2 own = pack_bf16(values[0][0]);
#pragma unroll 1
        for (int rank = 0; rank < peers.n_ranks; rank++)
            if (rank != peers.rank)
                post(rank, number, thread, own);
        *count = number;
#pragma unroll 1
        for (int rank = 0; rank < peers.n_ranks; rank++)
            sum = sum + unpack_bf16(rank == peers.rank ? own : receive(rank, number, thread));
        out.store4(task.row, task.column, sum);
    }

    // The next kernel starts only afterwards: on a shared card its blocks would take the SMs of a late peer.
    template <class Place>
    __device__ void run(const Place &at, uint8_t *) const {
        const Task task(*this, at.block());
        at.wait_for_previous();
        if (task.n_rows > 0)
            add_up(task, at.block() * THREADS + threadIdx.x);
        at.sync();
        at.let_next_start();
    }
};
