/* Where a block reads the residual stream: through a norm, and with attention residuals through a mix first.
 */
#pragma once
#include "models/binder.h"

typedef struct {
    rms_norm norm;
    residual_mix mix; /* its query is NULL for a plain stream */
} residual_site;

/* Takes the query of `mix` from the modules NAME_norm and NAME_proj. */
void residual_bind_mix(residual_site *site, binder *b, const char *name, int32_t hidden, residual_mix mix);
/* residual += pending, unless that is NULL. What the site reads of it goes to `out`. */
void residual_read(device *d, activation *out, unsigned feeds, activation *residual, activation *pending,
                   const residual_site *site, int32_t n_rows);
