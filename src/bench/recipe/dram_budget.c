#include "bench/recipe/parts.h"

#include "base/numbers.h"

#include <stdio.h>
#include <stdlib.h>

/* InferenceX counts no node as having more than 3 TB. */
enum { MAX_NODE_MIB = 2861022, GB_DIGITS = 9 };

int32_t count_gpus(const json_t *layout) {
    return int_or(layout, "tp", 1) * int_or(layout, "pp", 1) * int_or(layout, "pcp-size", 1);
}

/* The shortest decimal that reads back as `value`, as digits / 10^places. 0.086 has no exact double. */
static uint64_t to_decimal(double value, int *places) {
    char text[32];
    int precision = -1;
    do
        snprintf(text, sizeof text, "%.*e", ++precision, value);
    while (precision < 16 && strtod(text, NULL) != value);
    uint64_t digits = 0;
    const char *at = text;
    for (; *at != 'e'; at++)
        digits = *at == '.' ? digits : digits * 10 + (uint64_t)(*at - '0');
    *places = precision - (int)strtol(at + 1, NULL, 10);
    return digits;
}

bool dram_budget_gb(const loader *l, const recipe_point *p, int64_t *gb) {
    const yaml_file *runners = &l->set->runners;
    const char *runner = text_or(p->entry, "runner", "");
    const json_t *node = json_member(json_member(runners->root, "hardware"), runner);
    if (!runners->path)
        return refuse_point(l, p, "kv-offloading", "a DRAM budget needs a runners file: give --runners");
    if (!node)
        return refuse_point(l, p, "runner", "%s has no hardware for %s, which a DRAM budget needs",
                            runners->path, runner);
    int32_t per_node = int_or(node, "gpus-per-node", 1);
    int32_t gpus = count_gpus(p->multinode ? json_member(p->row, "prefill") : p->row);
    if (!p->multinode && gpus > per_node)
        return refuse_point(l, p, "tp", "the row takes %d GPUs, and a node of %s has %d", gpus, runner,
                            per_node);
    if (p->multinode && gpus % per_node && per_node % gpus)
        return refuse_point(l, p, "prefill",
                            "a prefill worker's %d GPUs must divide a node's %d or be a multiple of them",
                            gpus, per_node);
    int places;
    __uint128_t share = to_decimal(json_number_value(json_member(p->item, "dram-utilization")), &places);
    share *= (uint64_t)min_int(int_or(node, "available-cpu-dram-mib", 0), MAX_NODE_MIB) << 20;
    share = share * (uint32_t)min_int(gpus, per_node) / (uint32_t)per_node;
    for (int i = 0; i < places + GB_DIGITS; i++)
        share /= 10;
    *gb = (int64_t)share;
    return true;
}
