/* From the engine's events to a response object, or to its stream of typed events. */
#pragma once
#include "server/responses/toolbox.h"
#include "server/service.h"

/* For c->generation, which is complete. The writer takes the box. */
reply_writer *responses_writer_new(const call *c, toolbox box);
