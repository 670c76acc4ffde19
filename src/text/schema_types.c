#include "text/schema_types.h"

#include "base/numbers.h"

#include <string.h>

unsigned schema_type_of_name(const json_t *name) {
    static const struct {
        const char *name;
        unsigned types;
    } names[] = {{"null", TYPE_NULL},     {"boolean", TYPE_BOOLEAN}, {"integer", TYPE_INTEGER},
                 {"number", TYPE_NUMBER}, {"string", TYPE_STRING},   {"array", TYPE_ARRAY},
                 {"object", TYPE_OBJECT}};
    for (int i = 0; i < COUNT_OF(names) && json_is_string(name); i++)
        if (strcmp(json_string_value(name), names[i].name) == 0)
            return names[i].types;
    return 0;
}
