/* A YAML document as Jansson values, with the line of each. Plain scalars are typed as in YAML 1.1, except
 * that dates, times and numbers with a leading zero stay text. Keys become text: `3:` is "3". */
#pragma once
#include "base/json.h"

typedef struct {
    char *path;
    json_t *root;  /* null for an empty file. Aliases share their values, so change none */
    json_t *lines; /* private */
} yaml_file;

/* Errors read "PATH:LINE: cause". Free the file whether or not they succeed. */
bool yaml_file_read(yaml_file *file, const char *path, kaon_error *err);
bool yaml_file_parse(yaml_file *file, const char *text, size_t len, const char *path, kaon_error *err);
void yaml_file_free(yaml_file *file);

/* The line of a mapping's key. With NULL or an absent key, the line on which the mapping or list starts. */
int yaml_line(const yaml_file *file, const json_t *mapping, const char *key);
int yaml_item_line(const yaml_file *file, const json_t *list, size_t index);

/* As refuse(), with "PATH:LINE: " in front. */
#define refuse_at(err, file, line, ...)                                                                      \
    (error_set(err, KAON_INVALID, "", __VA_ARGS__), refuse_within(err, "%s:%d", (file)->path, line))
