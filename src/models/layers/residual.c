#include "models/layers/residual.h"

#include <stdio.h>
#include <stdlib.h>

void residual_bind_mix(residual_site *site, binder *b, const char *name, int32_t hidden, residual_mix mix) {
    char tensor[64];
    snprintf(tensor, sizeof tensor, "%s_norm.weight", name);
    float *query = bind_floats(b, tensor, hidden, 1, 1, 0.1f);
    snprintf(tensor, sizeof tensor, "%s_proj.weight", name);
    float *projection = bind_floats(b, tensor, hidden, 1, 0, 0.02f);
    for (int32_t i = 0; i < hidden; i++)
        query[i] *= projection[i];
    free(projection);
    site->mix = mix;
    site->mix.query = bind_upload(b, query, hidden);
}

void residual_read(device *d, activation *out, unsigned feeds, activation *residual, activation *pending,
                   const residual_site *site, int32_t n_rows) {
    if (site->mix.query)
        d->ops->mix_norm(d, out, feeds, residual, pending, &site->mix, &site->norm, n_rows);
    else
        d->ops->add_norm(d, out, feeds, 0, residual, pending, &site->norm, n_rows);
}
