/* --online_quant_config: which modules are quantised as they load, and a record of those that were. */
#pragma once
#include "base/error.h"
#include "weights/quantise.h"

typedef struct online_quant online_quant;

online_quant *online_quant_read(const char *json, kaon_error *err);
void online_quant_free(online_quant *q);

/* UNSCALED for a module that keeps its format. `module` is the checkpoint's name without ".weight". */
bool online_quant_choose(online_quant *q, const char *module, scaled_format *format, kaon_error *err);

void online_quant_clear_record(online_quant *q);
void online_quant_record(online_quant *q, const char *module, scaled_format format, int64_t stored_bytes,
                         int64_t loaded_bytes);
/* Logs a line for each format, and warns of entries of layer_quant_config that chose nothing. Fails if the
 * record is empty. */
bool online_quant_report(const online_quant *q, kaon_error *err);
