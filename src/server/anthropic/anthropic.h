/* Anthropic's Messages API: what the router needs of it. */
#pragma once
#include "server/service.h"

handler handle_messages, handle_count_tokens;
error_writer anthropic_write_error;
