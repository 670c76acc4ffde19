#include "ops/cpu/mxfp4.h"

#include <pthread.h>
#include <string.h>

_Alignas(64) uint32_t mx_magnitudes[UINT8_MAX + 1][LANES];

static void fill_magnitudes(void) {
    static const float e2m1[LANES] = {0, 0.5f, 1, 1.5f, 2, 3, 4, 6};
    for (int scale = 0; scale <= UINT8_MAX; scale++) {
        for (uint32_t i = 0; i < LANES; i++) {
            float magnitude = e2m1[i] * mx_scale((uint8_t)scale);
            memcpy(&mx_magnitudes[scale][i], &magnitude, sizeof magnitude);
            mx_magnitudes[scale][i] ^= i << 28;
        }
    }
}

void prepare_mxfp4(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, fill_magnitudes);
}
