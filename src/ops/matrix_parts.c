#include "ops/matrix_parts.h"

bool reads_groups(const device *d, const matrix_part *part) {
    scaled_format format = loaded_format(part);
    return d->options.rounds_as_trained && !part->reads_plain &&
           (format == SCALED_FP8_SMALL_BLOCKS || format == SCALED_MXFP4);
}

bool agree_on_groups(const device *d, const matrix_part *parts, int n_parts, kaon_error *err) {
    for (int i = 1; i < n_parts; i++)
        if (reads_groups(d, &parts[i]) != reads_groups(d, parts))
            return refuse(err,
                          "of the matrices that are multiplied together, only some have a scale for each %d "
                          "columns and so round their input to FP8",
                          MX_GROUP);
    return true;
}
