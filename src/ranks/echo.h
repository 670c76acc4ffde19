/* A group with no other ranks behind it, for timing one rank's work. */
#pragma once
#include "ops/ranks.h"

/* This is its rank 0, which receives what it sends. */
rank_group echo_group(int32_t n_ranks);
