/* Some templates show a call's id in place of its function's name, so the model reads only ids of its own
 * making: functions.NAME:INDEX, counted through the whole chat. */
#pragma once
#include "base/json.h"

/* Gives the calls of normalized messages such ids, and their results the same. */
void chat_number_calls(json_t *messages);
