/* Reads one result file for results.c. */
#pragma once
#include "bench/results.h"

/* Appends the file's result, or each of its list of results, to the run. The file's name gives the kind. */
bool result_file_read(result_run *run, const char *path, kaon_error *err);
bool is_result_file_name(const char *name);
