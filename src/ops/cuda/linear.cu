// Chooses the kernel for a product.
#include "ops/cuda/kernels.cuh"
#include "ops/cuda/products.cuh"

static bool share_a_launch(const CudaMatrix *first, const CudaMatrix *second, int n_rows) {
    if (is_packed(first) || is_packed(second))
        return first->format == second->format && first->input == second->input;
    return n_rows <= SKINNY_MAX_ROWS;
}

static void run_products(device *d, const Product *products, int n_products, activation *in, int n_rows) {
    if (n_products == 2 && share_a_launch(products[0].w, products[1].w, n_rows))
        return (n_rows > SKINNY_MAX_ROWS ? wide_packed_products : skinny_products)(as_cuda(d), products, 2,
                                                                                   as_cuda(in), n_rows);
    for (const Product *p = products; p < products + n_products; p++) {
        if (n_rows > SKINNY_MAX_ROWS && p->w->is_fp8())
            wide_product(as_cuda(d), *p, as_cuda(in), n_rows, false);
        else if (n_rows > SKINNY_MAX_ROWS && is_packed(p->w))
            wide_packed_products(as_cuda(d), p, 1, as_cuda(in), n_rows);
        else if (n_rows > SKINNY_MAX_ROWS)
            blas_product(as_cuda(d), *p, as_cuda(in), n_rows);
        else if (is_narrow(as_cuda(d), *p))
            narrow_product(as_cuda(d), *p, as_cuda(in), n_rows);
        else
            skinny_products(as_cuda(d), p, 1, as_cuda(in), n_rows);
    }
}

void cuda_linear(device *d, activation *out, activation *in, const matrix *w, int32_t n_rows) {
    const Product product = {as_cuda(out), as_cuda(w)};
    run_products(d, &product, 1, in, n_rows);
}

void cuda_linear_pair(device *d, activation *out, activation *second_out, activation *in, const matrix *w,
                      const matrix *second_w, int32_t n_rows) {
    const Product products[] = {{as_cuda(out), as_cuda(w)}, {as_cuda(second_out), as_cuda(second_w)}};
    run_products(d, products, 2, in, n_rows);
}

void cuda_linear_groups(device *base, activation *out, activation *in, const matrix *w, int32_t n_rows) {
    CudaDevice *d = as_cuda(base);
    const Product product = {as_cuda(out), as_cuda(w)};
    const int n_groups = count_groups(product.w, as_cuda(in));
    if (n_groups == 1)
        run_products(d, &product, 1, in, n_rows);
    else if (product.w->is_fp8())
        cuda_check(d, cudaErrorNotSupported,
                   "a product in groups, whose matrix must be BF16, MXFP4 or FP8 in blocks of 32 x 32");
    else if (!is_packed(product.w))
        blas_product(d, product, as_cuda(in), n_rows);
    else if (n_rows <= SKINNY_MAX_ROWS && w->rows / n_groups % BAND == 0)
        skinny_products(d, &product, 1, as_cuda(in), n_rows);
    else
        wide_packed_products(d, &product, 1, as_cuda(in), n_rows);
}

void cuda_linear_swiglu(device *d, activation *out, unsigned feeds, activation *scratch, activation *in,
                        const matrix *w, int32_t n_rows) {
    if (n_rows > SKINNY_MAX_ROWS && as_cuda(w)->is_fp8() && feeds == FEED_FP8)
        return wide_product(as_cuda(d), {as_cuda(out), as_cuda(w)}, as_cuda(in), n_rows, true);
    cuda_linear(d, scratch, in, w, n_rows);
    cuda_swiglu(as_cuda(d), as_cuda(out), feeds, as_cuda(scratch), n_rows);
}
