/* Follows a JSON Schema's $ref. Grammars and the reply parser must agree on where it leads. */
#pragma once
#include "base/json.h"

/* NULL unless `reference` is a string that points to a part of `root`. */
const json_t *schema_resolve(const json_t *root, const json_t *reference);
