/* What a request demands of its reply's form. */
#pragma once
#include "server/service.h"

/* Gives c->generation, whose settings have been read, a grammar if anything needs enforcing. Errors name the
 * schema and the budget as given. */
bool enforce_demands(call *c, const reply_demands *demands, const char *schema_field,
                     const char *budget_field, kaon_error *err);
