// Collectives on NCCL. The part of its interface that we use is declared here and loaded on demand, so that
// neither a build nor a single rank needs it. NCCL keeps these types and values for all of libnccl.so.2.
#include "ops/cuda/collective_links.cuh"

#include <dlfcn.h>

namespace {

struct UniqueId {
    char bytes[128];
};

using Communicator = struct ncclComm *;

enum { TYPE_BYTE = 1, TYPE_BF16 = 9, OP_SUM = 0 };

// Each function returns 0, or an error code.
struct Nccl {
    int (*GetUniqueId)(UniqueId *id);
    int (*CommInitRank)(Communicator *c, int n_ranks, UniqueId id, int rank);
    int (*CommAbort)(Communicator c);
    int (*CommGetAsyncError)(Communicator c, int *code);
    int (*AllReduce)(const void *sent, void *received, size_t count, int type, int op, Communicator c,
                     cudaStream_t stream);
    int (*AllGather)(const void *own, void *all, size_t count, int type, Communicator c, cudaStream_t stream);
    int (*Send)(const void *data, size_t count, int type, int to, Communicator c, cudaStream_t stream);
    int (*Recv)(void *data, size_t count, int type, int from, Communicator c, cudaStream_t stream);
    int (*GroupStart)();
    int (*GroupEnd)();
    const char *(*GetErrorString)(int code);

    Communicator communicator;
    int failure; // the first call's that failed
};

Nccl *nccl_of(Link *link) {
    return static_cast<Nccl *>(link->state);
}

bool load(Nccl *n, kaon_error *err) {
    void *library = dlopen("libnccl.so.2", RTLD_NOW | RTLD_LOCAL);
#define FIND(name) (n->name = reinterpret_cast<decltype(n->name)>(dlsym(library, "nccl" #name)))
    return (library && FIND(GetUniqueId) && FIND(CommInitRank) && FIND(CommAbort) &&
            FIND(CommGetAsyncError) && FIND(AllReduce) && FIND(AllGather) && FIND(Send) && FIND(Recv) &&
            FIND(GroupStart) && FIND(GroupEnd) && FIND(GetErrorString)) ||
           refuse_as(err, KAON_FAILED, "",
                     "ranks on several GPUs need libnccl.so.2 (%s): install NCCL from "
                     "https://developer.nvidia.com/nccl, or add its folder to LD_LIBRARY_PATH",
                     dlerror());
#undef FIND
}

void check(Nccl *n, int code) {
    n->failure = n->failure ? n->failure : code;
}

bool is_whole(Link *link, kaon_error *err) {
    Nccl *n = nccl_of(link);
    if (n->communicator) {
        int code = 0;
        check(n, n->CommGetAsyncError(n->communicator, &code));
        check(n, code);
    }
    return !n->failure || refuse_as(err, KAON_FAILED, "", "NCCL failed: %s", n->GetErrorString(n->failure));
}

// ncclCommDestroy would wait for the other ranks, which go on if only this one has failed to start. The
// graphs, which must go first, were made later and so are released earlier.
void release(void *pointer) {
    auto *n = static_cast<Nccl *>(pointer);
    n->CommAbort(n->communicator);
}

bool connect(CudaDevice *d, Link *link, kaon_error *err) {
    if (!link->state)
        link->state = alloc_record(d, sizeof(Nccl));
    Nccl *n = nccl_of(link);
    if (n->communicator)
        return true;
    rank_group *g = link->group;
    UniqueId own = {}, ids[MOST_RANKS];
    if (!load(n, err))
        return false;
    if (g->rank == 0)
        check(n, n->GetUniqueId(&own));
    if (!is_whole(link, err))
        return false;
    g->gather(g, ids, &own, sizeof own);
    if (!g->is_whole(g, err))
        return false;
    Communicator made = nullptr;
    check(n, n->CommInitRank(&made, g->n_ranks, ids[0], g->rank));
    if (!is_whole(link, err))
        return false;
    n->communicator = made;
    keep(d, n, release);
    return true;
}

void gather(CudaDevice *d, Link *link, void *all, const void *own, int64_t bytes) {
    Nccl *n = nccl_of(link);
    check(n, n->AllGather(own, all, bytes, TYPE_BYTE, n->communicator, d->stream));
}

void exchange(CudaDevice *d, Link *link, void *received, const void *sent, int64_t bytes) {
    Nccl *n = nccl_of(link);
    check(n, n->GroupStart());
    for (int peer = 0; peer < link->group->n_ranks; peer++) {
        check(n, n->Send(static_cast<const char *>(sent) + peer * bytes, bytes, TYPE_BYTE, peer,
                         n->communicator, d->stream));
        check(n, n->Recv(static_cast<char *>(received) + peer * bytes, bytes, TYPE_BYTE, peer,
                         n->communicator, d->stream));
    }
    check(n, n->GroupEnd());
}

void sum(CudaDevice *d, Link *link, bf16 *values, int64_t count) {
    Nccl *n = nccl_of(link);
    check(n, n->AllReduce(values, values, count, TYPE_BF16, OP_SUM, n->communicator, d->stream));
}

} // namespace

const Transport nccl_transport = {connect, gather, exchange, sum, is_whole};
