/* drive_bind FOLDER [DEVICE [METHOD [DRAFT_FOLDER]]]
 * Checks a checkpoint as a start would, without loading it, and prints how many values its products hold.
 * With no DEVICE that is a start on the GPU with the MTP head. */
#include "base/log.h"
#include "engine/deployment.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static void print_counts(const weight_counts *target, const weight_counts *head) {
    printf("{\"fp8_values\": %" PRId64 ", \"wide_values\": %" PRId64 ", \"expert_bytes\": %" PRId64 "}\n",
           target->body_fp8_values + head->body_fp8_values,
           target->body_wide_values + target->head_values + head->body_wide_values,
           target->expert_bytes + head->expert_bytes);
}

int main(int argc, char **argv) {
    if (argc < 2)
        return EXIT_FAILURE;
    kaon_options options;
    kaon_options_init(&options);
    options.method = argc == 2 ? "mtp" : argv[3];
    options.draft_model = argc > 4 ? argv[4] : NULL;
    device_kind kind = argc > 2 && strcmp(argv[2], "cpu") == 0 ? DEVICE_CPU : DEVICE_CUDA;
    kaon_error err;
    deployment p = {0};
    json_t *config = checkpoint_read_config(argv[1], NULL, &err);
    bool ok = config && deployment_read(&p, &options, kind, argv[1], config, &err);
    if (ok)
        print_counts(&p.weights, &p.draft_weights);
    else
        log_error("%s", err.message);
    deployment_free(&p);
    json_decref(config);
    return ok ? EXIT_SUCCESS : EXIT_FAILURE;
}
