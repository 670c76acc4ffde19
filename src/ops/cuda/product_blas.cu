// BF16 products of many rows, by cuBLASLt.
#include "ops/cuda/products.cuh"
#include "ops/cuda/rows.cuh"
extern "C" {
#include "base/memory.h"
#include "ops/gpu_weights.h"
}

#include <cublasLt.h>
#include <dlfcn.h>
#include <initializer_list>

// clang-format off
#define BLAS_FUNCTIONS(X)                                                                                    \
    X(Create) X(Destroy) X(GetStatusString) X(Matmul) X(MatmulAlgoGetHeuristic) X(MatmulDescCreate)          \
    X(MatmulDescDestroy) X(MatmulDescSetAttribute) X(MatrixLayoutCreate) X(MatrixLayoutDestroy)              \
    X(MatrixLayoutSetAttribute) X(MatmulPreferenceCreate) X(MatmulPreferenceDestroy)                         \
    X(MatmulPreferenceSetAttribute)
// clang-format on

namespace {

constexpr size_t WORKSPACE_BYTES = 32 << 20;
constexpr int N_PLANS = 4096;

struct Shape {
    int n_rows, width, depth, logits, n_groups;
};

// Choosing an algorithm costs more than a launch, so the choice is kept by shape.
struct Plan {
    Shape shape;
    cublasLtMatmulDesc_t operation;
    cublasLtMatrixLayout_t w, x, y;
    cublasLtMatmulAlgo_t algorithm;
};

constexpr int CLOSING_THREADS = 256, CLOSED_AT_ONCE = 8;

__global__ void close_up_rows(float *out, const float *padded, int width, int stride, int count) {
    const int first = blockIdx.x * CLOSING_THREADS * CLOSED_AT_ONCE + threadIdx.x;
    float values[CLOSED_AT_ONCE];
    let_next_start();
    wait_for_previous();
#pragma unroll
    for (int i = 0; i < CLOSED_AT_ONCE; i++) {
        const unsigned at = min(first + i * CLOSING_THREADS, count - 1);
        values[i] = __ldcg(padded + at + at / width * (stride - width));
    }
#pragma unroll
    for (int i = 0; i < CLOSED_AT_ONCE; i++)
        if (first + i * CLOSING_THREADS < count)
            out[first + i * CLOSING_THREADS] = values[i];
}

} // namespace

struct Blas {
#define DECLARE(name) decltype(&cublasLt##name) name;
    BLAS_FUNCTIONS(DECLARE)
    cublasLtHandle_t handle;
    cublasLtMatmulPreference_t preference;
    void *workspace;
    Plan plans[N_PLANS];
};

static bool blas_check(CudaDevice *d, Blas *blas, cublasStatus_t status) {
    if (status != CUBLAS_STATUS_SUCCESS && d->lost.status == KAON_OK)
        error_set(&d->lost, KAON_FAILED, "", "cuBLASLt failed: %s", blas->GetStatusString(status));
    return status == CUBLAS_STATUS_SUCCESS;
}

