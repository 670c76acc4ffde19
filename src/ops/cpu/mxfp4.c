#include "ops/cpu/mxfp4.h"

#include <pthread.h>

_Alignas(64) uint8_t mx_tables[UINT8_MAX + 1][2][16];

static void fill_tables(void) {
    static const float magnitudes[] = {0, 0.5f, 1, 1.5f, 2, 3, 4, 6};
    for (int scale = 0; scale <= UINT8_MAX; scale++) {
        for (int code = 0; code < 16; code++) {
            float value = (code & 8 ? -1.0f : 1.0f) * magnitudes[code & 7] * mx_scale((uint8_t)scale);
            uint8_t bytes[2];
            dtype_from_float(bytes, &value, DT_BF16, 1);
            mx_tables[scale][0][code] = bytes[0];
            mx_tables[scale][1][code] = bytes[1];
        }
    }
}

void prepare_mxfp4(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, fill_tables);
}
