/* GSM8K itself (Cobbe et al., 2021; MIT licence, copyright OpenAI), kept in the user's cache. */
#pragma once
#include "base/error.h"

typedef enum { SPLIT_TEST, SPLIT_TRAIN } dataset_split;

/* Returns the path of a copy with the pinned checksum, to be freed, after downloading it if need be.
 * `mirror` is the URL of a folder to use in place of the publisher's, or NULL. */
char *dataset_resolve(dataset_split split, const char *mirror, kaon_error *err);
