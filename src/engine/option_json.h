/* Checks of the options whose value is JSON. */
#pragma once

#include "base/json.h"

/* `words` ends with NULL. */
bool is_listed(const char *word, const char *const *words);
/* Refuses what is no object, and a key that is not listed, unless its value is null. */
bool check_option_keys(const json_t *object, const char *const *known, kaon_error *err);
