/* For tests that plan and judge their steps in the host's memory, and give a GPU copies. */
#pragma once
#include "harness.h"

bool tests_a_gpu(void);
/* Whichever back end is tested. */
device *open_cpu(device_options options);
/* The same step, with its tables on `d`. As in a graph, a step of decodes does not show them to the host. */
batch batch_on(device *d, const batch *on_host, int32_t n_words, char *pool);