static bool find_functions(Blas *blas, kaon_error *err) {
    void *library = open_toolkit_library("cublasLt", err);
    if (!library)
        return false;
#define FIND(name)                                                                                           \
    if (!(blas->name = reinterpret_cast<decltype(blas->name)>(dlsym(library, "cublasLt" #name))))            \
        return refuse_as(err, KAON_FAILED, "", "cuBLASLt lacks cublasLt" #name);
    BLAS_FUNCTIONS(FIND)
    return true;
}

static bool start(CudaDevice *d, Blas *blas, kaon_error *err) {
    // Split sums are added in FP32 through the workspace, never by atomics: results must repeat.
    const uint32_t reductions = CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE;
    auto prefer = [&](cublasLtMatmulPreferenceAttributes_t name, const auto &value) {
        return blas_check(d, blas,
                          blas->MatmulPreferenceSetAttribute(blas->preference, name, &value, sizeof value));
    };
    if (!(blas->workspace = alloc_on_device(d, WORKSPACE_BYTES)))
        return refuse_as(err, KAON_FAILED, "", "the GPU has no room for cuBLASLt's workspace");
    if (blas_check(d, blas, blas->Create(&blas->handle)) &&
        blas_check(d, blas, blas->MatmulPreferenceCreate(&blas->preference)) &&
        prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, WORKSPACE_BYTES) &&
        prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, reductions))
        return true;
    *err = d->lost;
    return false;
}

Blas *blas_open(CudaDevice *d, kaon_error *err) {
    auto *blas = static_cast<Blas *>(xcalloc(1, sizeof(Blas)));
    if (find_functions(blas, err) && start(d, blas, err))
        return blas;
    blas_close(blas);
    return nullptr;
}

static void forget(Blas *blas, Plan *plan) {
    if (plan->operation)
        blas->MatmulDescDestroy(plan->operation);
    for (cublasLtMatrixLayout_t layout : {plan->w, plan->x, plan->y})
        if (layout)
            blas->MatrixLayoutDestroy(layout);
    *plan = {};
}

void blas_close(Blas *blas) {
    if (!blas)
        return;
    for (Plan &plan : blas->plans)
        forget(blas, &plan);
    if (blas->preference)
        blas->MatmulPreferenceDestroy(blas->preference);
    if (blas->handle)
        blas->Destroy(blas->handle);
    free(blas);
}

template <class T>
static bool set(CudaDevice *d, Plan *plan, cublasLtMatmulDescAttributes_t name, T value) {
    return blas_check(d, d->blas,
                      d->blas->MatmulDescSetAttribute(plan->operation, name, &value, sizeof value));
}

// cuBLAS is column-major, so it sees y = W x with the tokens as columns. Groups are its batch.
static bool make_plan(CudaDevice *d, Plan *plan, const Shape &shape) {
    Blas *blas = d->blas;
    const int group_rows = shape.width / shape.n_groups;
    auto describe = [&](cublasLtMatrixLayout_t of, cublasLtMatrixLayoutAttribute_t name, auto value) {
        return blas_check(d, blas, blas->MatrixLayoutSetAttribute(of, name, &value, sizeof value));
    };
    auto layout = [&](cublasLtMatrixLayout_t *out, cudaDataType type, int rows, int columns, int stride,
                      int64_t group_stride) {
        return blas_check(d, blas, blas->MatrixLayoutCreate(out, type, rows, columns, stride)) &&
               (shape.n_groups == 1 ||
                (describe(*out, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, shape.n_groups) &&
                 describe(*out, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, group_stride)));
    };
    cublasLtMatmulHeuristicResult_t best;
    int n_found = 0;
    forget(blas, plan);
    bool ok =
        blas_check(d, blas, blas->MatmulDescCreate(&plan->operation, CUBLAS_COMPUTE_32F, CUDA_R_32F)) &&
        set(d, plan, CUBLASLT_MATMUL_DESC_TRANSA, (int32_t)CUBLAS_OP_T) &&
        layout(&plan->w, CUDA_R_16BF, shape.depth, group_rows, shape.depth,
               (int64_t)group_rows * shape.depth) &&
        layout(&plan->x, CUDA_R_16BF, shape.depth, shape.n_rows, shape.n_groups * shape.depth, shape.depth) &&
        layout(&plan->y, shape.logits ? CUDA_R_32F : CUDA_R_16BF, group_rows, shape.n_rows, shape.width,
               group_rows);
    ok = ok &&
         blas_check(d, blas,
                    blas->MatmulAlgoGetHeuristic(blas->handle, plan->operation, plan->w, plan->x, plan->y,
                                                 plan->y, blas->preference, 1, &best, &n_found)) &&
         blas_check(d, blas, n_found ? CUBLAS_STATUS_SUCCESS : CUBLAS_STATUS_NOT_SUPPORTED);
    if (ok) {
        plan->shape = shape;
        plan->algorithm = best.algo;
    }
    return ok;
}

static void multiply(CudaDevice *d, CudaRows *out, const CudaMatrix *w, const CudaRows *in, int n_rows) {
    Blas *blas = d->blas;
    const Shape shape = {padded_rows(n_rows), out->width, w->cols, holds_floats(out), count_groups(w, in)};
    Plan *plan = &blas->plans[mix64(mix64(mix64(shape.n_rows) + shape.width) + shape.depth) % N_PLANS];
    if (memcmp(&plan->shape, &shape, sizeof shape) != 0 && !make_plan(d, plan, shape))
        return;
    const float one = 1, zero = 0;
    void *y = shape.logits ? (void *)out->sums : out->plain;
    blas_check(d, blas,
               blas->Matmul(blas->handle, plan->operation, &one, w->values, plan->w,
                            fed_rows(in, w->input).values, plan->x, &zero, y, plan->y, y, plan->y,
                            &plan->algorithm, blas->workspace, WORKSPACE_BYTES, d->stream));
}

void blas_product(CudaDevice *d, const Product &product, const CudaRows *in, int n_rows) {
    CudaRows *out = product.out;
    out->split = {};
    // cuBLASLt is ten times slower for a width that is not aligned, so scores take a detour if there is room.
    CudaRows padded = *out;
    padded.width = round_up(out->width, ALIGNED_ROWS);
    padded.sums = static_cast<float *>(d->scratch);
    if (!holds_floats(out) || padded.width == out->width || count_groups(product.w, in) > 1 ||
        (int64_t)sizeof(float) * padded_rows(n_rows) * padded.width > d->scratch_bytes)
        return multiply(d, out, product.w, in, n_rows);
    multiply(d, &padded, product.w, in, n_rows);
    const int count = n_rows * out->width;
    launch(d, close_up_rows, {dim3(ceil_div(count, CLOSING_THREADS * CLOSED_AT_ONCE)), CLOSING_THREADS},
           out->sums, padded.sums, out->width, padded.width, count);
}
