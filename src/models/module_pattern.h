/* Names modules: "re:" and a regex that is searched for, or a glob if there is a * or a ?, or else an exact
 * name. The last two take in a module's children. */
#pragma once
#include "base/error.h"

typedef struct module_pattern module_pattern;

module_pattern *module_pattern_read(const char *text, kaon_error *err);
void module_pattern_free(module_pattern *p);
const char *module_pattern_text(const module_pattern *p);
/* Fails only if a regex needs too many steps. */
bool module_pattern_match(module_pattern *p, const char *module, bool *matches, kaon_error *err);
