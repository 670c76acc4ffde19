// A single warp's tensor core products, and the moves of their fragments to and from shared memory.
#pragma once
#include <cstdint>

// Four 8 x 8 matrices. Lane i gives the address of row i % 8 of matrix i / 8.
__device__ inline void load_fragments(uint32_t *to, uint32_t address) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(address)
                 : "memory");
}

__device__ inline void load_fragments_transposed(uint32_t *to, uint32_t address) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(address)
                 : "memory");
}

// Four 8 x 16-byte matrices; lanes 8i to 8i + 7 name the rows of the i-th.
__device__ inline void store_matrices(uint32_t row_address, uint32_t a, uint32_t b, uint32_t c, uint32_t d) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row_address),
                 "r"(a), "r"(b), "r"(c), "r"(d)
                 : "memory");
}

__device__ inline void store_fragments_transposed(uint32_t address, const uint32_t *from) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address),
                 "r"(from[0]), "r"(from[1]), "r"(from[2]), "r"(from[3])
                 : "memory");
}

// The tensor cores cut off the low 13 bits; this makes that a rounding.
__device__ inline uint32_t to_tf32(float x) {
    return __float_as_uint(x) + 0x1000;
}

// sum[16 x 8] += a[16 x 8] b[8 x 8]. Since only the pairing of the inner index matters, `a` may lie as a sum
// does: lane i holds its columns 2 (i % 4) and the next, and those two rows of b's column i / 4.
__device__ inline void multiply_tf32(float *sum, const float *a, float b_even, float b_odd) {
    asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9},"
        " {%0, %1, %2, %3};"
        : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
        : "r"(to_tf32(a[0])), "r"(to_tf32(a[2])), "r"(to_tf32(a[1])), "r"(to_tf32(a[3])),
          "r"(to_tf32(b_even)), "r"(to_tf32(b_odd)));
}

// sum[16 x 8] += a[16 x 16] b[8 x 16]^T, both as load_fragments gives them.
__device__ inline void multiply_fp16(float (&sum)[4], const uint32_t *a, const uint32_t *b) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9},"
        " {%0, %1, %2, %3};"
        : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

// The same in BF16.
__device__ inline void multiply_bf16(float (&sums)[4], const uint32_t (&a)[4], const uint32_t *b) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9},"
        " {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}
