// The kernels among which linear.cu chooses.
#pragma once
#include "ops/cuda/device.cuh"

struct Product {
    CudaRows *out;
    const CudaMatrix *w;
    int most_parts = MAX_PARTS; // that the skinny kernel may leave
};

// An input in one of its forms.
struct FedRows {
    const void *values;
    const float *scales;
};

inline FedRows fed_rows(const CudaRows *in, feed form) {
    return form == FEED_FP8         ? FedRows{in->fp8, in->scales}
           : form == FEED_FP8_ROW   ? FedRows{in->row_fp8, in->row_scales}
           : form == FEED_FP8_GROUP ? FedRows{in->grouped, nullptr}
                                    : FedRows{in->plain, nullptr};
}

// Whether products widen it in registers, as packed_squares.cuh says.
inline bool is_packed(const CudaMatrix *w) {
    return w->format == SCALED_MXFP4 || w->format == SCALED_FP8_SMALL_BLOCKS;
}

// More than one only in linear_groups.
inline int count_groups(const CudaMatrix *w, const CudaRows *in) {
    return in->width / w->cols;
}

// For up to SKINNY_MAX_ROWS rows. Up to two products of one input share the launch, if neither is packed or
// both have one format. Only a packed matrix may have groups, of whole bands.
bool skinny_prepare(const CudaMatrix *w, kaon_error *err);
void skinny_products(CudaDevice *d, const Product *products, int n_products, const CudaRows *in, int n_rows);

// For few rows and a matrix of so few bands that the skinny kernel would leave most SMs idle.
bool is_narrow(const CudaDevice *d, const Product &product);
void narrow_product(CudaDevice *d, const Product &product, const CudaRows *in, int n_rows);

// For FP8 matrices and more rows. With `swiglu`, product.out gets silu(gate) * up, as FP8 alone.
bool wide_prepare(CudaDevice *d, kaon_error *err);
void wide_product(CudaDevice *d, const Product &product, const CudaRows *in, int n_rows, bool swiglu);
// For any rows and groups, and up to two packed matrices of one format.
void wide_packed_products(CudaDevice *d, const Product *products, int n_products, const CudaRows *in,
                          int n_rows);

// For BF16 matrices and more rows, or groups: cuBLASLt, which is loaded when the first matrix is.
Blas *blas_open(CudaDevice *d, kaon_error *err);
void blas_close(Blas *blas);
void blas_product(CudaDevice *d, const Product &product, const CudaRows *in, int n_rows);
